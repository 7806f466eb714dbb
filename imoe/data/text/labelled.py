"""Sentences and pairs of sentences with a class or a score, as in GLUE (Wang et al., 2019)."""

import hashlib
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from imoe.arguments import NonNegativeInt, satisfies, under_key
from imoe.data.classes import Place, number_classes
from imoe.data.text.readers import is_json_lines
from imoe.data.text.sources import Files, find_files
from imoe.data.text.tables import Row, read_table
from imoe.data.text.vocabulary import EncoderText
from imoe.errors import ConfigError, UserError
from imoe.registry import DATASETS

logger = logging.getLogger('imoe')

Column = str | NonNegativeInt
Columns = Annotated[Sequence[Column], satisfies(lambda keys: len(keys) in (1, 2), 'one column or two')]
ClassNames = Annotated[
    Sequence[str], satisfies(lambda names: len(set(names)) == len(names) > 1, 'two or more different names')
]

_ROWS_AT_ONCE = 4096
_FRACTION = re.compile(r'[-+]?\d*[.,]0*[1-9]\d*')
_DECIMAL_COMMA = re.compile(r'[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))')  # 1,234 may be a thousand times more.


@DATASETS.register_module()
class LabelledText(EncoderText):
    """The rows of TSV, CSV or JSON-lines files, as ``<s> A </s>`` or ``<s> A </s> </s> B </s>``.

    A sample has ``input_ids``, their number ``lengths``, and ``labels``: an int64 class or a float32 score.

    Args:
        files: A file, a glob pattern or a list of them.
        seq_len: The most tokens in a row. The longer sentence loses its end first.
        tokenizer: With ``dictionary``, as in the ``TextBlocks`` of pre-training. After pre-training on
            fairseq's files, the tokenizer that encoded them.
        dictionary: fairseq's ``dict.txt``.
        text_key: The column of the text, or two of them for a pair: a name, or a number from 0.
        label_key: The column of the label. With None, samples have no ``labels``.
        regression: Labels are scores rather than classes.
        class_names: The classes in order. By default they are the names found, sorted, or the numbers.
        header: Whether the first row holds names. Only needed where all columns are given by number.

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
    ) -> None:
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
        self.seq_len, self.regression = seq_len, regression
        self.class_names: list[str] | None = None
        self._labels: np.ndarray | None = None
        with under_key('files'):
            sources = find_files(files)
            rows = [row for source in sources for row in _read(source, columns, len(texts), header)]
            if regression:
                self._labels = np.array([_score(row) for row in rows], '<f4')
            elif label_key is not None:
                self._set_classes(rows, class_names)
        if header is not None and all(map(is_json_lines, sources)):
            raise ConfigError('header', 'has no effect on JSON lines. Set it to None.')
        super().__init__(tokenizer, dictionary)
        self._ids, self._ends = self._encode(rows, len(texts))
        self.longest_row = int(np.diff(self._ends).max())

    @property
    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for part in (self._ids, self._ends, self._labels):
            digest.update(b'' if part is None else part.tobytes())
        return digest.hexdigest()

    def use_classes(self, names: Sequence[str]) -> None:
        """Number the labels as the training data or a model does, which may know more classes."""
        if self.class_names is None:
            raise ConfigError('regression', f'the data has no classes, expected {list(names)!r:.200}.')
        if self.class_names != list(names):
            with under_key('files'):
                self.class_names, classes = number_classes(self._first_places, names)
            self._labels = np.array(classes, '<i8')[self._spellings]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        ids = torch.from_numpy(self._ids[self._ends[index] : self._ends[index + 1]].astype(np.int64))
        sample = dict(input_ids=ids, lengths=torch.tensor(len(ids)))
        return sample if self._labels is None else sample | dict(labels=torch.tensor(self._labels[index]))

    def _set_classes(self, rows: Sequence[Row], names: Sequence[str] | None) -> None:
        self._first_places: dict[str, Place] = {}
        for row in rows:
            self._first_places.setdefault(row.cells[-1], (row.source, row.line))
        if names is None and (score := next(filter(_FRACTION.fullmatch, self._first_places), None)):
            source, line = self._first_places[score]
            raise UserError(
                f'{source}, line {line}: found the label {score!r}. For scores, set regression=True.'
            )
        numbers = {label: number for number, label in enumerate(self._first_places)}
        self._spellings = np.array([numbers[row.cells[-1]] for row in rows], np.int32)
        self.class_names, classes = number_classes(self._first_places, names)
        self._labels = np.array(classes, '<i8')[self._spellings]

    def _encode(self, rows: Sequence[Row], sentences: int) -> tuple[np.ndarray, np.ndarray]:
        """All ids in one array, which forked workers share, and the bounds of the rows in it."""
        start, end = np.array([self.bos_id], np.uint32), np.array([self.eos_id], np.uint32)
        room = self.seq_len - 2 * sentences
        parts, lengths, shortened = [], [0], 0
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            texts = [text for row in rows[first : first + _ROWS_AT_ONCE] for text in row.cells[:sentences]]
            encoded, pieces = self._vocabulary._encode_many(texts), []
            for index in range(0, len(encoded), sentences):
                whole = encoded[index : index + sentences]
                a, *b = _shorten(whole, room)
                pieces += [start, a, end, end, *b, end] if b else [start, a, end]
                length = sum(map(len, whole))
                lengths.append(min(length, room) + 2 * sentences)
                shortened += length > room
            parts.append(np.concatenate(pieces, dtype='<u4'))
        if shortened:
            logger.info(f'{shortened:,} of {len(rows):,} samples are cut to seq_len={self.seq_len} tokens.')
        return np.concatenate(parts), np.cumsum(lengths, dtype='<i8')


def _read(source: Path, columns: Sequence[str | int], sentences: int, header: bool | None) -> list[Row]:
    rows = read_table(source, columns, bool(header))
    if not rows:
        raise UserError(f'{source} holds no samples.')
    if empty := [row for row in rows if not all(row.cells[:sentences])]:
        logger.warning(f'{source}: no text in {len(empty):,} sample(s), such as line {empty[0].line}.')
    if len(columns) == sentences:
        return rows
    if unlabelled := next((row for row in rows if not row.cells[-1]), None):
        raise UserError(f'{source}, line {unlabelled.line}: found no label in column {columns[-1]!r}.')
    if header is None and all(isinstance(column, int) for column in columns):
        label = rows[0].cells[-1]
        if re.search(r'[^\W\d]', label) and sum(row.cells[-1] == label for row in rows) == 1:
            raise UserError(
                f'{source}, line {rows[0].line}: no other row has the label {label!r}. '
                'Set header=True if this row names the columns, or else header=False.'
            )
    return rows


def _score(row: Row) -> float:
    label = row.cells[-1]
    try:
        score = float(label.replace(',', '.') if _DECIMAL_COMMA.fullmatch(label) else label)
    except ValueError:
        score = math.nan
    if not abs(score) <= float(np.finfo(np.float32).max):
        raise UserError(
            f'{row.source}, line {row.line}: found the label {label!r:.80}, expected a number such as 3.8.'
        )
    return score


def _shorten(sentences: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Take tokens off the end of the longer sentence until all fit."""
    if len(sentences) == 1:
        return [sentences[0][:room]]
    first, second = sentences
    share = room // 2 + (room % 2 and len(first) > len(second))
    first = first[: max(share, room - len(second))]
    return [first, second[: room - len(first)]]
