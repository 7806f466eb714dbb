"""Class names as text or JSON, with or without their numbers. See docs/tables.md."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from imoe.data.classes import ClassFile, plain_name
from imoe.data.files import tables
from imoe.data.files.records import check_characters, read_json, suffix_of
from imoe.data.files.tables import Record
from imoe.data.vision.lists import unquote
from imoe.errors import UserError
from imoe.storage import Location
from imoe.storage.reading import read_text

logger = logging.getLogger('imoe')

_NAME_TITLE = re.compile(r'((class|label|category|display) ?)?names?')
_CLASS_TITLE = re.compile(r'class(es)?|labels?|category|categories')
_NUMBER_TITLE = re.compile(r'((class|label|category) ?)?(id|index|idx|number|no\.)')
_TEXT_TITLE = re.compile(r'(text|caption|sentence|prompt)s?')
_COUNT_TITLE = re.compile(r'n|counts?|freq(uency)?|samples|images|videos')
_COMMENT = re.compile(r'^\s*(# |```|sep=).*|\s# +\D.*')
_JSON_START = re.compile(r'\s*(\[\s*["\'\[{]|\[\]$|\{\s*["\'0-9])')
_NUMBER = re.compile(r'[0-9]{1,9}(\.0*)?')
_SYNSET = re.compile(r'n[0-9]{8}')
_AFTER_SYNSET = re.compile(r'(n[0-9]{8})[\s,;:|]+(?:([0-9]+) (?=\S+$))?(\S.*)')
_NUMBERED = (
    re.compile(r'(?P<number>[0-9]{1,9})(?:[.)]?\s+(?:[-=:]\s+)?|[:=]\s*)(?P<name>.+)'),
    re.compile(r'(?P<name>.*?[^\s:=])[\s:=]+(?P<number>[0-9]{1,9})'),
)

Line = tuple[int, str]


def read_names(path: Location) -> ClassFile:
    text = read_text(path)
    if suffix_of(path) in ('.yaml', '.yml'):
        raise UserError(f'{path} is YAML, expected a name in each line, a table or JSON.')
    lines = filled_lines(text)
    if suffix_of(path) == '.json' or _JSON_START.match(''.join(line for _, line in lines[:2])):
        names = _from_columns(path, [], _json_rows(path))
    else:
        names = _from_synsets(path, lines) or _from_table(path, lines) or _from_lines(path, lines)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated and not any(map(_SYNSET.fullmatch, names.aliases)):
        logger.warning(f'{path} gives the name {repeated[0]!r} to several classes.')
    return names


def read_texts(path: Location) -> list[str]:
    """Texts to choose among: one in each line, a JSON list, or the column ``text`` of a table."""
    text, suffix = read_text(path), suffix_of(path)
    if suffix == '.json':
        return list(_from_columns(path, [], _json_rows(path)))
    lines = [line.strip() for line in tables.lines_of(text) if line.strip()]
    if suffix not in ('.csv', '.tsv', '.jsonl') or not lines:
        return lines
    titles = [unquote(title.strip(' {')) for title in re.split('[\t;,|:]', lines[0])]
    if column := next((title for title in titles if _TEXT_TITLE.fullmatch(plain_name(title))), None):
        return [row.cells[0] for row in tables.read_table(path, [column], header=True) if row.cells[0]]
    return [unquote(line) for line in lines]


def filled_lines(text: str) -> list[Line]:
    """Without comments and empty rows. A single sign may be a class, unless it is the file's delimiter."""
    lines: list[Line] = []
    for number, written in enumerate(tables.lines_of(text), 1):
        line = _COMMENT.sub('', written.rstrip().rstrip('\x1a'))
        is_sign = len(line) == 1 and not (lines and line in lines[-1][1][1:])
        if line.strip(tables.BLANK) or is_sign:
            lines.append((number, line))
    return lines


def _is_name_title(cell: str) -> bool:
    return any(pattern.fullmatch(plain_name(cell)) for pattern in (_NAME_TITLE, _CLASS_TITLE))


def _is_title(cell: str) -> bool:
    return _is_name_title(cell) or bool(_NUMBER_TITLE.fullmatch(plain_name(cell)))


