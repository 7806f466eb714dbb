"""fairseq's binarised corpora: all ids in ``NAME.bin``, and the place of each line in ``NAME.idx``."""

import hashlib
import itertools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from imoe import storage
from imoe.data.files.sources import Files, find_files, list_files
from imoe.errors import UserError

SUFFIXES = ('.bin', '.idx')
LINES_AT_ONCE = 1 << 18

_MAGIC = b'MMIDIDX\0\0'
_HEADER = struct.Struct('<9sQBQ')  # Magic, version, type of an id, lines.
_TYPES = {1: 'u1', 2: 'i1', 3: '<i2', 4: '<i4', 5: '<i8', 6: '<f8', 7: '<f8', 8: '<u2', 9: '<u4', 10: '<u8'}
_SAMPLES, _SAMPLE_LENGTH = 64, 4096


def find_corpus(files: Files) -> list[Path]:
    """As ``find_files``, where ``folder/train`` also stands for ``train.bin``, ``train1.bin``, ... in it."""
    found: list[Path] = []
    for entry in [files] if isinstance(files, str | os.PathLike) or not files else files:
        name = os.path.expanduser(entry) if entry and isinstance(entry, str | os.PathLike) else ''
        if storage.is_url(name):
            found += _fetch_corpus(name)
            continue
        if os.path.isdir(name) and (indices := sorted(Path(name).glob('*.idx'))):
            raise UserError(
                f"{name} holds fairseq's files. Name a split, such as {str(indices[-1].with_suffix(''))!r}."
            )
        parts = (f'{name}{number or ""}' for number in itertools.count())
        split = itertools.takewhile(lambda part: any(os.path.isfile(part + s) for s in SUFFIXES), parts)
        paths = [Path(f'{part}.bin') for part in split] or find_files(entry)
        # A pattern may match both files of a pair.
        found += dict.fromkeys(path.with_suffix('.bin') if path.suffix == '.idx' else path for path in paths)
    return found


def _fetch_corpus(url: str) -> list[Path]:
    parts = (f'{url}{number or ""}' for number in itertools.count())
    split = itertools.takewhile(lambda part: any(storage.is_file(part + s) for s in SUFFIXES), parts)
    if stems := list(split):
        return list(map(_fetch_pair, stems))
    for file in () if storage.is_file(url) else storage.below(url, recursive=False).values():
        if file.url.endswith('.idx'):
            raise UserError(f"{url} holds fairseq's files. Name a split, such as {file.url[:-4]!r}.")
    found = [
        _fetch_pair(file.url[:-4])
        if isinstance(file, storage.Remote) and file.url.endswith(SUFFIXES)
        else storage.fetch(file)
        for file in list_files(url)
    ]
    return list(dict.fromkeys(found))


def _fetch_pair(stem: str) -> Path:
    """A copy of ``stem.bin``, with its index and any ``dict.txt`` beside it as in the store."""
    files = [storage.fetch(stem + suffix) for suffix in SUFFIXES]
    if dictionary := storage.look_up(storage.join(storage.parent(stem), 'dict.txt')):
        files.append(storage.fetch(dictionary))

    def link(folder: Path) -> None:
        folder.mkdir()
        for file in files:
            (folder / file.name).symlink_to(os.path.relpath(file, folder))

    return storage.cached([str(file) for file in files], 'corpus', link) / files[0].name


@dataclass(frozen=True)
class FairseqFile:
    """A handle on one checked pair of files. It pickles without its data.

    Attributes:
        limit: All ids must be below it.
    """

    path: Path
    dtype: str
    num_lines: int
    num_tokens: int
    limit: int

    @classmethod
    def open(cls, path: Path, limit: int) -> 'FairseqFile':
        """Raises ``UserError`` unless the index is whole and agrees with itself and with ``path``."""
        index = path.with_suffix('.idx')
        storage.mend(index)
        try:
            dtype, num_lines = _read_header(index)
            size = path.stat().st_size
        except OSError as error:
            raise UserError(f'cannot read {error.filename}: {error.strerror}.') from None
        width = np.dtype(dtype).itemsize
        found = cls(path.absolute(), dtype, num_lines, size // width, limit)
        expected = found._check_index(width)
        if size != expected:
            problem = 'is truncated' if size < expected else 'belongs to another index'
            raise UserError(f'{path} {problem}: it has {size:,} bytes, and {index.name} lists {expected:,}.')
        return found

    def line_lengths(self) -> Iterator[np.ndarray]:
        """The number of tokens in each line, a stretch at a time."""
        return self._column('<i4', _HEADER.size)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Checks the ids as they are read, since to read them all at each start would take too long."""
        width = np.dtype(self.dtype).itemsize
        storage.mend(self.path, start * width, stop * width)
        ids = self._tokens[start:stop]
        if (wrong := np.flatnonzero((ids < 0) | (ids >= self.limit))).size:
            raise UserError(
                f'{self.path}, token {start + wrong[0]:,}: found the id {ids[wrong[0]]}, but the dictionary '
                f'ends at {self.limit - 1}. The file is damaged, or was made with another dict.txt.'
            )
        return ids

    @property
    def checksum(self) -> int:
        """Of evenly spread samples, which cover all of a small file."""
        digest = hashlib.blake2b(digest_size=8)
        for start in range(0, self.num_tokens, max(_SAMPLE_LENGTH, self.num_tokens // _SAMPLES)):
            digest.update(self.read(start, start + _SAMPLE_LENGTH).astype('<u4').tobytes())
        return int.from_bytes(digest.digest(), 'big')

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != '_tokens'}

    @cached_property
    def _tokens(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, 'r', shape=self.num_tokens))

    def _column(self, dtype: str, offset: int) -> Iterator[np.ndarray]:
        with self.path.with_suffix('.idx').open('rb') as file:
            file.seek(offset)
            for first in range(0, self.num_lines, LINES_AT_ONCE):
                yield np.fromfile(file, dtype, min(LINES_AT_ONCE, self.num_lines - first))

    def _check_index(self, width: int) -> int:
        """Each line must start where the last one ends. Returns the end of all, in bytes."""
        end = lines = 0
        all_starts = self._column('<i8', _HEADER.size + 4 * self.num_lines)
        for lengths, starts in zip(self.line_lengths(), all_starts, strict=True):
            bounds = end + width * np.cumsum(np.append(0, lengths), dtype=np.int64)
            if (wrong := np.flatnonzero((lengths < 1) | (starts != bounds[:-1]))).size:
                at = wrong[0]
                raise UserError(
                    f'{self.path.with_suffix(".idx")} is damaged: line {lines + at + 1:,} has {lengths[at]} '
                    f'tokens from byte {starts[at]:,}, expected at least 1 from byte {bounds[at]:,}.'
                )
            end, lines = int(bounds[-1]), lines + len(lengths)
        return end


def _read_header(index: Path) -> tuple[str, int]:
    with index.open('rb') as file:
        header, size = file.read(_HEADER.size), file.seek(0, os.SEEK_END)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise UserError(f'{index} is not an index that fairseq-preprocess wrote with --dataset-impl mmap.')
    if size < _HEADER.size:
        raise UserError(f'{index} is truncated: it has {size} bytes, less than a header.')
    _, version, code, num_lines = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise UserError(f'{index}: found version {version} and id type {code}, expected 1 and 1 to 10.')
    if size != (expected := _HEADER.size + 12 * num_lines):
        problem = 'is truncated' if size < expected else "is damaged, or not fairseq's"
        raise UserError(
            f'{index} {problem}: it has {size:,} bytes, and {num_lines:,} lines take {expected:,}.'
        )
    return _TYPES[code], num_lines
