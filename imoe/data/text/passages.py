"""Running text for a masked language model that tokenises it itself."""

import bisect
import itertools
import re
from typing import Any

import numpy as np
import torch

from imoe.arguments import SequenceLength, under_key
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import Files, find_files
from imoe.data.text.cache import TokenCache
from imoe.data.text.packed import ConcatenatedTokens
from imoe.data.text.pieces import check_text_key
from imoe.data.text.token_file import TokenFile
from imoe.data.text.tokenizer import LazyTokenizer, load_tokenizer
from imoe.errors import ConfigError
from imoe.registry import DATASETS
from imoe.storage.checksums import BLOCK_BYTES

_END_OF_TEXT = '<|endoftext|>'
# As CLIP's tokenizer splits: a contraction, a run of letters, one digit, or a run of other signs.
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)|[^\W\d_]+|\d|(?:[^\s\w]|_)+", re.IGNORECASE)
_LINES_IN_A_READ = 32
_LINES_AT_ONCE = 1 << 22


@DATASETS.register_module()
class Passages:
    """Sample i starts at the ith line that is not blank, and takes whole lines until it has enough words.

    It runs across documents, and from the last line on to the first. A batch has ``texts``, and ``seeds``
    for what the model draws for each, such as its mask.

    Args:
        files: A file, a folder, a glob pattern or a list of them, as for ``PackedText``.
        words: The fewest words in a sample. Punctuation and single digits count, as in CLIP's tokenizer.
        append_eos: Put ``<|endoftext|>`` after each line. It does not count as a word.
        text_key: The field of a JSON line, or the Parquet column, that holds the text.

    Attributes:
        fingerprint: Changes when the samples do.
    """

    def __init__(
        self, files: Files, words: SequenceLength = 128, append_eos: bool = False, text_key: str = 'text'
    ) -> None:
        self.words, self._line_end = words, f' {_END_OF_TEXT}' if append_eos else ''
        with under_key('files'):
            sources = find_files(files)
        check_text_key(text_key, sources)
        with under_key('files'):
            # With bytes for tokens, the cache holds the text as plain UTF-8 and the offset of each line.
            cached = TokenCache(LazyTokenizer(load_tokenizer, 'bytes'), text_key, by_line=True).get(sources)
        self._files = [_NonBlankLines(file) for file in ConcatenatedTokens(sources, cached).files]
        if not self._files:
            raise ConfigError('files', f'found no text in {files!r:.200}.')
        self._starts = list(itertools.accumulate(map(len, self._files), initial=0))
        recipe = [words, append_eos, [(len(lines), lines.file.checksum) for lines in self._files]]
        self.fingerprint = fingerprint_of(repr(recipe).encode())

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, lines, words = range(len(self))[index], [], 0
        while words < self.words:
            file = bisect.bisect_right(self._starts, index) - 1
            for line in self._files[file].read_some(index - self._starts[file]):
                lines.append(line + self._line_end)
                words += len(_WORD.findall(line))
                index = (index + 1) % len(self)
                if words >= self.words:
                    break
        return dict(texts=' '.join(lines), seeds=int(torch.randint(2**32, (), device='cpu')))

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        seeds = torch.tensor([sample['seeds'] for sample in samples])
        return dict(texts=[sample['texts'] for sample in samples], seeds=seeds)


class _NonBlankLines:
    """The lines of a cached file, without the empty ones that end its paragraphs."""

    def __init__(self, file: TokenFile) -> None:
        self.file = file
        starts = range(0, file.num_documents, _LINES_AT_ONCE)
        parts = [at + np.flatnonzero(file.document_lengths(at, at + _LINES_AT_ONCE) == 0) for at in starts]
        empty = np.concatenate(parts)
        self._lines_before_empty = empty - np.arange(len(empty))

    def __len__(self) -> int:
        return self.file.num_documents - len(self._lines_before_empty)

    def read_some(self, first: int) -> list[str]:
        """That line and a few that follow it. Each read verifies whole blocks, so short lines share one."""
        first += int(self._lines_before_empty.searchsorted(first, 'right'))
        bounds = self.file.document_bounds(first, first + _LINES_IN_A_READ).tolist()
        start = bounds[0]
        bounds = bounds[: max(2, bisect.bisect(bounds, start + BLOCK_BYTES))]
        text = self.file.read(start, bounds[-1]).tobytes()
        lines = (text[begin - start : end - start] for begin, end in itertools.pairwise(bounds))
        return [line.decode() for line in lines if line]
