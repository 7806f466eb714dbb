"""Packed sequences of equal length for a causal language model."""

import bisect
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from imoe.arguments import PositiveInt, at_most, satisfies, under_key
from imoe.data.files.sources import Files, Source, find_files
from imoe.data.text.cache import TokenCache
from imoe.data.text.fairseq_file import FairseqFile
from imoe.data.text.pieces import check_text_key
from imoe.data.text.token_file import TokenFile, join_checksums
from imoe.data.text.tokenizer import LazyTokenizer, Tokenizer, load_tokenizer
from imoe.errors import ConfigError
from imoe.limits import MOST_POSITIONS
from imoe.logs import logger
from imoe.ops.reference import IGNORE_INDEX
from imoe.registry import DATASETS

File = TypeVar('File', bound=TokenFile | FairseqFile)
RowLength = Annotated[int, satisfies(lambda n: n >= 2, 'an integer of 2 or more'), at_most(MOST_POSITIONS)]


class ConcatenatedTokens(Generic[File]):
    """The tokens of several files, end to end. Files without text are left out, with a warning.

    Attributes:
        offsets: Where each of ``files`` starts, and then the number of all tokens.
    """

    def __init__(self, sources: Sequence[Path], files: Sequence[File]) -> None:
        self.files: list[File] = [file for file in files if file.num_tokens]
        self.offsets = list(itertools.accumulate((file.num_tokens for file in self.files), initial=0))
        empty = [source for source, file in zip(sources, files, strict=True) if not file.num_tokens]
        if empty and self.files:
            logger.warning(f'No text in {len(empty)} of {len(sources)} files, such as {empty[0]}')

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """The ids from ``start`` up to ``stop``, in one array for each file."""
        return [file.read(first, end) for file, first, end in self.spans(start, stop)]

    def spans(self, start: int, stop: int) -> list[tuple[File, int, int]]:
        """Each file that those tokens lie in, with ``start`` and ``stop`` counted from its beginning."""
        numbers = range(bisect.bisect_right(self.offsets, start) - 1, bisect.bisect_left(self.offsets, stop))
        return [(self.files[n], max(0, start - self.offsets[n]), stop - self.offsets[n]) for n in numbers]


class CausalLMRows(Dataset[dict[str, torch.Tensor]]):
    """The base of ``PackedText`` and ``StreamedText``: how text is tokenised, and the form of a sample."""

    def __init__(
        self,
        sources: Sequence[Source],
        seq_len: int,
        tokenizer: str | os.PathLike,
        text_key: str,
        append_eos: bool,
        separate_documents: bool = False,
        prepend_bos: bool = False,
    ) -> None:
        self.seq_len = seq_len
        self.prepend_bos = prepend_bos
        self.needs_separation = separate_documents
        self._tokenizer = LazyTokenizer(load_tokenizer, tokenizer)
        with under_key('tokenizer'):
            self.vocab_size = self.tokenizer.vocab_size
        if append_eos and self.tokenizer.eos_id is None:
            raise ConfigError(
                'append_eos', f'found True, but tokenizer {str(tokenizer)!r} has no end-of-text token.'
            )
        if prepend_bos and self.tokenizer.bos_id is None:
            raise ConfigError(
                'prepend_bos', f'found True, but tokenizer {str(tokenizer)!r} has no start token.'
            )
        check_text_key(text_key, sources)
        eos = self.tokenizer.eos_id if append_eos else None
        bos = self.tokenizer.bos_id if prepend_bos else None
        self._cache = TokenCache(self._tokenizer, text_key, eos, opener=bos)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer.loaded

    def example(self) -> dict[str, torch.Tensor]:
        """A row of padding, which shows the form of a sample without reading one."""
        return self._row([])

    def _row(self, spans: Sequence[tuple[TokenFile, int, int]]) -> dict[str, torch.Tensor]:
        ids = np.zeros(self.seq_len, np.int64)
        document_start = np.zeros(self.seq_len, np.int64)  # Set where one begins, and then carried on.
        length = 0
        for file, start, stop in spans:
            part = file.read(start, stop)
            ids[length : length + len(part)] = part
            if self.needs_separation:
                starts = file.document_starts(start, start + len(part)) - start + length
                document_start[starts] = starts
            length += len(part)
        labels = ids.copy()
        labels[length:] = IGNORE_INDEX
        row = dict(
            input_ids=torch.from_numpy(ids), labels=torch.from_numpy(labels), lengths=torch.tensor(length)
        )
        if self.needs_separation:
            positions = np.arange(self.seq_len) - np.maximum.accumulate(document_start)
            row['position_ids'] = torch.from_numpy(positions)
        return row


