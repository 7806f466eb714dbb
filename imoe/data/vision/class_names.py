"""Files of class names: text, tables, JSON or Uni-Perceiver's pickles. See docs/tables.md."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from imoe import storage
from imoe.data.classes import ClassFile, plain_name
from imoe.data.files import tables
from imoe.data.files.records import check_characters, read_json, suffix_of
from imoe.data.text import Tokenizer, load_tokenizer
from imoe.data.vision.lists import unquote
from imoe.errors import UserError, bad_line
from imoe.logs import logger
from imoe.pickles import read_pickle
from imoe.storage import Location
from imoe.storage.reading import read_text

_NAME_TITLES = (
    'name', 'names', 'class name', 'class names', 'class', 'classes', 'label', 'labels', 'category'
)  # fmt: skip
_NUMBER_TITLES = ('id', 'class id', 'index', 'idx', 'number', 'label', '')  # pandas' index has no title.
_FORMS = "a name in each line, a name and its number in each line, a table with a column 'name', or JSON"

_SYNSET_FIRST = re.compile(r'(?P<alias>n\d{8})\s+(?:(?P<number>\d+) )?(?P<name>.+)')  # n01440764 tench
_TAB_BEFORE_NUMBER = re.compile(r'(?P<alias>)(?P<name>[^\t]*\S) *\t\s*(?P<number>\d{1,9})')  # Archery<TAB>0
_NUMBER_FIRST = re.compile(r'(?P<alias>(?P<number>\d{1,9})(?:[.:)]| -)? +(?P<name>.+))')  # 1 Archery
_NUMBER_LAST = re.compile(r'(?P<alias>(?P<name>.*[^\s:]):? +(?P<number>\d{1,9}))')  # Archery 1
# A code fence, a bullet, a heading, the header of R's unnamed column, or a second column.
_NOT_A_NAME = re.compile(r'^```|^[-*] |\w:$|^"x"$|\t')

Lines = dict[int, str]


def read_class_names(path: Location, tokenizer: Location | Tokenizer | None = None) -> list[str]:
    """The names of the classes, in order.

    Args:
        path: A name in each line, a table of names and numbers, JSON, or a ``.pkl`` of Uni-Perceiver.
        tokenizer: Such a ``.pkl`` holds token ids rather than text, and needs the tokenizer that made them.
    """
    return list(read_class_file(path, tokenizer))


def read_class_file(path: Location, tokenizer: Location | Tokenizer | None = None) -> ClassFile:
    """The names, and what else the file says about how labels refer to them."""
    file = storage.expand(path)
    if Path(file).suffix.lower() in ('.pkl', '.pickle'):
        names = ClassFile(_read_pickled(storage.fetch(file), tokenizer), file)
    else:
        names = read_names(file)
    if not names:
        raise UserError(f'{file} holds no class names.')
    return names


def _read_pickled(path: Path, tokenizer: Tokenizer | Location | None) -> list[str]:
    content = read_pickle(path)
    entries = content.get('data') if isinstance(content, Mapping) else content
    if not isinstance(entries, list | tuple):
        raise UserError(f"{path}: expected a list of classes, or a dict that holds one as 'data'.")
    synonyms = [isinstance(e, list | tuple) and len(e) > 0 and not isinstance(e[0], int) for e in entries]
    if any(synonyms):
        logger.warning(f'{path} gives some classes several names. The first of each is used.')
    entries = [entry[0] if several else entry for entry, several in zip(entries, synonyms, strict=True)]
    if all(isinstance(entry, str) for entry in entries):
        return entries
    if tokenizer is None:
        raise UserError(
            f'{path} holds token ids, and needs the tokenizer that made them. In a config, write '
            'class_names=dict(path=..., tokenizer=...).'
        )
    tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
    return [_decode(entry, tokenizer, f'{path}, class {index}') for index, entry in enumerate(entries)]


def _decode(entry: Any, tokenizer: Tokenizer, place: str) -> str:
    """A name that encodes to the entry's ids again, so that the model sees what the file holds."""
    ids = entry.tolist() if hasattr(entry, 'tolist') else entry
    if not (isinstance(ids, list) and all(isinstance(i, int) and 0 <= i < tokenizer.vocab_size for i in ids)):
        raise UserError(
            f'{place}: found {ids!r:.80}, expected ids below {tokenizer.vocab_size}, the vocabulary.'
        )
    ids = ids[:-1] if ids and ids[-1] == tokenizer.eos_id else ids
    name = tokenizer.decode(ids).strip()
    if not name or tokenizer.encode(name) != ids:
        raise UserError(f'{place}: the ids {ids!r:.80} were not made by this tokenizer.')
    return name


