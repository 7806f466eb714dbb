"""Read columns of a TSV, a CSV or JSON lines, however a program or a spreadsheet saved them."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from imoe.arguments import NonNegativeInt
from imoe.data.classes import plain_name
from imoe.data.files.json_lines import (
    check_characters,
    is_json_lines,
    read_objects,
    suffix_of,
)
from imoe.data.files.lines import BLANK, DELIMITERS, read_lines
from imoe.errors import UserError, suggest

_TOP = 30  # The rows that decide the delimiter, and among which the header stands.
# A cell as a spreadsheet writes it. One with both tabs and line ends is rather rows between stray quotes.
_CELL = r'(?:"(?:[^"\t]|"")*"|"(?:[^"\n]|"")*"|[^"\t\n]*)'
_QUOTED_ROW = re.compile(f'(?:{_CELL}\t)*{_CELL}\n')
_SPACE_AFTER_CELL = re.compile(r'([^"](?:"")*)" +$')

Column = str | NonNegativeInt
_Record = tuple[int, list[str]]


class Row(NamedTuple):
    """The cells that were asked for, without white space around them, and the line on which they start."""

    cells: list[str]
    source: Path
    line: int


def read_table(
    path: Path, columns: Sequence[str | int], header: bool, keys: str = 'text_key and label_key'
) -> Iterator[Row]:
    """The rows that are not blank.

    Args:
        columns: Names, or numbers from 0.
        header: Leave out the first row, as is done anyway if a column is given by name.
        keys: The config keys that name the columns, for messages.
    """
    lines = [line.lstrip('\ufeff') for line in read_lines(path)]
    if is_json_lines(path):

        def row(record: dict, number: int) -> Row:
            return Row([_json_cell(record, column) for column in columns], path, number)

        yield from read_objects(path, lines, str(columns[0]), row)
        return
    is_list = len(columns) == 1 and suffix_of(path) != '.csv'  # Bare sentences, whose commas are text.
    records = _records(path, lines, '\t' if is_list else _delimiter(path, lines))
    top = list(itertools.islice(records, _TOP))
    if not top:
        return
    names = [column for column in columns if isinstance(column, str)]
    first = _find_header(top, names) if names else 0
    titles = top[first][1]
    places = [_place(path, top[first], column, keys) for column in columns]
    has_header = bool(names or header)
    # Without a header, a first row that is wider than the others may have a delimiter in its text.
    needed = max(places if has_header else [*places, *(place for place, cell in enumerate(titles) if cell)])
    for number, cells in itertools.chain(top[first + has_header :], records):
        if len(cells) <= needed or any(cells[len(titles) :]):
            raise UserError(
                f'{path}, line {number}: found {len(cells)} column(s) in {lines[number - 1]!r:.200}, '
                f'expected {len(titles)} as in line {top[first][0]}. Quote a text that holds the delimiter.'
            )
        if not has_header or cells != titles:  # Files that were joined repeat the header.
            yield Row([cells[place] for place in places], path, number)


def _json_cell(record: dict, column: str | int) -> str:
    if column not in record:
        raise UserError(
            f'no field {column!r}; text_key and label_key name them. {suggest(str(column), record)}'
        )
    value = record[column]
    if value is None or isinstance(value, list | dict):
        raise UserError(f'field {column!r} holds {json.dumps(value):.40}, expected a string or a number.')
    return check_characters(value, str(column)).strip() if isinstance(value, str) else json.dumps(value)


def _delimiter(path: Path, lines: Sequence[str]) -> str:
    """The one that gives most of the first rows the same number of cells. A TSV's tabs need no vote."""
    top = list(itertools.islice((line for line in lines if line.strip(BLANK)), _TOP))
    if suffix_of(path) == '.tsv' and any('\t' in line for line in top):
        return '\t'
    unquoted = re.sub(r'"[^"]*"', '', '\n'.join(top)).split('\n')

    def agreement(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in (top if delimiter == '\t' else unquoted))
        return max((rows for count, rows in counts.items() if count), default=0)

    best = max(DELIMITERS, key=agreement)
    return best if agreement(best) or suffix_of(path) != '.csv' else ','


def _records(path: Path, lines: Sequence[str], delimiter: str) -> Iterator[_Record]:
    """The cells of each row. Quotes in a TSV are text, as in GLUE, unless all follow the rules of CSV."""
    if delimiter == '\t' and not _is_quoted('\n'.join(lines) + '\n'):
        records: Iterable[_Record] = enumerate((line.split('\t') for line in lines), 1)
    else:
        records = _csv_records(path, lines, delimiter)
    for number, cells in records:
        if any(cell.strip(BLANK) for cell in cells):
            yield number, [cell.strip() for cell in cells]


def _is_quoted(text: str) -> bool:
    if '"' not in text:
        return False
    position = 0
    while row := _QUOTED_ROW.match(text, position):
        position = row.end()
    return position == len(text)


def _csv_records(path: Path, lines: Sequence[str], delimiter: str) -> Iterator[_Record]:
    ended = (_SPACE_AFTER_CELL.sub(r'\1"', line) + '\n' for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}, line {number}: found {lines[number - 1]!r:.200} ({error}). '
            'A text with quotes must be quoted as a whole, and its own quotes doubled.'
        ) from None


def _find_header(top: Sequence[_Record], names: Sequence[str]) -> int:
    """The first row with the most of these names. Titles and comments may stand above it."""
    wanted = set(map(plain_name, names))
    return max(range(len(top)), key=lambda index: len(wanted & set(map(plain_name, top[index][1]))))


def _place(path: Path, header: _Record, column: str | int, keys: str) -> int:
    number, titles = header
    if isinstance(column, int):
        if column >= len(titles):
            raise UserError(
                f'{path}, line {number}: found {len(titles)} column(s), so none has the number {column}. '
                'They count from 0.'
            )
        return column
    places = [place for place, title in enumerate(titles) if title == column]
    places = places or [
        place for place, title in enumerate(titles) if plain_name(title) == plain_name(column)
    ]
    if not places:
        raise UserError(
            f'{path}, line {number}: no column is called {column!r}; {keys} take names or '
            f'numbers from 0. {suggest(column, titles):.300}'
        )
    if len(places) > 1:
        raise UserError(
            f'{path}, line {number}: columns {places} are all called {column!r}. Give its number.'
        )
    return places[0]
