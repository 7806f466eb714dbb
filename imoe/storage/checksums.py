"""Block checksums of the files in the cache, so that a reader verifies only what it reads.

They lie in a folder of their own, which leaves each cached file in its usual format. A file of checksums is
one line of JSON, and then the little-endian CRC-32 of each block.
"""

import json
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from imoe.storage.atomic import atomic_write
from imoe.storage.entries import CacheEntry
from imoe.storage.files import Remote

FORMAT_VERSION = 1
BLOCK_BYTES = 16 << 10


def checksums_of(path: Path) -> Path | None:
    """Where the checksums of a cached file or folder belong. None outside the cache."""
    entry = CacheEntry.of(path)
    if entry is None:
        return None
    return Path(entry.root, 'checksums', entry.kind, entry.stem, *path.parts[len(entry.root.parts) + 1 :])


def can_write_checksums(path: Path) -> bool:
    """Whether ``path`` lies in a cache that this process may write to."""
    entry = CacheEntry.of(path)
    return entry is not None and os.access(entry.root, os.W_OK) and os.access(path.parent, os.W_OK)


def write_checksums(content: Path, path: Path, origin: Remote | None = None) -> None:
    """Store the checksums of the file ``content``, which is ``path`` or is about to be."""
    if (target := checksums_of(path)) is None:
        return
    header = {'format_version': FORMAT_VERSION, 'size': content.stat().st_size, 'origin': origin}
    # Checksums that a power cut has spoilt are ignored, or at worst have the file made again.
    with (
        atomic_write(target, durable=False) as partial,
        partial.open('wb') as sums,
        content.open('rb') as file,
    ):
        sums.write(json.dumps(header).encode() + b'\n')
        while block := file.read(BLOCK_BYTES):
            sums.write(_crc(block))


def is_intact(path: Path, up_to: float = float('inf')) -> bool:
    """Whether a cached file or folder is as it was made. Without checksums, whether it exists.

    Args:
        path: The file or folder.
        up_to: Of a file with more bytes than this, only the size is compared.
    """
    sums = checksums_of(path)
    if sums and sums.is_dir():
        names = (inner.name for inner in sums.iterdir() if not inner.name.endswith('.partial'))
        return path.exists() and all(is_intact(path / name, up_to) for name in names)
    try:
        size, file = path.stat().st_size, CheckedFile.open(path)
    except OSError:
        return False
    if file is None:
        return True
    return size == file.size and (size > up_to or not any(file.damaged_blocks(0, size)))


class CheckedFile:
    """A cached file and its checksums, both open. Threads and forked workers may share it."""

    def __init__(self, path: Path, sums: Path) -> None:
        with sums.open('rb') as file:
            header = json.loads(file.readline(1 << 16))
            self._first_sum = file.tell()
            self._sums = self._own(os.dup(file.fileno()))
        if header['format_version'] != FORMAT_VERSION:
            raise ValueError('another format')
        self.size: int = header['size']
        self.origin = Remote(*header['origin']) if header['origin'] else None
        self._data = self._own(os.open(path, os.O_RDONLY))

    @classmethod
    def open(cls, path: Path) -> 'CheckedFile | None':
        """None if the file is missing, or has no checksums that can be used."""
        sums = checksums_of(path)
        try:
            return None if sums is None else cls(path, sums)
        except (FileNotFoundError, PermissionError, ValueError, KeyError, TypeError):
            return None

    def read(self, start: int, stop: int) -> bytes | None:
        """Those bytes, or None if a block that holds any of them is damaged."""
        blocks = []
        for span in self._spans(start, stop):
            if (block := self._block(span)) is None:
                return None
            blocks.append(block[max(0, start - span.start) : stop - span.start])
        return b''.join(blocks)

    def damaged_blocks(self, start: int, stop: int) -> Iterator[range]:
        """The byte ranges of the damaged blocks that hold any of those bytes."""
        return (span for span in self._spans(start, stop) if self._block(span) is None)

    def matches(self, span: range, block: bytes) -> bool:
        """Whether ``block`` is what belongs in that place."""
        return _crc(block) == os.pread(self._sums, 4, self._first_sum + 4 * (span.start // BLOCK_BYTES))

    def _spans(self, start: int, stop: int) -> Iterator[range]:
        for first in range(start - start % BLOCK_BYTES, min(stop, self.size), BLOCK_BYTES):
            yield range(first, min(first + BLOCK_BYTES, self.size))

    def _block(self, span: range) -> bytes | None:
        try:
            block = os.pread(self._data, len(span), span.start)
            return block if self.matches(span, block) else None
        except OSError:  # A bad sector, or a file that another machine has replaced.
            return None

    def _own(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def _crc(block: bytes) -> bytes:
    return zlib.crc32(block).to_bytes(4, 'little')
