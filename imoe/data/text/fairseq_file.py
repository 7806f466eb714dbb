"""fairseq's formats: ``dict.txt``, and corpora with ids in ``NAME.bin`` and their index in ``NAME.idx``."""

import hashlib
import itertools
import os
import struct
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from imoe import storage
from imoe.data.files.sources import Files, entries_of, list_files, location_of
from imoe.data.text import definitions
from imoe.data.text.tokenizer import Tokenizer
from imoe.errors import UserError, bad_line, reading_file
from imoe.storage.reading import read_text

BOS, PAD, EOS, UNKNOWN = range(4)

_IMPLICIT = ('<s>', '<pad>', '</s>', '<unk>')
_OVERWRITE = ' #fairseq:overwrite'

_SUFFIXES = ('.bin', '.idx')
LINES_AT_ONCE = 1 << 18

_MAGIC = b'MMIDIDX\0\0'
_HEADER = struct.Struct('<9sQBQ')  # Magic, version, type of an id, lines.
_TYPES = {1: 'u1', 2: 'i1', 3: '<i2', 4: '<i4', 5: '<i8', 6: '<f8', 7: '<f8', 8: '<u2', 9: '<u4', 10: '<u8'}
_SAMPLES, _SAMPLE_LENGTH = 64, 4096


class Dictionary:
    """Four implicit symbols, then one for each line of the file, then ``<mask>`` unless it is among them.

    Attributes:
        ids: The id of each symbol, without an added ``<mask>``.
        size: The number of ids that data may hold.
    """

    def __init__(self, path: Path) -> None:
        ids = {symbol: index for index, symbol in enumerate(_IMPLICIT)}
        size = len(ids)
        for number, line in enumerate(map(str.rstrip, read_text(path).split('\n')), 1):
            if not line:
                continue
            symbol, _, count = line.removesuffix(_OVERWRITE).rpartition(' ')
            if not (symbol and count.isdecimal()):
                raise bad_line(path, number, line, 'expected a symbol, a space and a count')
            if symbol in ids and not line.endswith(_OVERWRITE):
                raise UserError(
                    f'{path}, line {number}: {symbol!r} already has the id {ids[symbol]}. '
                    f'To give it a new one, end the line in {_OVERWRITE!r}.'
                )
            ids[symbol] = size
            size += 1
        if size == len(_IMPLICIT):
            raise UserError(f'{path} holds no symbols.')
        self.path, self.ids, self.size = path, ids, size
        self.vocab_size = size + ('<mask>' not in ids)

    def word_tokenizer(self) -> Tokenizer:
        """Splits at white space and looks each word up, as fairseq's binariser does."""
        definition = definitions.of_words(self.ids, unknown='<unk>')
        return Tokenizer(definition, dict(bos_token='<s>', pad_token='<pad>', eos_token='</s>'))


def find_corpus(files: Files) -> list[Path]:
    """As ``find_files``, where ``folder/train`` also stands for ``train.bin``, ``train1.bin``, ... in it."""
    return [path for entry in entries_of(files) for path in _files_of(entry)]


def _files_of(entry: str) -> list[Path]:
    parts = (f'{entry}{number or ""}' for number in itertools.count())
    stems = list(itertools.takewhile(lambda part: any(storage.is_file(part + s) for s in _SUFFIXES), parts))
    if stems:
        return list(map(_fetch_pair, stems))
    if storage.is_folder(entry):
        splits = [name.removesuffix('.idx') for name in storage.files_in(entry) if name.endswith('.idx')]
        if splits:
            raise UserError(f"{entry} holds fairseq's files. Name a split, such as {splits[-1]!r}.")
    paths = []
    for source in list_files(entry):
        stem, suffix = os.path.splitext(location_of(source))
        paths.append(_fetch_pair(stem) if suffix in _SUFFIXES else storage.fetch(source))
    return list(dict.fromkeys(paths))  # A pattern may match both files of a pair.


def _fetch_pair(stem: str) -> Path:
    """A local ``stem.bin``, with its index and any ``dict.txt`` beside it."""
    if not storage.is_url(stem):
        return Path(f'{stem}.bin')
    files = [storage.fetch(stem + suffix) for suffix in _SUFFIXES]
    if dictionary := storage.look_up(storage.join(storage.parent(stem), 'dict.txt')):
        files.append(storage.fetch(dictionary))

    def link(folder: Path) -> None:
        folder.mkdir()
        for file in files:
            (folder / file.name).symlink_to(os.path.relpath(file, folder))

    return storage.cached([str(file) for file in files], 'corpus', link) / files[0].name


class FairseqFile:
    """A handle on one checked pair of files. It pickles without its data.

    Attributes:
        num_documents: The lines, each of which is a document as in a ``TokenFile``.
        limit: All ids must be below it.
    """

    def __init__(self, path: Path, limit: int) -> None:
        """Raises ``UserError`` unless the index is whole and agrees with itself and with ``path``."""
        self.path, self.limit = path.absolute(), limit
        index = path.with_suffix('.idx')
        storage.repair(index)
        with reading_file(index):
            self.dtype, self.num_documents = _read_header(index)
        with reading_file(path):
            size = path.stat().st_size
        self.num_tokens = size // self.dtype.itemsize
        expected = self._check_index()
        if size != expected:
            problem = 'is truncated' if size < expected else 'belongs to another index'
            raise UserError(f'{path} {problem}: it has {size:,} bytes, and {index.name} lists {expected:,}.')

    def document_lengths(self, first: int, stop: int) -> np.ndarray:
        """The number of tokens in each line from ``first`` up to ``stop``."""
        return self._read_index('<i4', _HEADER.size + 4 * first, min(stop, self.num_documents) - first)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Checks the ids as they are read, since to read them all at each start would take too long."""
        storage.repair(self.path, start * self.dtype.itemsize, stop * self.dtype.itemsize)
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

    def _read_index(self, dtype: str, offset: int, count: int) -> np.ndarray:
        return np.fromfile(self.path.with_suffix('.idx'), dtype, count, offset=offset)

    def _check_index(self) -> int:
        """Each line must start where the last one ends. Returns the end of all, in bytes."""
        end = 0
        for first in range(0, self.num_documents, LINES_AT_ONCE):
            lengths = self.document_lengths(first, first + LINES_AT_ONCE)
            starts = self._read_index('<i8', _HEADER.size + 4 * self.num_documents + 8 * first, len(lengths))
            bounds = end + self.dtype.itemsize * np.cumsum(np.append(0, lengths), dtype=np.int64)
            if (wrong := np.flatnonzero((lengths < 1) | (starts != bounds[:-1]))).size:
                at = wrong[0]
                raise UserError(
                    f'{self.path.with_suffix(".idx")} is damaged: line {first + at + 1:,} has {lengths[at]} '
                    f'tokens from byte {starts[at]:,}, expected at least 1 from byte {bounds[at]:,}.'
                )
            end = int(bounds[-1])
        return end


def _read_header(index: Path) -> tuple[np.dtype, int]:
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
    return np.dtype(_TYPES[code]), num_lines
