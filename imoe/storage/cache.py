"""Fill the cache: each thing is written once however many processes ask, and again if it is damaged."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from imoe.errors import RunError, UserError
from imoe.storage import files
from imoe.storage.atomic import publish
from imoe.storage.checksums import CheckedFile, checksums_of, is_intact, write_checksums
from imoe.storage.connection import with_retries
from imoe.storage.entries import CacheEntry, cache_dir, mark_in_use, remove
from imoe.storage.files import Remote, download, look_up
from imoe.storage.paths import Location, is_url

logger = logging.getLogger('imoe')

# A file up to this size is verified each time it is asked for. A larger one would slow the start of a run,
# so its reader calls `repair` on what it reads.
_SMALL_FILE_BYTES = 1 << 20


@contextmanager
def locked_scratch(scratch: Path) -> Iterator[Path]:
    """A temporary path in the cache, under an exclusive file lock. It is deleted before and after the block.

    The lock is the kernel's, so it ends with a killed owner. The previous owner may have done the work.
    """
    mark_in_use(scratch)
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f'{scratch}.lock')
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            logger.info(f'Waiting for another process, which is writing the same files in {scratch.parent}')
            lock.acquire()
        try:
            remove(scratch, ignore_errors=True)
            yield scratch
        finally:
            remove(scratch, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise RunError(
            f'Cannot write in {scratch.parent}: {error}. IMOE_CACHE_DIR moves the cache.'
        ) from None


def add_to_cache(partial: Path, target: Path, origin: Remote | None = None) -> None:
    """Put a finished file or folder in the cache, with its checksums. ``origin`` is a file's source."""
    if partial.is_dir():
        remove(target, ignore_errors=True)
        if sums := checksums_of(target):
            remove(sums, ignore_errors=True)
        for file in partial.rglob('*'):
            if file.is_file() and not file.is_symlink():
                write_checksums(file, target / file.relative_to(partial))
    else:
        write_checksums(partial, target, origin)
    publish(partial, target)


def make_once(
    target: Path, make: Callable[[Path], None], read_whole: bool = False, origin: Remote | None = None
) -> Path:
    """``target``, a file or a folder. If it is missing or damaged, ``make`` writes it under another name.

    Args:
        target: A path in the cache.
        make: Writes to the path that it is given.
        read_whole: The caller will read all of it, so large files are worth verifying here.
        origin: As for ``add_to_cache``.
    """
    mark_in_use(target)
    up_to = float('inf') if read_whole else _SMALL_FILE_BYTES
    if not is_intact(target, up_to):
        with locked_scratch(target.with_name('.partial')) as partial:
            if not is_intact(target, up_to):
                if target.exists():
                    logger.warning(f'{target} is damaged, so it is made again.')
                make(partial)
                add_to_cache(partial, target, origin)
    return target


def cached(key: object, name: str, make: Callable[[Path], None], read_whole: bool = False) -> Path:
    """As ``make_once``, in a folder that belongs to ``key``."""
    return make_once(_folder_of(key) / name, make, read_whole)


def _folder_of(key: object) -> Path:
    return cache_dir('remote') / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def fetch(source: Location | Remote) -> Path:
    """A local copy of a file, under its own name, kept until it changes. A local path comes back as it is."""
    if not isinstance(source, Remote) and not is_url(source):
        return Path(source)
    file = source if isinstance(source, Remote) else look_up(str(source))
    if file is None:
        raise UserError(f'There is no file {source}.')

    def make(partial: Path) -> None:
        logger.info(f'Fetching {file.url} ({file.size:,} bytes)')
        try:
            download(file, partial)
        except FileNotFoundError:
            raise UserError(f'There is no file {file.url}.') from None
        changed = file.size > files.CHUNK_BYTES and look_up(file.url) != file  # Pieces of two versions.
        if changed or file.size not in (0, partial.stat().st_size):
            raise RunError(f'{file.url} changed while it was being read. Try again.')

    return make_once(_folder_of(tuple(file)) / os.path.basename(file.url), make, origin=file)


def repair(path: Location, start: int = 0, stop: int | None = None) -> None:
    """Verify the bytes of a fetched file that are about to be read, and fetch damaged blocks again.

    A file outside the cache is left alone.
    """
    path = Path(path)
    if CacheEntry.of(path) is None:
        return
    if path.is_symlink():
        path = Path(os.path.normpath(path.parent / path.readlink()))
    if (file := CheckedFile.open(path)) is None:
        return
    damaged = list(file.damaged_blocks(start, file.size if stop is None else stop))
    if damaged:
        logger.warning(f'{path} is damaged at byte {damaged[0].start:,}.')
    if not all(_fetch_block(path, file, span) for span in damaged):
        remove(path, ignore_errors=True)
        raise RunError(f'{path} was damaged, and has been deleted. The next start makes it again.')


def _fetch_block(path: Path, file: CheckedFile, span: range) -> bool:
    """Write it in place, where every process that has the file open will see it."""
    if file.origin is None:
        return False
    try:
        block = with_retries(
            file.origin.url, lambda store, key: store.cat_file(key, start=span.start, end=span.stop)
        )
        if not file.matches(span, block):  # The store has another version by now.
            return False
        with path.open('r+b') as stream:
            stream.seek(span.start)
            stream.write(block)
    except OSError:
        return False
    return True
