"""Rows for a masked language model."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from imoe.arguments import under_key
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import Files
from imoe.data.text.blocking import BreakMode, cut_at_lines
from imoe.data.text.cache import TokenCache
from imoe.data.text.fairseq_file import LINES_AT_ONCE, FairseqFile, find_corpus
from imoe.data.text.packed import RowLength
from imoe.data.text.pieces import check_text_key
from imoe.data.text.token_file import TokenFile
from imoe.data.text.vocabulary import EncoderText, EncoderVocabulary
from imoe.errors import ConfigError
from imoe.logs import logger
from imoe.registry import DATASETS


@DATASETS.register_module()
class TextBlocks(EncoderText):
    """A corpus cut into blocks as for RoBERTa, with the start token in front of each.

    Every line closes with the end token, and that token alone separates documents. A sample has three int64
    tensors: ``input_ids``, their number ``lengths``, and a random ``seed`` for the row's masks.

    Args:
        files: Text, as for ``PackedText``, in which a line is a sentence and a blank line ends a document.
            Or fairseq's ``.bin`` files: ``'corpus/train'`` stands for ``train.bin``, ``train1.bin``, ...
        seq_len: The most tokens in a row, the start token included.
        tokenizer: As for ``PackedText``. By default ``'bytes'``, or the vocabulary of ``dictionary``.
        dictionary: fairseq's ``dict.txt``. For ``.bin`` files it defaults to the one beside the first.
        mode: ``'none'`` cuts anywhere, ``'complete'`` between lines, ``'complete_doc'`` also after each
            document, and ``'eos'`` after each line. The last three leave out lines that fit no row.
        text_key: The field of a JSON line, or the Parquet column, that holds the text.

    Attributes:
        fingerprint: Changes when the rows do. Of a large ``.bin`` file it sees only samples.
        longest_row: The most tokens that a row has.
    """

    def __init__(
        self,
        files: Files,
        seq_len: RowLength,
        tokenizer: str | os.PathLike | None = None,
        dictionary: str | os.PathLike | None = None,
        mode: BreakMode | None = 'none',
        text_key: str = 'text',
    ) -> None:
        self.seq_len = seq_len
        with under_key('files'):
            sources = find_corpus(files)
        binary = _are_binary(sources)
        if binary and tokenizer is not None:
            raise ConfigError('tokenizer', f'found {tokenizer!r}, but .bin files hold ids. Set it to None.')
        check_text_key(text_key, [] if binary else sources)
        super().__init__(tokenizer, dictionary or (sources[0].with_name('dict.txt') if binary else None))

        with under_key('files'):
            shards = self._open_binary(sources) if binary else self._tokenise(sources, text_key)
            self._shards = [shard for shard in shards if shard.num_tokens]
            checksums = [shard.checksum for shard in self._shards]
        if not self._shards:
            raise ConfigError('files', f'found no text in {files!r}.')
        if empty := [source for source, shard in zip(sources, shards, strict=True) if not shard.num_tokens]:
            logger.warning(f'No text in {len(empty)} of {len(sources)} files, such as {empty[0]}')
        self._offsets = list(itertools.accumulate((shard.num_tokens for shard in self._shards), initial=0))

        self._starts, self._lengths = self._cut(mode or 'none')  # --cfg-options reads none as None.
        longest_block = self._offsets[-1] if self._lengths is None else int(self._lengths.max())
        self.longest_row = min(seq_len, 1 + longest_block)
        recipe = repr((checksums, self._offsets, seq_len, self.bos_id))
        self.fingerprint = fingerprint_of(recipe.encode(), self._lengths)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = int(self._starts[index])
        length = self.seq_len - 1 if self._lengths is None else int(self._lengths[index])
        stop = min(start + length, self._offsets[-1])
        parts = [np.array([self.bos_id])]
        first = bisect.bisect_right(self._offsets, start) - 1
        for number in range(first, bisect.bisect_left(self._offsets, stop)):
            offset = self._offsets[number]
            parts.append(self._shards[number].read(max(0, start - offset), stop - offset))
        ids = torch.from_numpy(np.concatenate(parts, dtype=np.int64, casting='unsafe'))
        return dict(input_ids=ids, lengths=torch.tensor(len(ids)), seed=torch.randint(2**63 - 1, ()))

    def _open_binary(self, sources: Sequence[Path]) -> Sequence['FairseqFile | _CachedLines']:
        assert self._vocabulary.dictionary is not None
        return [FairseqFile.open(source, self._vocabulary.dictionary.size) for source in sources]

    def _tokenise(self, sources: Sequence[Path], text_key: str) -> Sequence['FairseqFile | _CachedLines']:
        reload = functools.partial(EncoderVocabulary, *self._vocabulary_arguments)
        files = TokenCache(self._vocabulary, text_key, self.eos_id, by_line=True, reload=reload).get(sources)
        last = max((number for number, file in enumerate(files) if file.num_tokens), default=-1)
        return [_CachedLines(file, number == last) for number, file in enumerate(files)]

    def _cut(self, mode: BreakMode) -> tuple[range | np.ndarray, np.ndarray | None]:
        """The starts and lengths of the blocks. Those that are cut anywhere need no index."""
        room, total = self.seq_len - 1, self._offsets[-1]
        if mode == 'none':
            return range(0, total, room), None
        lines = (chunk for shard in self._shards for chunk in shard.line_lengths())
        starts, lengths, lost = cut_at_lines(lines, room, mode)
        advice = "A larger seq_len or mode='none' keeps them."
        if lengths.max(initial=0) < 2:
            raise ConfigError('seq_len', f'found {self.seq_len}, and all lines are longer. {advice}')
        if lost:
            logger.warning(f'Left out {lost:,} of {total:,} tokens, in lines that fit no row. {advice}')
        return starts, lengths


@dataclass(frozen=True)
class _CachedLines:
    """Tokenised text in the form of a ``FairseqFile``.

    The cache has a blank line after every document, and the one that would close the corpus is left out.
    """

    file: TokenFile
    is_last: bool

    @property
    def num_tokens(self) -> int:
        return self.file.num_tokens - self.is_last

    @property
    def checksum(self) -> int:
        return self.file.checksum

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.file.tokens[start:stop]

    def line_lengths(self) -> Iterator[np.ndarray]:
        ends, count = self.file.document_ends, self.file.num_documents - self.is_last
        for first in range(0, count, LINES_AT_ONCE):
            last = min(first + LINES_AT_ONCE, count)
            yield np.diff(ends[first:last], prepend=ends[first - 1] if first else 0)


def _are_binary(sources: Sequence[Path]) -> bool:
    kinds = {source.suffix == '.bin': source for source in sources}
    if len(kinds) > 1:
        raise ConfigError(
            'files', f'found {kinds[True]} and {kinds[False]}, expected only .bin files or only text.'
        )
    return True in kinds