class _ClassRow(NamedTuple):
    line: int
    name: str
    number: str | None = None
    alias: str = ''  # What a label may say instead of the name.


def read_names(path: Location) -> ClassFile:
    text = read_text(path)
    lines = filled_lines(text)
    if not lines:
        return ClassFile([], path)
    starts_as_json = re.match(r'[\[{]\s*["\'{]|\{\d|\[\]$', ''.join(lines.values()))
    if starts_as_json or suffix_of(path) == '.json':
        return _in_order(path, _json_entries(path, read_json(path, text=text)))
    entries = (
        _matching(_TAB_BEFORE_NUMBER, lines)
        or _matching(_SYNSET_FIRST, lines)
        or _table_entries(path, lines)
        or _numbered_entries(path, lines)
    )
    if entries:
        return _in_order(path, entries)
    top, header = min(lines), ''
    if len(lines) > 1 and plain_name(unquote(_trimmed(lines[top]))) in _NAME_TITLES:
        header = unquote(_trimmed(lines.pop(top)))
        logger.warning(
            f'{path}, line {top}: {header!r} is taken for a header, unless the labels show that it is a '
            'class. To be sure, remove a header, or number the names.'
        )
    names = _in_order(path, _plain_entries(path, lines))
    names.header = header
    return names


def filled_lines(text: str) -> Lines:
    """By their numbers, without comments and empty rows. A single sign, such as a comma, may be a class."""
    lines: Lines = {}
    for number, written in enumerate(tables.lines_of(text), 1):
        line = re.sub(r'^ *# .*|^sep=.|\s# +\D.*', '', written).rstrip().rstrip('\x1a')
        if line.strip(tables.BLANK) or (len(line) == 1 and line not in next(iter(lines.values()), '')):
            lines[number] = line
    return lines


def _json_entries(path: Location, content: object) -> list[_ClassRow]:
    if isinstance(content, dict):
        content = content.get('id2label', content)  # The config of a Hugging Face model.
    if isinstance(content, dict):
        content = list(content.items())
    entries = []
    items = content if isinstance(content, list) else [content]
    for item in items:
        match item:
            case str(name):
                entries.append(_ClassRow(0, name.strip()))
            case (str(number), [str(synset), str(name)]) if re.fullmatch(r'n\d{8}', synset):
                entries.append(_ClassRow(0, name, number, synset))
            case (str(key), str() | int() as value):
                entries.append(_pair(0, [key.strip(), str(value).strip()]))
            case _:
                raise UserError(
                    f'{path}: found {item!r:.80}, expected a list of names, or names and numbers.'
                )
        check_characters(entries[-1].name, str(path))
    return entries


def _table_entries(path: Location, lines: Lines) -> list[_ClassRow]:
    """Empty unless a header or a number shows that the delimiter is not part of a name."""
    for delimiter in tables.DELIMITERS:
        rows = [(number, tables.split_line(line, delimiter)) for number, line in lines.items()]
        first, titles = rows[0], [plain_name(cell) for cell in rows[0][1]]
        width = tables.width_of(titles)
        has_header = bool(set(titles) & set(_NAME_TITLES)) and not any(map(_is_number, titles))
        if has_header and width > 1 and len(rows) > 1:
            return _columns(path, titles, list(tables.data_rows(path, rows, first, True, width)))
        pairs = [cells[:2] for _, cells in rows if tables.width_of(cells) == 2]
        numbers = [cell for pair in pairs for cell in pair if _is_number(cell)]
        if 2 * len(numbers) < len(rows):
            continue
        # 'Hummer, 2000' is a name, but 'dog, 1' and 'dog,2000' are rows.
        if min(map(float, numbers)) <= 1 or f'{delimiter} ' not in lines[first[0]]:
            return [_pair(*row) for row in tables.data_rows(path, rows, (first[0], ['name', 'id']), False, 2)]
    return []