def _json_rows(path: Location) -> list[Record]:
    content = read_json(path)
    if isinstance(content, dict) and 'id2label' in content:  # The config of a Hugging Face model.
        content = content['id2label']
    elif isinstance(content, dict) and len(content) == 1 and _is_name_title(*content):
        (content,) = content.values()
    if isinstance(content, dict):
        rows = [[key, *value] if isinstance(value, list) else [key, value] for key, value in content.items()]
    else:
        rows = [[name] for name in content] if isinstance(content, list) else [[content]]
    for row in rows:
        if len(row) != len(rows[0]) or not all(type(cell) in (str, int) for cell in row):
            raise UserError(
                f'{path}: found {row!r:.80}, expected a list of names, or names and their numbers.'
            )
    return [(0, [check_characters(str(cell), str(path)).strip() for cell in row]) for row in rows]


def _from_synsets(path: Location, lines: Sequence[Line]) -> ClassFile | None:
    """ImageNet's ``n01440764 tench, Tinca tinca``, perhaps with a number in between."""
    rows = []
    for number, line in lines:
        if not (match := _AFTER_SYNSET.fullmatch(line.strip())) or match[3].isdigit():
            return None
        rows.append((number, [match[1], match[2] or '', unquote(match[3])]))
    return _from_columns(path, [], rows)


def _from_table(path: Location, lines: Sequence[Line]) -> ClassFile | None:
    """None unless a header or a column of numbers shows that the delimiters are not part of the names."""
    for delimiter in tables.DELIMITERS:
        rows = [(number, tables.split_line(line, delimiter)) for number, line in lines]
        wide = [row for row in rows if tables.width_of(row[1]) > 1]
        if len(rows) == 1 and wide and len(wide[0][1]) > 2:  # All names in one line.
            return None
        numbered = [row for row in wide if any(map(_is_number, row[1]))]
        if numbered and 2 * len(numbered) >= len(rows) - 1:
            above = wide[: wide.index(numbered[0])]
            is_pandas = numbered[0][1] in (['', '0'], ['', '0', '1'])  # Its columns have no names.
            header = numbered[0] if is_pandas else above[-1] if above else None
        elif not (header := next((row for row in wide[:5] if any(map(_is_name_title, row[1]))), None)):
            continue
        is_prose = all(', ' in line and not re.search(r'\b[01]\b|\t', line) for _, line in lines)
        if (is_prose and not header) or (not numbered and 2 * len(wide) <= len(rows)):
            continue
        first = header or rows[0]
        body = tables.data_rows(
            path, rows[rows.index(first) :], first, bool(header), tables.width_of(first[1])
        )
        return _from_columns(path, first[1] if header else [], list(body))
    return None


def _from_lines(path: Location, lines: Sequence[Line]) -> ClassFile:
    """A name in each line, perhaps with a bullet or a number, or all of them in one line."""
    if len(lines) > 1 and all(re.search('.[;,|]$', line) for _, line in lines[:-1]):
        lines = [(number, line.rstrip(';,|')) for number, line in lines]
    lines = _below_header(path, lines)
    for delimiter in tables.DELIMITERS:
        if len(lines) == 1 and len(cells := tables.split_line(lines[0][1], delimiter)) > 1:
            return ClassFile(filter(None, map(unquote, cells)), path)
        # ImageNet's names hold commas, but a space follows each.
        if lines and all(re.match(rf'[^"]+[{delimiter}]\S', line) for _, line in lines):
            raise UserError(
                f'{path}, line {lines[0][0]}: found {lines[0][1]!r:.200}, and {delimiter!r} in every line. '
                "Write a name in each line, in quotes if need be, or a header that calls one column 'name'."
            )
    bullets = all(line.lstrip().startswith(('- ', '* ')) for _, line in lines)
    lines = [(number, line.strip()[2 * bullets :].strip()) for number, line in lines]
    return _numbered_at_spaces(path, lines) or ClassFile((unquote(line) or line for _, line in lines), path)


def _below_header(path: Location, lines: Sequence[Line]) -> Sequence[Line]:
    """The header is the first line, or the first after a title and an empty line."""
    gaps = [index for index in range(1, len(lines)) if lines[index][0] > lines[index - 1][0] + 1]
    for index in [*gaps[:1], 0] if len(lines) > 1 else []:
        number, line = lines[index]
        words = [unquote(word) for word in line.split()]
        is_titles = _is_name_title(unquote(line)) or (len(words) > 1 and all(map(_is_title, words)))
        # R and pandas write these above a column that has no name.
        is_unnamed = line == '"x"' or (
            line == '0' and all(re.search(r'\D{2}', name) for _, name in lines[1:])
        )
        if index < 5 and (is_titles or is_unnamed or re.search(r'\w:$', line)):
            logger.warning(f'{path}, line {number}: {line!r:.80} is taken for a header, not for a class.')
            return lines[index + 1 :]
    if gaps == [1] and len(lines) > 2:
        logger.warning(f'{path}: {lines[0][1]!r:.80} is taken for class 0. Remove it if it is a title.')
    return lines


