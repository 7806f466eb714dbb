"""Rows for a masked language model, cut by the rules of fairseq's ``sample_break_mode``."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from imoe.arguments import under_key
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import Files
from imoe.data.text.cache import TokenCache
from imoe.data.text.fairseq_file import LINES_AT_ONCE, FairseqFile, find_corpus
from imoe.data.text.packed import ConcatenatedTokens, RowLength
from imoe.data.text.pieces import check_text_key
from imoe.data.text.token_file import TokenFile
from imoe.data.text.vocabulary import EncoderText
from imoe.errors import ConfigError
from imoe.logs import logger
from imoe.registry import DATASETS

BreakMode = Literal['none', 'complete', 'complete_doc', 'eos']


@DATASETS.register_module()
class TextBlocks(EncoderText):
    """A corpus cut into blocks as for RoBERTa, with the start token in front of each.

    Every line closes with the end token, and that token alone separates documents. A sample has three int64
    tensors: ``input_ids``, their number ``lengths``, and a random ``seed`` for the row's masks.

    Args:
        files: Text, as for ``PackedText``, in which a line is a sentence and a blank line ends a document.
            Or fairseq's ``.bin`` files: ``'corpus/train'`` stands for ``train.bin``, ``train1.bin``, ...
        seq_len: The maximum sequence length, the start (BOS) token included.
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
            self._tokens = ConcatenatedTokens(sources, self._open(sources, binary, text_key))
            checksums = [file.checksum for file in self._tokens.files]
        if not checksums:
            raise ConfigError('files', f'found no text in {files!r}.')
        if not binary:  # The cache has a blank line after every document, but the corpus ends without one.
            self._tokens.offsets[-1] -= 1
        self._num_tokens = self._tokens.offsets[-1]

        self._starts, self._lengths = self._cut(mode or 'none', binary)  # --cfg-options reads none as None.
        longest_block = self._num_tokens if self._lengths is None else int(self._lengths.max())
        self.longest_row = min(seq_len, 1 + longest_block)
        recipe = repr((checksums, self._tokens.offsets, seq_len, self.bos_id))
        self.fingerprint = fingerprint_of(recipe.encode(), self._lengths)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = int(self._starts[index])
        length = self.seq_len - 1 if self._lengths is None else int(self._lengths[index])
        parts = [np.array([self.bos_id]), *self._tokens.read(start, min(start + length, self._num_tokens))]
        ids = torch.from_numpy(np.concatenate(parts, dtype=np.int64, casting='unsafe'))
        return dict(input_ids=ids, lengths=torch.tensor(len(ids)), seed=torch.randint(2**63 - 1, ()))

    def _open(
        self, sources: Sequence[Path], binary: bool, text_key: str
    ) -> Sequence[FairseqFile | TokenFile]:
        if binary:
            dictionary = self._vocabulary.loaded.dictionary
            assert dictionary is not None
            return [FairseqFile(source, dictionary.size) for source in sources]
        return TokenCache(self._vocabulary, text_key, self.eos_id, by_line=True).get(sources)

    def _line_lengths(self, binary: bool) -> Iterator[np.ndarray]:
        counts = [file.num_documents for file in self._tokens.files]
        if not binary:
            counts[-1] -= 1  # The last blank line.
        for file, count in zip(self._tokens.files, counts, strict=True):
            for first in range(0, count, LINES_AT_ONCE):
                yield file.document_lengths(first, min(first + LINES_AT_ONCE, count))

    def _cut(self, mode: BreakMode, binary: bool) -> tuple[range | np.ndarray, np.ndarray | None]:
        """The starts and lengths of the blocks. Those that are cut anywhere need no index."""
        room, total = self.seq_len - 1, self._num_tokens
        if mode == 'none':
            return range(0, total, room), None
        starts, lengths, lost = cut_at_lines(self._line_lengths(binary), room, mode)
        advice = "A larger seq_len or mode='none' keeps them."
        if lengths.max(initial=0) < 2:
            raise ConfigError('seq_len', f'found {self.seq_len}, and all lines are longer. {advice}')
        if lost:
            logger.warning(f'Left out {lost:,} of {total:,} tokens, in lines that fit no row. {advice}')
        return starts, lengths


def _are_binary(sources: Sequence[Path]) -> bool:
    kinds = {source.suffix == '.bin': source for source in sources}
    if len(kinds) > 1:
        raise ConfigError(
            'files', f'found {kinds[True]} and {kinds[False]}, expected only .bin files or only text.'
        )
    return True in kinds


def cut_at_lines(
    line_lengths: Iterable[np.ndarray], room: int, mode: BreakMode
) -> tuple[np.ndarray, np.ndarray, int]:
    """Blocks of whole lines: starts, lengths, and the tokens lost in lines that exceed ``room``.

    Args:
        line_lengths: The tokens in each line, in chunks of any size. A line of one token is blank.
    """
    by_document, small = mode == 'complete_doc', np.min_scalar_type(room)
    starts, kept_lengths = [np.empty(0, np.int64)], [np.empty(0, small)]
    position = lost = 0
    block_lengths = line_lengths if mode == 'eos' else _fill(line_lengths, room, by_document)
    for lengths in block_lengths:
        kept = (lengths <= room) & (lengths > int(by_document))
        starts.append((position + np.cumsum(lengths, dtype=np.int64) - lengths)[kept])
        kept_lengths.append(lengths[kept].astype(small))
        position += int(lengths.sum())
        lost += int(lengths[lengths > room].sum())
    return np.concatenate(starts), np.concatenate(kept_lengths), lost


def _fill(line_lengths: Iterable[np.ndarray], room: int, by_document: bool) -> Iterator[np.ndarray]:
    """The lengths of blocks that take lines while they fit. Together they cover the stream."""
    unfinished = np.empty(0, np.int64)  # The last block of a chunk enters the next as one line.
    for chunk in filter(len, line_lengths):
        lengths = np.concatenate([unfinished, chunk])
        # A blank line that seems too long for any block gets one to itself.
        widths = np.where(lengths == 1, room + 1, lengths) if by_document else lengths
        ends = np.cumsum(widths)
        # For every line at once: where the next block would start, if one started here.
        following = np.searchsorted(ends, ends - widths + np.maximum(widths, room), 'right').data
        firsts, line = [], 0
        while line < len(following):
            firsts.append(line)
            line = following[line]
        blocks = np.add.reduceat(lengths, firsts)
        yield blocks[:-1]
        unfinished = blocks[-1:]
    yield unfinished
