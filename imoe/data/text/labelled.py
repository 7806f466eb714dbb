"""Sentences and pairs of sentences with a class or a score, as in GLUE (Wang et al., 2019)."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch

from imoe.arguments import NonNegativeInt, satisfies
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import Files
from imoe.data.files.tables import Column
from imoe.data.fraction import KeptFraction
from imoe.data.strings import PackedStrings
from imoe.data.text.rows import ClassNames, Columns, LabelledRows
from imoe.data.text.vocabulary import EncoderText
from imoe.logs import logger
from imoe.registry import DATASETS

_ROWS_AT_ONCE = 4096


@DATASETS.register_module()
class LabelledText(LabelledRows, EncoderText):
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
        fraction: The share of each class to keep.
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
        parts, lengths, shortened = [], [0], 0
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            texts = [text for row in rows[first : first + _ROWS_AT_ONCE] for text in row]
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
        rows = self._read_rows(
            files, text_key, label_key, False, class_names, header, fraction, fraction_seed
        )
        self._columns = [PackedStrings(column) for column in zip(*rows, strict=True)]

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


def _shorten(sentences: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Take tokens off the end of the longer sentence until all fit."""
    if len(sentences) == 1:
        return [sentences[0][:room]]
    first, second = sentences
    share = room // 2 + (room % 2 and len(first) > len(second))
    first = first[: max(share, room - len(second))]
    return [first, second[: room - len(first)]]
