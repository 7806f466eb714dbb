"""What the datasets of labelled sentences share: reading their rows, and numbering their classes."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from imoe.arguments import satisfies, under_key
from imoe.data.classes import Place, found_label, log_classes, number_classes, warn_of_contradictions
from imoe.data.files.records import holds_records
from imoe.data.files.sources import Files, find_files
from imoe.data.files.tables import Column, Row, read_table
from imoe.data.fraction import choose_fraction
from imoe.errors import ConfigError, UserError
from imoe.logs import logger

Columns = Annotated[Sequence[Column], satisfies(lambda keys: len(keys) in (1, 2), 'one column or two')]
ClassNames = Annotated[
    Sequence[str], satisfies(lambda names: len(set(names)) == len(names) > 1, 'two or more different names')
]

_FRACTION = re.compile(r'[-+]?\d*[.,]0*[1-9]\d*')
_TEXT_TITLE = re.compile(r'(text|sentence|question|premise)[ _]?[1a]?', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r'[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))')  # 1,234 may be a thousand times more.


class LabelledRows:
    """The labels of a dataset that is read from tables. ``LabelledText`` describes the arguments."""

    _spellings: np.ndarray

    def _read_rows(
        self,
        files: Files,
        text_key: Column | Columns,
        label_key: Column | None,
        regression: bool,
        class_names: Sequence[str] | None,
        header: bool | None,
        fraction: float,
        fraction_seed: int,
    ) -> list[list[str]]:
        """Keep the labels, and return the sentences of each sample."""
        texts = [text_key] if isinstance(text_key, str | int) else list(text_key)
        columns = texts if label_key is None else [*texts, label_key]
        if label_key in texts:
            raise ConfigError('label_key', f'found {label_key!r}, which is also the text.')
        if regression and label_key is None:
            raise ConfigError('regression', 'has no effect without label_key. Set it to False.')
        if class_names is not None and (regression or label_key is None):
            raise ConfigError('class_names', 'has no effect without classes. Set it to None.')
        if header is False and any(isinstance(column, str) for column in columns):
            raise ConfigError('header', f'found False, so the columns {columns} must be given by number.')
        self.regression = regression
        self.class_names: list[str] | None = None
        self._labels: np.ndarray | None = None
        with under_key('files'):
            sources = find_files(files)
            rows = [row for source in sources for row in _read(source, columns, len(texts), header)]
            if regression:
                self._labels = np.array([_score(row) for row in rows], '<f4')
            elif label_key is not None:
                place = sources[0] if len(sources) == 1 else f'{sources[0]} and {len(sources) - 1} more'
                self._set_classes(place, rows, class_names)
        if header is not None and all(map(holds_records, sources)):
            raise ConfigError('header', 'has no effect on JSON lines or Parquet. Set it to None.')
        kept = choose_fraction(len(rows), fraction, fraction_seed, None if regression else self._labels)
        if kept is not None:
            rows = [rows[index] for index in kept]
            self._labels = None if self._labels is None else self._labels[kept]
            if self.class_names is not None:
                self._spellings = self._spellings[kept]
        return [row.cells[: len(texts)] for row in rows]

    def use_classes(self, names: Sequence[str]) -> None:
        """Number the labels as the training data or a model does, which may know more classes."""
        if self.class_names is None:
            raise ConfigError('regression', f'the data has no classes, expected {list(names)!r:.200}.')
        if self.class_names != list(names):
            with under_key('files'):
                self.class_names, classes = number_classes(self._first_places, names)
            self._labels = np.array(classes, '<i8')[self._spellings]

    def _set_classes(self, place: object, rows: Sequence[Row], names: Sequence[str] | None) -> None:
        self._first_places: dict[str, Place] = {}
        for row in rows:
            self._first_places.setdefault(row.cells[-1], (row.source, row.line))
        if names is None and (score := next(filter(_FRACTION.fullmatch, self._first_places), None)):
            raise UserError(
                f'{found_label(self._first_places[score], score)}. For scores, set regression=True.'
            )
        numbers = {label: number for number, label in enumerate(self._first_places)}
        self._spellings = np.array([numbers[row.cells[-1]] for row in rows], np.int32)
        self.class_names, classes = number_classes(self._first_places, names)
        self._labels = np.array(classes, '<i8')[self._spellings]
        log_classes(place, self.class_names, self._labels)
        hashes = np.array([hash(tuple(row.cells[:-1])) for row in rows])
        warn_of_contradictions(place, hashes, self._labels, lambda index: rows[index].cells[:-1])


def _read(source: Path, columns: Sequence[str | int], sentences: int, header: bool | None) -> list[Row]:
    rows = list(read_table(source, columns, bool(header)))
    if not rows:
        raise UserError(f'{source} holds no samples.')
    if empty := [row for row in rows if not all(row.cells[:sentences])]:
        logger.warning(f'{source}: no text in {len(empty):,} sample(s), such as line {empty[0].line}.')
    is_labelled = len(columns) > sentences
    if is_labelled and (unlabelled := next((row for row in rows if not row.cells[-1]), None)):
        raise UserError(f'{source}, line {unlabelled.line}: found no label in column {columns[-1]!r}.')
    if header is None and all(isinstance(column, int) for column in columns):
        _check_first_row(rows, columns, is_labelled)
    return rows


def _check_first_row(rows: Sequence[Row], columns: Sequence[str | int], is_labelled: bool) -> None:
    """Refuse to take for a sample what looks like a header."""
    cells, source, line = rows[0]
    advice = 'Set header=True if this row names the columns, or else header=False.'
    label = cells[-1]
    if is_labelled and re.search(r'[^\W\d]', label) and sum(row.cells[-1] == label for row in rows) == 1:
        raise UserError(f'{source}, line {line}: no other row has the label {label!r}. {advice}')
    is_numbered = cells == [str(column) for column in columns]  # pandas' header for columns without names.
    if is_numbered or (not is_labelled and _TEXT_TITLE.fullmatch(cells[0])):
        raise UserError(f'{source}, line {line}: found {cells}. {advice}')


def _score(row: Row) -> float:
    label = row.cells[-1]
    try:
        score = float(label.replace(',', '.') if _DECIMAL_COMMA.fullmatch(label) else label)
    except ValueError:
        score = math.nan
    if not abs(score) <= float(np.finfo(np.float32).max):
        raise UserError(f'{found_label((row.source, row.line), label)}, expected a number such as 3.8.')
    return score