def _columns(path: Location, titles: list[str], rows: list[tables.RawRow]) -> list[_ClassRow]:
    if not rows:
        return []
    line, cells = rows[0]
    numeric = [title for title, cell in zip(titles, cells, strict=False) if _is_number(cell)]
    names = [title for title in _NAME_TITLES if title in titles and title not in numeric]
    numbers = [title for title in _NUMBER_TITLES if title in numeric]
    is_unexplained = any(numeric) and not any(numbers)  # Such as 'code', which may be the class or a count.
    if not names or is_unexplained:
        raise bad_line(path, line, cells, "expected the columns 'name' and 'id'")
    name = titles.index(names[0])
    number = titles.index(numbers[0]) if numbers else None
    return [_ClassRow(line, cells[name], None if number is None else cells[number]) for line, cells in rows]


def _pair(line: int, cells: list[str]) -> _ClassRow:
    first, second = cells[:2]
    if _is_number(first) and not _is_number(second):
        return _ClassRow(line, second, first)
    return _ClassRow(line, first, second)


def _numbered_entries(path: Location, lines: Lines) -> list[_ClassRow]:
    """Numbers beside a space count the lines, or else are text, as in ``Boeing 737`` and ``2 stars``."""
    below_first = {number: lines[number] for number in list(lines)[1:]}
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        entries = _matching(pattern, lines) or _matching(pattern, below_first)
        numbers = [int(entry.number or 0) for entry in entries]
        words = {entry.name.removesuffix('s') for entry in entries}
        if len(words) > 1 and min(numbers) <= 1 and max(numbers) <= 2 * len(numbers):
            if len(entries) < len(lines):
                raise _refuse(path, lines, min(lines))
            return entries
    return []


def _plain_entries(path: Location, lines: Lines) -> list[_ClassRow]:
    names = {number: _trimmed(line) for number, line in lines.items()}
    (top, first), *others = names.items()
    if not others:
        rows = (tables.split_line(first, delimiter) for delimiter in tables.DELIMITERS)
        return [_ClassRow(top, unquote(name)) for name in max(rows, key=len) if name]
    for number, name in names.items():
        follows_title = top + 1 not in names and number == others[0][0] and plain_name(name) in _NAME_TITLES
        if follows_title or _NOT_A_NAME.search(name):
            raise _refuse(path, lines, number)
    is_pandas_header = first == '0' and all(re.search(r'\D\D', name) for _, name in others)
    # ImageNet's names hold commas too, but a space follows each.
    if is_pandas_header or all(re.match(r'[^"]+[;,|]\S', name) for name in names.values()):
        raise _refuse(path, lines, top)
    if top + 1 not in names and len(others) > 1:
        logger.warning(f'{path}: {first!r:.80} is taken for class 0. Remove it if it is a title.')
    return [_ClassRow(number, unquote(name) or name) for number, name in names.items()]


def _trimmed(line: str) -> str:
    """Without a spreadsheet's empty cells."""
    return line.strip().rstrip(';,|') or line


def _in_order(path: Location, entries: list[_ClassRow]) -> ClassFile:
    numbers = [float(e.number) if e.number and _is_number(e.number) else -1 for e in entries]
    is_numbered = any(entry.number is not None for entry in entries)
    first = int(0 not in numbers and 1 in numbers)
    classes = dict[float, _ClassRow]()
    for index, entry in enumerate(entries):
        position = numbers[index] - first if is_numbered else index
        if not entry.name or position in classes or not 0 <= position < len(entries):
            place = f'{path}, line {entry.line}' if entry.line else path
            raise UserError(
                f'{place}: found {entry.name!r:.80} and {entry.number!r:.80}, expected a name and a number '
                f'from {first} to {first + len(entries) - 1} that no other row has.'
            )
        classes[position] = entry
    ordered = [classes[index] for index in range(len(entries))]
    names = ClassFile((entry.name for entry in ordered), path, first if is_numbered else None)
    names.aliases = {entry.alias: index for index, entry in enumerate(ordered) if entry.alias}
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated and not ordered[0].alias.startswith('n0'):  # ImageNet has two cranes, told apart by synset.
        logger.warning(f'{path} gives the name {repeated[0]!r} to several classes.')
    return names


def _matching(pattern: re.Pattern, lines: Lines) -> list[_ClassRow]:
    """Empty unless every line matches."""
    entries = []
    for number, line in lines.items():
        match = pattern.fullmatch(line.strip())
        if not match:
            return []
        entries.append(_ClassRow(number, unquote(match['name']), match['number'], match['alias']))
    return entries


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r'[0-9]{1,9}(\.0*)?', cell))


def _refuse(path: Location, lines: Lines, number: int) -> UserError:
    return bad_line(path, number, lines[number], f'expected {_FORMS}')
