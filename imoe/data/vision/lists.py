"""Lists of images or videos, with a path and a label in each row or as well-known datasets publish them."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from imoe import storage
from imoe.data.files import tables
from imoe.data.files.records import RECORD_SUFFIXES, suffix_of
from imoe.data.files.tables import RawRow
from imoe.errors import UserError, bad_line
from imoe.logs import logger
from imoe.storage.reading import read_text

_IMAGENET_22K = re.compile(r'(?m)^[ \t]*(n[0-9]{8})[ \t]+([0-9]+)[ \t]+(?=[0-9]+[ \t]*$)')  # Then the class.
_HMDB51_LIST = re.compile(r'\w+_test_split[123]\.txt')

ListEntry = tuple[str, str, int]
"""A path, its label as written, and the number of its line (0 if it has none)."""

_LABEL_TITLES = ('label', 'labels', 'class', 'category', 'target')
_SPLIT_TITLES = ('split', 'subset', 'fold')
_ADD_LABELS = "Add a column 'label', or set labelled=False"
_INDEX_TITLE = re.compile(r'|index|unnamed: \d+')  # What pandas and R write above the row numbers.


def read_list(source: str, root: str, extensions: Collection[str], labelled: bool) -> Iterator[ListEntry]:
    """The entries of a list.

    Args:
        root: The folder that the paths start from.
        extensions: Those of the media. They show where a path ends, even one with spaces or commas in it.
        labelled: Whether to look for labels. They are empty otherwise, and in a list of bare paths.
    """
    if suffix_of(source) in RECORD_SUFFIXES:
        raise UserError(
            f'{source} is JSON or Parquet, expected a folder, a list of paths and labels, or a CSV.'
        )
    text = read_text(source)
    top = ''.join(itertools.islice(filter(str.strip, tables.lines_of(text)), 5))
    if _IMAGENET_22K.match(top):
        text = _IMAGENET_22K.sub(r'\1/\1_\2.JPEG ', text)
    if labelled and _HMDB51_LIST.fullmatch(Path(source).name) and re.match(r'[^/\n]+\.avi [012]\s', top):
        raise UserError(
            f'{source} is a split file of HMDB51, where 1 and 2 mean training and test, and are not classes. '
            'Join those of all classes into one list for each, with CLASS/VIDEO.avi in each line.'
        )
    words = set(re.findall(r'\w+', top.casefold()))
    has_paths = any(extension in top.lower() for extension in extensions)  # Such a column has been added.
    if not has_paths and {'youtube_id', 'time_start', 'time_end'} <= words:
        if labelled and 'label' not in words:
            raise UserError(f"{source} is a list of Kinetics without the column 'label'. Set labelled=False.")
        return _kinetics(source, root, 'label' in words)
    if not has_paths and {'imageid', 'predictionstring'} <= words:
        return _imagenet_solution(source)
    return _ordinary_list(source, text, root, extensions, labelled)


def _kinetics(source: str, root: str, has_labels: bool) -> Iterator[ListEntry]:
    """A clip is named for its video and its seconds, and lies in ``root`` or in the folder of its class."""

    @functools.cache
    def folder_for(label: str) -> str:
        joined = label.replace(' ', '_')
        spellings = label, joined, re.sub(r"['()]", '', joined)  # The last is torchvision's.
        return next((f'{name}/' for name in spellings if storage.is_folder(storage.join(root, name))), '')

    columns = ['youtube_id', 'time_start', 'time_end', 'label']
    for cells, _, line in tables.read_table(source, columns if has_labels else columns[:3], header=True):
        video, *times = cells[:3]
        if not all(cells) or not all(re.fullmatch(r'[0-9]+(\.0*)?', time) for time in times):
            raise bad_line(source, line, cells, 'expected an id, whole seconds and a label')
        start, end = (time.partition('.')[0].zfill(6) for time in times)
        label = cells[3] if has_labels else ''
        folder = folder_for(label) if has_labels else ''
        yield f'{folder}{video}_{start}_{end}.mp4', label, line


def _imagenet_solution(source: str) -> Iterator[ListEntry]:
    """Kaggle's ``LOC_val_solution.csv`` and ``LOC_train_solution.csv``. A synset stands before each box."""
    for (image, boxes), _, line in tables.read_table(source, ['ImageId', 'PredictionString'], header=True):
        synset = boxes.partition(' ')[0]
        if not re.fullmatch('n[0-9]{8}', synset):
            raise bad_line(source, line, boxes, 'expected a synset such as n01440764')
        folder = f'{synset}/' if image.startswith(f'{synset}_') else ''
        yield f'{folder}{image}.JPEG', synset, line