@DATASETS.register_module()
class PackedText(CausalLMRows):
    """The tokens of all documents, end to end, cut into rows.

    A sample has three int64 tensors: ``input_ids``, ``labels`` (the same, since the model shifts them) and
    ``lengths``, the number of real tokens. Only the last row is padded, with id 0 and label -100.

    Args:
        files: A file, a folder, a glob pattern or a list of them: plain text, JSON lines or Parquet.
            ``'stdlib:train'`` and ``'stdlib:val'`` are two parts of the source of Python's standard library.
        seq_len: The sequence length, in tokens.
        tokenizer: ``'bytes'``, a ``tokenizer.json``, a folder with one, or a name on the Hugging Face hub.
        text_key: The field of a JSON line, or the Parquet column, that holds the text.
        append_eos: Put the tokenizer's end-of-text (EOS) token after each document.
        max_documents: Keep only so many documents, the first that are not empty.
        separate_documents: Stop attention at document boundaries. A sample then has ``position_ids`` too,
            which restart at 0 with each document.
        prepend_bos: Put the tokenizer's start (BOS) token before each document.

    Attributes:
        vocab_size: The tokenizer's vocabulary size.
        fingerprint: Changes when the rows do, and only then.
    """

    def __init__(
        self,
        files: Files,
        seq_len: RowLength,
        tokenizer: str | os.PathLike = 'bytes',
        text_key: str = 'text',
        append_eos: bool = False,
        max_documents: PositiveInt | None = None,
        separate_documents: bool = False,
        prepend_bos: bool = False,
    ) -> None:
        with under_key('files'):
            sources = find_files(files)
        super().__init__(sources, seq_len, tokenizer, text_key, append_eos, separate_documents, prepend_bos)
        with under_key('files'):
            self._tokens = ConcatenatedTokens(sources, self._cache.get(sources))
        shards = self._tokens.files
        self._num_tokens = self._tokens.offsets[-1]
        if max_documents:
            self._num_tokens = _tokens_in_first(max_documents, shards)
        if self._num_tokens < 2:
            raise ConfigError('files', f'found no text to predict in {files!r}.')
        checksum = 0
        for shard in shards:
            checksum = join_checksums(checksum, shard.checksum, shard.num_tokens)
        self.fingerprint = f'{self._num_tokens}/{seq_len}-{checksum:016x}'
        if separate_documents:
            documents = sum(shard.num_documents for shard in shards)
            self.fingerprint += f'-{documents}'
            if documents == 1:
                logger.warning(
                    f'separate_documents has no effect on {files!r}, which is one document. A plain text '
                    'file always is: give each document a JSON line or a file of its own.'
                )

    def __len__(self) -> int:
        return -(-self._num_tokens // self.seq_len)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = range(0, self._num_tokens, self.seq_len)[index]
        return self._row(self._tokens.spans(start, min(start + self.seq_len, self._num_tokens)))


def _tokens_in_first(documents: int, shards: Sequence[TokenFile]) -> int:
    tokens = 0
    for shard in shards:
        if documents <= shard.num_documents:
            return tokens + int(shard.document_bounds(documents, documents)[0])
        tokens += shard.num_tokens
        documents -= shard.num_documents
    return tokens
