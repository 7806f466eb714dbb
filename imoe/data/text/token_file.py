"""The stored form of one tokenised source file.

Three parts follow each other, all little-endian: the header, the ids as unsigned integers of 1, 2 or 4 bytes,
and for each document the number of tokens up to its end, in 8 bytes.
"""

import functools
import mmap
import os
import shutil
import struct
import tempfile
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from imoe.errors import RunError

FORMAT_VERSION = 1

_MAGIC = b'imoe-tok'
# Magic, format_version, bytes per id, tokens, documents, checksum.
_HEADER = struct.Struct('<8sIIQQQ')
_PRIME = 2**64 - 59


def join_checksums(first: int, second: int, second_length: int) -> int:
    """The checksum of two runs of tokens, one after the other.

    A checksum is the number whose 32-bit digits are the ids, modulo a prime (Karp and Rabin). Unlike a
    cryptographic hash it can be joined, so it is the same however the tokens were split into files.
    """
    return (first * pow(2**32, second_length, _PRIME) + second) % _PRIME


@dataclass(frozen=True)
class TokenFile:
    """A handle on such a file. It holds no data and nothing open, so it pickles cheaply."""

    path: Path
    id_size: int
    num_tokens: int
    num_documents: int
    checksum: int

    @classmethod
    def open(cls, path: Path) -> 'TokenFile | None':
        """The handle, or None unless ``path`` is a whole file of this format."""
        try:
            with path.open('rb') as file:
                magic, version, *fields = _HEADER.unpack(file.read(_HEADER.size))
                size = file.seek(0, os.SEEK_END)
        except (OSError, struct.error):
            return None
        found = cls(path, *fields)
        return found if (magic, version, size) == (_MAGIC, FORMAT_VERSION, found._size) else None

    @classmethod
    def write(
        cls, path: Path, scratch: Path, vocab_size: int, runs: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> 'TokenFile':
        """Write ``path``, whole or not at all.

        Args:
            path: The file to make or replace.
            scratch: A folder on the same file system, which the caller clears.
            vocab_size: Decides how many bytes an id takes.
            runs: Pairs of ids and of the places among them where documents end.
        """
        dtype = np.min_scalar_type(vocab_size - 1).newbyteorder('<')
        num_tokens = num_documents = checksum = 0
        partial = scratch / f'{uuid.uuid4().hex}.partial'
        with partial.open('wb') as file, tempfile.SpooledTemporaryFile(1 << 20, dir=str(scratch)) as index:
            file.seek(_HEADER.size)
            for ids, ends in runs:
                file.write(ids.astype(dtype).tobytes())
                index.write((ends + num_tokens).astype('<i8').tobytes())
                checksum = join_checksums(
                    checksum, int.from_bytes(ids.astype('>u4').tobytes(), 'big'), len(ids)
                )
                num_tokens += len(ids)
                num_documents += len(ends)
            index.seek(0)
            shutil.copyfileobj(index, file)
            file.seek(0)
            file.write(
                _HEADER.pack(_MAGIC, FORMAT_VERSION, dtype.itemsize, num_tokens, num_documents, checksum)
            )
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        return cls(path, dtype.itemsize, num_tokens, num_documents, checksum)

    @property
    def tokens(self) -> np.ndarray:
        """All ids, mapped into memory."""
        return np.frombuffer(_map(self), f'<u{self.id_size}', self.num_tokens, _HEADER.size)

    @property
    def document_ends(self) -> np.ndarray:
        """Document ``i`` is ``tokens[document_ends[i - 1]:document_ends[i]]``, and the first starts at 0."""
        return np.frombuffer(_map(self), '<i8', self.num_documents, self._size - 8 * self.num_documents)

    @property
    def _size(self) -> int:
        return _HEADER.size + self.id_size * self.num_tokens + 8 * self.num_documents


@functools.lru_cache(maxsize=64)  # A map holds a file descriptor, and a corpus may have thousands of files.
def _map(handle: TokenFile) -> mmap.mmap:
    try:
        with handle.path.open('rb') as file:
            return mmap.mmap(file.fileno(), handle._size, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise RunError(
            f'cannot read the cached tokens in {handle.path}: {error}. The next start makes them again.'
        ) from None