def _numbered_at_spaces(path: Location, lines: Sequence[Line]) -> ClassFile | None:
    """UCF101's ``1 Archery``, or ``cat 0``. The numbers in ``2 stars`` and ``Boeing 737`` are text."""
    for pattern in _NUMBERED:
        matches = [match for _, line in lines if (match := pattern.fullmatch(line))]
        if len({match['name'].removesuffix('s') for match in matches}) < 2 or len(matches) < len(lines) - 1:
            continue
        if not all(re.search(r'[^\W\d]', match['name']) for match in matches):  # Such as 1:1 and 2:3.
            continue
        numbers = [int(match['number']) for match in matches]
        if len(matches) == len(lines) and _counts_up(numbers):
            rows = [(0, [match['number'], unquote(match['name']), match[0]]) for match in matches]
            return _from_columns(path, ['number', 'name', 'line'], rows)
        if min(numbers) <= 1:
            logger.warning(
                f'{path}: the numbers do not count all lines from 0 or 1, so they are taken for part of the '
                f'names, as in {matches[0][0]!r:.80}.'
            )
    return None


def _from_columns(path: Location, titles: Sequence[str], rows: Sequence[Record]) -> ClassFile:
    if not rows:
        return ClassFile([], path)
    columns = dict(enumerate(zip(*(cells for _, cells in rows), strict=False)))
    columns = {place: cells for place, cells in columns.items() if any(cells)}
    title = dict(enumerate(map(plain_name, titles or [''] * len(rows[0][1]))))
    numeric = [p for p, cells in columns.items() if 2 * sum(map(_is_number, cells)) >= len(cells)]
    numbering = [p for p in numeric if _NUMBER_TITLE.fullmatch(title[p])]
    numbering = numbering or [p for p in numeric if not _COUNT_TITLE.fullmatch(title[p])]
    number = numbering[-1] if numbering and len(columns) > 1 else None
    words = [p for p in columns if p not in numeric] or [p for p in columns if p != number]
    candidates = (
        [p for p in words if _NAME_TITLE.fullmatch(title[p])]
        or [p for p in words if not all(map(_SYNSET.fullmatch, columns[p]))]
        or words
    )
    if len(candidates) > 1:
        candidates = [p for p in candidates if _CLASS_TITLE.fullmatch(title[p])]
    if len(candidates) != 1:
        raise _refuse(path, rows[0], "a name and a number, or a header that calls one column 'name'")

    classes = list(range(len(rows))) if number is None else _numbers(path, rows, number)
    ordered = [row for _, row in sorted(zip(classes, rows, strict=True))]
    if unnamed := next((row for row in rows if not row[1][candidates[0]]), None):
        raise _refuse(path, unnamed, 'a name')
    names = ClassFile(
        (cells[candidates[0]] for _, cells in ordered), path, None if number is None else min(classes)
    )
    for place in words:
        if len(set(columns[place])) == len(rows):
            names.aliases |= {cells[place]: index for index, (_, cells) in enumerate(ordered)}
    return names


def _numbers(path: Location, rows: Sequence[Record], column: int) -> list[int]:
    numbers = [int(float(cells[column])) if _is_number(cells[column]) else -1 for _, cells in rows]
    first = int(0 not in numbers and 1 in numbers)
    unused = set(range(first, first + len(rows)))
    for row, number in zip(rows, numbers, strict=True):
        if number not in unused:
            last = first + len(rows) - 1
            raise _refuse(path, row, f'a name and a number from {first} to {last} that no other row has')
        unused.remove(number)
    return numbers


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _counts_up(numbers: Sequence[int]) -> bool:
    return min(numbers) <= 1 and sorted(numbers) == list(range(min(numbers), min(numbers) + len(numbers)))


def _refuse(path: Location, row: Record, expected: str) -> UserError:
    place = f'{path}, line {row[0]}' if row[0] else path
    return UserError(f'{place}: found {row[1]!r:.200}, expected {expected}.')
