"""Read a ``path label`` list or a CSV, however an editor or a spreadsheet saved it."""

import csv
import logging
import re
from collections.abc import Collection, Iterator

from imoe import storage
from imoe.data.files.lines import BLANK, DELIMITERS, iterate_lines
from imoe.errors import UserError

logger = logging.getLogger('imoe')

Entry = tuple[str, str, int]
"""A path, its label as written, and the number of its line (0 if it has none)."""

_LABEL_COLUMNS = ('label', 'labels', 'class', 'category', 'target')
_IMAGENET_22K = re.compile(r'\s*(n[0-9]{8})\s+([0-9]+)\s+([0-9]+)\s*')  # Synset, picture, class.


def read_list(
    path: storage.Location, root: storage.Location, extensions: Collection[str], labelled: bool
) -> Iterator[Entry]:
    """The entries of a list. Its form is taken from the first line that names a file.

    Args:
        root: The folder that the paths start from.
        extensions: Those of the media. They show where a path ends, even one with spaces or commas in it.
        labelled: Whether each entry must have a label. Otherwise the labels given are empty.
    """
    ending = re.compile(f'(?:{"|".join(map(re.escape, extensions))})(?=$|[\\s"\',;|])', re.IGNORECASE)
    lines, above = _filled_lines(path), list[str]()
    for number, written in lines:
        line = written.strip()
        if ending.search(line) or storage.is_file(
            storage.join(root, re.split('[\\s,;|]', line)[0].strip('"'))
        ):
            if above:
                logger.info(f'{path}: the entries start in line {number}, below {above[-1]!r:.80}.')
            break
        above.append(line)
    else:
        raise UserError(f'{path}: no line names a file that ends in {", ".join(sorted(extensions))}.')

    form = _Form(line, above[-1] if above else '', ending, labelled)
    try:
        yield (*form.start(written), number)
        for number, written in lines:
            yield (*form.split(written), number)
    except (ValueError, csv.Error) as error:
        raise UserError(f'{path}, line {number}: found {written!r:.200}, {error}') from None


def _filled_lines(path: storage.Location) -> Iterator[tuple[int, str]]:
    """Numbered lines, without blanks and comments, and with ImageNet-22k's short form written out."""
    is_short = None
    for number, line in enumerate(iterate_lines(path), 1):
        if is_short is None and line.strip():
            is_short = bool(_IMAGENET_22K.fullmatch(line))
        if is_short and (short := _IMAGENET_22K.fullmatch(line)):
            yield number, f'{short[1]}/{short[1]}_{short[2]}.JPEG {short[3]}'
        elif line.strip(BLANK) and not line.startswith('# '):
            yield number, line


class _Form:
    """How the lines of one file are cut into a path and a label."""

    def __init__(self, first: str, header: str, ending: re.Pattern, labelled: bool) -> None:
        self._header, self._ending, self._labelled = header, ending, labelled
        match = ending.search(first)
        after = first[match.end() :].lstrip('"\' ') if match else ''
        if after:
            candidates = [after[0]] if after[0] in DELIMITERS else []
        else:  # The path comes last, or alone.
            candidates = [d for d in DELIMITERS if d in first and (labelled or d in header)]
        self._delimiter = candidates[0] if candidates else ''
        self._path, self._label, self._width = 0, 1, 2

    def start(self, line: str) -> tuple[str, str]:
        """Find the columns in the first entry, and return it."""
        if self._delimiter:
            cells, titles = self._cells(line), [title.casefold() for title in self._cells(self._header)]
            filled = [index for index, cell in enumerate(cells) if cell]
            self._path = next((index for index in filled if self._ending.search(cells[index])), filled[0])
            self._width = max(filled[-1] + 1, len(titles))
            others = [index for index in filled if index != self._path]
            named = [titles.index(title) for title in _LABEL_COLUMNS if title in titles]
            if self._labelled and len(others) > 1 and not named:
                raise ValueError("expected a path and a label, or a header that calls one column 'label'.")
            self._label = (named or others or [self._path + 1])[0]
            if (self._delimiter, self._path, self._width) == ('\t', 0, 2):
                self._delimiter = ''  # Lists that are typed mix tabs and spaces.
        return self.split(line)

    def split(self, line: str) -> tuple[str, str]:
        if self._delimiter:
            cells = self._cells(line)
            if any(cells[self._width :]):
                raise ValueError(f'expected {self._width} columns. Quote a field with {self._delimiter!r}.')
            cells += [''] * (self._width + 1 - len(cells))
            path, label = cells[self._path], cells[self._label]
        else:
            path, label = self._split_at_space(line.strip())
        if not path or (self._labelled and not label):
            between = repr(self._delimiter) if self._delimiter else 'a space'
            raise ValueError(f'expected a path and a label with {between} between them.')
        return path.replace('\\', '/'), label if self._labelled else ''

    def _cells(self, line: str) -> list[str]:
        if '"' in line:
            cells = next(csv.reader([line.rstrip()], delimiter=self._delimiter, skipinitialspace=True))
        else:
            cells = line.split(self._delimiter)
        return [_unquote(cell.strip()) for cell in cells]

    def _split_at_space(self, line: str) -> tuple[str, str]:
        parts = line.split()
        if len(parts) > 2 or (len(parts) == 2 and not parts[1].isdigit()):
            ends = [match.end() for match in self._ending.finditer(line)]
            if ends:
                end = ends[-1] + (line[ends[-1] : ends[-1] + 1] in ('"', "'"))
                parts = [line[:end], line[end:].strip()]
            else:
                parts = line.rsplit(None, 1)
        return _unquote(parts[0]), _unquote(parts[1]) if len(parts) > 1 else ''


def _unquote(cell: str) -> str:
    quoted = cell and cell[0] in '"\'' and cell[-1] == cell[0]
    return cell[1:-1].strip().replace('""', '"') if quoted else cell
