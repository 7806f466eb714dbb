"""Where the cache lies, what it holds, and which of that is in use.

An entry is a kind and a stem: ``text/0a1b`` is ``0a1b.tokens`` with its lock, its unfinished work and its
checksums. A process that uses an entry locks one byte of ``.in-use`` until it ends, so that one descriptor
serves any number of entries.
"""

import fcntl
import functools
import os
import re
import shutil
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from imoe.errors import RunError

# The names that imoe gives in each folder of the cache. Anything else there is not imoe's.
KINDS = {
    'ops': r'imoe_(cpu|cuda)_[0-9a-f]{16}\.(so|log|lock|build-\w+)',
    'text': r'[0-9a-f]{32}(\.tokens|\.lines|\.lock)?',
    'remote': r'[0-9a-f]{32}',
    'shards': r'[0-9a-f]{32}(\.json|\.lock)?',
    'video': r'moving-shapes-v[0-9]+',
}
_SLOTS = 1 << 16  # The kernel searches a file's locks one by one, so entries beyond this many share theirs.

_lock_files: dict[Path, int] = {}  # Kept open: closing any descriptor of a file drops all its locks.
_held: set[tuple[int, Path, int]] = set()  # With the process, since a fork inherits no lock.


def cache_root() -> Path:
    root = os.environ.get('IMOE_CACHE_DIR') or f'{os.environ.get("XDG_CACHE_HOME") or "~/.cache"}/imoe'
    return _as_path(os.path.expanduser(root)).absolute()


_as_path = functools.lru_cache(1)(Path)  # The root is asked for once for each file of a corpus.


def cache_dir(kind: str) -> Path:
    """The folder for one kind of thing that can be made again."""
    return cache_root() / kind


class CacheEntry(NamedTuple):
    """The files that are locked and deleted together."""

    root: Path
    kind: str
    stem: str

    @classmethod
    def of(cls, path: Path) -> 'CacheEntry | None':
        """The entry that a path belongs to, or None outside the cache."""
        root = cache_root()
        if path.parts[: len(root.parts)] != root.parts:
            return None
        match path.parts[len(root.parts) :]:
            case (kind, name, *_) if kind in KINDS:
                return cls(root, kind, name.partition('.')[0])
        return None

    @property
    def slot(self) -> int:
        return zlib.crc32(f'{self.kind}/{self.stem}'.encode()) % _SLOTS


def mark_in_use(path: Path) -> None:
    """Keep ``imoe cache clear`` away from a path in the cache, for as long as this process lives."""
    entry = CacheEntry.of(path)
    if entry is None or (os.getpid(), entry.root, entry.slot) in _held:
        return
    with suppress(OSError):  # A cache may be read-only, or on a file system without locks.
        fcntl.lockf(_lock_file(entry.root), fcntl.LOCK_SH, 1, entry.slot)
        _held.add((os.getpid(), entry.root, entry.slot))


def list_entries(kind: str) -> dict[CacheEntry, list[Path]]:
    """The files and folders of each entry of a kind."""
    root, found = cache_root(), defaultdict(list)
    for folder in root / kind, root / 'checksums' / kind:
        if not folder.is_dir():
            continue
        for path in sorted(folder.iterdir()):
            if re.fullmatch(KINDS[kind], path.name):
                found[CacheEntry(root, kind, path.name.partition('.')[0])].append(path)
    return dict(found)


def delete_unused(entry: CacheEntry, paths: list[Path]) -> bool:
    """Delete an entry unless another process holds it, and say whether it is gone."""
    try:
        descriptor = _lock_file(entry.root)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, entry.slot)
        except (BlockingIOError, PermissionError):  # Systems differ in how they say that it is taken.
            return False
        try:
            for path in paths:  # The checksums are last, so they expose what a kill here leaves.
                remove(path)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, entry.slot)
            _held.discard((os.getpid(), entry.root, entry.slot))
        return True
    except OSError as error:
        raise RunError(f'Cannot clear {entry.root / entry.kind}: {error}.') from None


def remove(path: Path, ignore_errors: bool = False) -> None:
    """Delete a file or folder if it exists. A symlink is not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=ignore_errors)
    else:
        with suppress(OSError if ignore_errors else FileNotFoundError):
            path.unlink()


def _lock_file(root: Path) -> int:
    if root not in _lock_files:
        while _lock_files:  # The process has moved on to another cache.
            os.close(_lock_files.popitem()[1])
        _held.clear()
        root.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(root / '.in-use', os.O_RDWR | os.O_CREAT, 0o666)
        except PermissionError:  # Another user made it. Reading is enough for a shared lock.
            descriptor = os.open(root / '.in-use', os.O_RDONLY)
        _lock_files.setdefault(root, descriptor)
    return _lock_files[root]
