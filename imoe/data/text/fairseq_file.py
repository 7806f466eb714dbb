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
from imoe.data.files.sources import Files, Source, entries_of, list_files, location_of
from imoe.errors import UserError, reading_file

SUFFIXES = ('.bin', '.idx')
LINES_AT_ONCE = 1 << 18

_MAGIC = b'MMIDIDX\0\0'
_HEADER = struct.Struct('<9sQBQ')  # Magic, version, type of an id, lines.
_TYPES = {1: 'u1', 2: 'i1', 3: '<i2', 4: '<i4', 5: '<i8', 6: '<f8', 7: '<f8', 8: '<u2', 9: '<u4', 10: '<u8'}
_SAMPLES, _SAMPLE_LENGTH = 64, 4096


def find_corpus(files: Files) -> list[Path]:
    """As ``find_files``, where ``folder/train`` also stands for ``train.bin``, ``train1.bin``, ... in it."""
    return [path for entry in entries_of(files) for path in _files_of(entry)]


def _files_of(entry: str) -> list[Path]:
    parts = (f'{entry}{number or ""}' for number in itertools.count())
    stems = list(itertools.takewhile(lambda part: any(storage.is_file(part + s) for s in SUFFIXES), parts))
    if stems:
        return list(map(_fetch_pair, stems))
    if storage.is_folder(entry):
        splits = [name.removesuffix('.idx') for name in storage.files_in(entry) if name.endswith('.idx')]
        if splits:
            raise UserError(f"{entry} holds fairseq's files. Name a split, such as {splits[-1]!r}.")
    return list(dict.fromkeys(map(_fetch, list_files(entry))))  # A pattern may match both files of a pair.


def _fetch(source: Source) -> Path:
    stem, suffix = os.path.splitext(location_of(source))
    return _fetch_pair(stem) if suffix in SUFFIXES else storage.fetch(source)


def _fetch_pair(stem: str) -> Path:
    """A local ``stem.bin``, with its index and any ``dict.txt`` beside it."""
    if not storage.is_url(stem):
        return Path(f'{stem}.bin')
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
        storage.repair(index)
        with reading_file(index):
            dtype, num_lines = _read_header(index)
        with reading_file(path):
            size = path.stat().st_size
        width = np.dtype(dtype).itemsize
        found = cls(path.absolute(), dtype, num_lines, size // width, limit)
        expected = found._check_index(width)
        if size != expected:
            problem = 'is truncated' if size < expected else 'belongs to another index'
            raise UserError(f'{path} {problem}: it has {size:,} bytes, and {index.name} lists {expected:,}.')
        return found

    def line_lengths(self) -> Iterator[np.ndarray]:
        """The number of tokens in each line, a chunk at a time."""
        return self._column('<i4', _HEADER.size)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Checks the ids as they are read, since to read them all at each start would take too long."""
        width = np.dtype(self.dtype).itemsize
        storage.repair(self.path, start * width, stop * width)
        ids = self._tokens[start:stop]
        if (wrong := np.flatnonzero((ids < 0) | (ids >= self.limit))).size:
            raise UserError(
                f'{self.path}, token {start + wrong[0]:,}: found the id {ids[wrong[0]]}, but the dictionary '
                f'ends at {self.limit - 1}. The file is damaged, or was made with another dict.txt.'
            )
        return ids

    @property
    def checksum(self) -> int:
        """A hash of evenly spread samples, which cover all of a small file."""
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
