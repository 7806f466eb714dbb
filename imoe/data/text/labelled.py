"""Sentences and pairs of sentences with a class or a score, as in GLUE (Wang et al., 2019)."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch

from imoe.arguments import NonNegativeInt, satisfies, under_key
from imoe.data.classes import Place, found_label, log_classes, number_classes, warn_of_contradictions
from imoe.data.digests import fingerprint_of
from imoe.data.files.records import holds_records
from imoe.data.files.sources import Files, find_files
from imoe.data.files.tables import Column, Row, read_table
from imoe.data.fraction import KeptFraction, choose_fraction
from imoe.data.strings import PackedStrings
from imoe.data.text.vocabulary import EncoderText
from imoe.errors import ConfigError, UserError
from imoe.logs import logger
from imoe.registry import DATASETS

Columns = Annotated[Sequence[Column], satisfies(lambda keys: len(keys) in (1, 2), 'one column or two')]
ClassNames = Annotated[
    Sequence[str], satisfies(lambda names: len(set(names)) == len(names) > 1, 'two or more different names')
]

_FRACTION = re.compile(r'[-+]?\d*[.,]0*[1-9]\d*')
_TEXT_TITLE = re.compile(r'(text|sentence|question|premise)[ _]?[1a]?', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r'[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))')  # 1,234 may be a thousand times more.

_ROWS_AT_ONCE = 4096


class LabelledRows:
    """The labels of a dataset that is read from tables. ``LabelledText`` describes the arguments."""

    _label_codes: np.ndarray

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
                self._label_codes = self._label_codes[kept]
        self._columns = [PackedStrings(row.cells[column] for row in rows) for column in range(len(texts))]
        return [row.cells[: len(texts)] for row in rows]

    def identify(self, index: int) -> dict[str, Any]:
        """The sentence of a sample, or the list of its two."""
        texts = [column[index] for column in self._columns]
        return {'text': texts[0] if len(texts) == 1 else texts}

    def use_classes(self, names: Sequence[str]) -> None:
        """Number the labels as the training data or a model does, which may know more classes."""
        if self.class_names is None:
            raise ConfigError('regression', f'the data has no classes, expected {list(names)!r:.200}.')
        if self.class_names != list(names):
            with under_key('files'):
                self.class_names, classes = number_classes(self._first_places, names)
            self._labels = np.array(classes, '<i8')[self._label_codes]

    def _set_classes(self, place: object, rows: Sequence[Row], names: Sequence[str] | None) -> None:
        self._first_places: dict[str, Place] = {}
        for row in rows:
            self._first_places.setdefault(row.cells[-1], (row.source, row.line))
        if names is None and (score := next(filter(_FRACTION.fullmatch, self._first_places), None)):
            raise UserError(f'{found_label(self._first_places, score)}. For scores, set regression=True.')
        numbers = {label: number for number, label in enumerate(self._first_places)}
        self._label_codes = np.array([numbers[row.cells[-1]] for row in rows], np.int32)
        self.class_names, classes = number_classes(self._first_places, names)
        self._labels = np.array(classes, '<i8')[self._label_codes]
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
        raise UserError(
            f'{found_label({label: (row.source, row.line)}, label)}, expected a number such as 3.8.'
        )
    return score


@DATASETS.register_module()
class LabelledText(LabelledRows, EncoderText):
    """The rows of TSV, CSV or JSON-lines files, as ``<s> A </s>`` or ``<s> A </s> </s> B </s>``.

    A sample has ``input_ids``, their number ``lengths``, and ``labels``: an int64 class or a float32 score.

    Args:
        files: A file, a glob pattern or a list of them.
        seq_len: The maximum sequence length. The longer sentence is truncated first.
        tokenizer: With ``dictionary``, as in the ``TextBlocks`` of pre-training. After pre-training on
            fairseq's files, the tokenizer that encoded them.
        dictionary: fairseq's ``dict.txt``.
        text_key: The column of the text, or two of them for a pair: a name, or a number from 0.
        label_key: The column of the label. With None, samples have no ``labels``.
        regression: Labels are scores rather than classes.
        class_names: The classes in order. By default they are the names found, sorted, or the numbers.
        header: Whether the first row holds names. Only needed where all columns are given by number.
        fraction: The fraction of each class to keep.
        fraction_seed: Decides which samples those are. The run's seed does not.

    Attributes:
        class_names: The name of each class, or None without classes.
        fingerprint: Changes when the samples do.
        longest_row: The most tokens that a row has.
    """

    def __init__(
        self,
        files: Files,
        seq_len: Annotated[int, satisfies(lambda n: n >= 6, 'an integer of 6 or more')] = 512,
        tokenizer: str | os.PathLike | None = None,
        dictionary: str | os.PathLike | None = None,
        text_key: Column | Columns = 'text',
        label_key: Column | None = 'label',
        regression: bool = False,
        class_names: ClassNames | None = None,
        header: bool | None = None,
        fraction: KeptFraction = 1,
        fraction_seed: NonNegativeInt = 0,
    ) -> None:
        self.seq_len = seq_len
        rows = self._read_rows(
            files, text_key, label_key, regression, class_names, header, fraction, fraction_seed
        )
        super().__init__(tokenizer, dictionary)
        self._ids, self._ends = self._encode(rows, len(rows[0]))
        self.longest_row = int(np.diff(self._ends).max())

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._ids, self._ends, self._labels)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        ids = torch.from_numpy(self._ids[self._ends[index] : self._ends[index + 1]].astype(np.int64))
        sample = dict(input_ids=ids, lengths=torch.tensor(len(ids)))
        return sample if self._labels is None else sample | dict(labels=torch.tensor(self._labels[index]))

    def _encode(self, rows: Sequence[list[str]], sentences: int) -> tuple[np.ndarray, np.ndarray]:
        """All ids in one array, which forked workers share, and the bounds of the rows in it."""
        start, end = np.array([self.bos_id], np.uint32), np.array([self.eos_id], np.uint32)
        room = self.seq_len - 2 * sentences
        parts, lengths, truncated = [], [0], 0
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            texts = [text for row in rows[first : first + _ROWS_AT_ONCE] for text in row]
            encoded, pieces = self._vocabulary.loaded._encode_many(texts), []
            for index in range(0, len(encoded), sentences):
                whole = encoded[index : index + sentences]
                a, *b = _truncate(whole, room)
                pieces += [start, a, end, end, *b, end] if b else [start, a, end]
                length = sum(map(len, whole))
                lengths.append(min(length, room) + 2 * sentences)
                truncated += length > room
            parts.append(np.concatenate(pieces, dtype='<u4'))
        if truncated:
            logger.info(
                f'{truncated:,} of {len(rows):,} samples are truncated to seq_len={self.seq_len} tokens.'
            )
        return np.concatenate(parts), np.cumsum(lengths, dtype='<i8')


@DATASETS.register_module()
class LabelledSentences(LabelledRows):
    """The same rows as strings, for a model that tokenises them itself, such as in a cloze template.

    A batch has ``texts``, the one or two sentences of each sample, and int64 ``labels``. ``LabelledText``
    describes the arguments and attributes.
    """

    def __init__(
        self,
        files: Files,
        text_key: Column | Columns = 'text',
        label_key: Column = 'label',
        class_names: ClassNames | None = None,
        header: bool | None = None,
        fraction: KeptFraction = 1,
        fraction_seed: NonNegativeInt = 0,
    ) -> None:
        self._read_rows(files, text_key, label_key, False, class_names, header, fraction, fraction_seed)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._labels, *(column.data for column in self._columns))

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        texts = [column[index] for column in self._columns]
        return dict(texts=texts, labels=int(np.asarray(self._labels)[index]))

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        labels = torch.tensor([sample['labels'] for sample in samples])
        return dict(texts=[sample['texts'] for sample in samples], labels=labels)


def _truncate(sentences: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Truncate the longer sentence first, until all fit."""
    if len(sentences) == 1:
        return [sentences[0][:room]]
    first, second = sentences
    share = room // 2 + (room % 2 and len(first) > len(second))
    first = first[: max(share, room - len(second))]
    return [first, second[: room - len(first)]]