def _ordinary_list(
    source: str, text: str, root: str, extensions: Collection[str], labelled: bool
) -> Iterator[ListEntry]:
    """The form is taken from the first line that names a file."""
    ending = re.compile(f'(?:{"|".join(map(re.escape, extensions))})(?=$|[\\s"\',;|])', re.IGNORECASE)
    if '# ' in text:
        text = re.sub(r'(?m)^ *# .*', '', text)
    above = 0, ''
    for start, line in enumerate(tables.lines_of(text), 1):
        if ending.search(line) or _exists(root, re.split(r'[\s,;|]', line.strip())[0].strip('"')):
            break
        if line.strip(tables.BLANK):
            above = start, line
    else:
        raise UserError(f'{source}: no line names a file that ends in {", ".join(sorted(extensions))}.')
    if above[0]:
        logger.info(f'{source}: the entries start in line {start}, below {above[1].strip()!r:.80}.')

    delimiter = _delimiter_beside_path(line.strip(), above[1], ending, labelled)
    if '# ' in text:
        text = _without_trailing_comments(text, delimiter, ending)
    if delimiter:
        header = above[0], tables.split_line(above[1], delimiter)
        records = tables.split_rows(source, text, delimiter, start)
    else:
        header = above[0], above[1].split()
        records = _split_at_spaces(text, start, ending)
    first = next(records)
    path_column, label_column = _columns(source, header, first, ending, labelled) if delimiter else (0, 1)
    width = tables.width_of(first[1]) if delimiter else 2
    has_header = tables.width_of(header[1]) >= width
    model = header if has_header else (start, first[1][:width])
    has_labels = labelled and bool(delimiter or first[1][1])
    has_endings, has_quotes = bool(ending.search(line)), '"' in text or "'" in text

    for number, cells in tables.data_rows(source, itertools.chain([first], records), model, has_header, 0):
        path = cells[path_column] if path_column < len(cells) else ''
        label = cells[label_column] if labelled and label_column < len(cells) else ''
        if has_quotes:
            path, label = unquote(path), unquote(label)
        if path[:1] == '#' and not _exists(root, path):  # The row is commented out.
            continue
        if label and not has_labels:
            raise UserError(f'{source}, line {start}: found no label, though line {number} has one.')
        if not path or (has_labels and not label):
            between = repr(delimiter) if delimiter else 'a space'
            raise bad_line(source, number, cells, f'expected a path and a label with {between} between them')
        if '.' not in path and has_endings and not _exists(root, path):
            raise bad_line(source, number, cells, 'which names no file')
        yield path.replace('\\', '/'), label, number


def folder_of(path: str) -> str:
    return path.rpartition('/')[0].rpartition('/')[2]


def unquote(cell: str) -> str:
    quoted = cell and cell[0] in '"\'' and cell[-1] == cell[0]
    return cell[1:-1].strip().replace('""', '"') if quoted else cell


def _delimiter_beside_path(line: str, header: str, ending: re.Pattern, labelled: bool) -> str:
    """Empty for white space, and for a single tab, since lists that are typed mix tabs and spaces."""
    match = ending.search(line)
    after = line[match.end() :].lstrip('"\' ')[:1] if match else ''
    if not after:  # The path comes last, or alone.
        return next((d for d in tables.DELIMITERS if d in line and (labelled or d in header)), '')
    is_pair = after == '\t' and line.count('\t') == 1 and header.count('\t') <= 1
    return after if after in tables.DELIMITERS and not is_pair else ''


def _without_trailing_comments(text: str, delimiter: str, ending: re.Pattern) -> str:
    """A comment follows the path, outside quotes, and holds no further cell. 'room # 5' has none."""

    def cut(comment: re.Match) -> str:
        before = text[text.rfind('\n', 0, comment.start()) + 1 : comment.start()]
        return '' if ending.search(before) and before.count('"') % 2 == 0 else comment[0]

    return re.sub(rf'(?m)[ \t]# +(?![0-9]+[ \t]*$)[^\s{delimiter}][^\n{delimiter}]*$', cut, text)


def _columns(
    source: str, header: RawRow, first: RawRow, ending: re.Pattern, labelled: bool
) -> tuple[int, int]:
    """Those of the path and the label."""
    titles, cells = [title.casefold() for title in header[1]], first[1]
    filled = [index for index, cell in enumerate(cells) if cell]
    path = next((index for index in filled if ending.search(cells[index])), filled[0])
    others = [index for index in filled if index != path]
    if not labelled:
        return path, path
    if named := [title for title in _LABEL_TITLES if title in titles]:
        label = tables.find_column(source, header, named[0], '')
        if filled[-1] >= len(titles):
            # R gives its row numbers no title, which puts every title above the wrong column.
            has_row_number = label > 0 and cells[0].isdigit() and titles[0] not in ('', 'id', 'index')
            expected = f'the {len(titles)} columns that line {header[0]} names'
            if has_row_number or path == label or path >= len(titles):
                raise bad_line(source, *first, f'expected {expected}')
            logger.warning(f'{source}, line {first[0]}: found {cells!r:.200}. Only {expected} are read.')
        return path, label
    if len(others) == 1 and others[0] < len(titles) and titles[others[0]] in _SPLIT_TITLES:
        raise bad_line(source, *first, f'a split and no label. {_ADD_LABELS}')
    if 0 < path < len(titles) and cells[0].isdigit() and _INDEX_TITLE.fullmatch(titles[0]):
        others.remove(0)
        if not others:
            raise bad_line(source, *first, f'a row index and no label. {_ADD_LABELS}')
    if len(others) > 1:  # As in Moments in Time, whose further columns count votes.
        others = [i for i in others if cells[i] == folder_of(cells[path]) and not cells[i].isdigit()]
        if len(others) != 1:
            expected = "expected a path and a label, or a header that calls one column 'label'"
            raise bad_line(source, *first, expected)
    return path, others[0] if others else path + 1


def _split_at_spaces(text: str, start: int, ending: re.Pattern) -> Iterator[RawRow]:
    for number, line in enumerate(itertools.islice(tables.lines_of(text), start - 1, None), start):
        cells = line.split()
        if len(cells) != 2 or not cells[1].isdigit():
            line = line.strip()
            if not line.strip(tables.BLANK):
                continue
            if ends := [match.end() for match in ending.finditer(line)]:
                end = ends[-1] + line.startswith(('"', "'"), ends[-1])
                cells = [line[:end], line[end:].strip()]
            else:
                cells = [*line.rsplit(None, 1), ''][:2]
        yield number, cells


def _exists(root: str, path: str) -> bool:
    return bool(path) and storage.is_file(storage.join(root, path))
