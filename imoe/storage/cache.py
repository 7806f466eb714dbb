"""The cache folder: what can be made again, written once however many processes ask."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from imoe.errors import RunError, UserError
from imoe.storage import files
from imoe.storage.files import Remote, download, look_up
from imoe.storage.paths import Location, is_url

logger = logging.getLogger('imoe')


def cache_dir(kind: str) -> Path:
    """The folder for one kind of thing that can be made again."""
    root = os.environ.get('IMOE_CACHE_DIR') or Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'imoe')
    return Path(root).expanduser().absolute() / kind


@contextmanager
def sole_use(scratch: Path) -> Iterator[Path]:
    """A name in the cache for unfinished work. Nothing is there at the start, and nothing is left at the end.

    The lock is the kernel's, so it ends with a killed owner. Whoever had it before may have done the work.
    """
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f'{scratch}.lock')
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            logger.info(f'Waiting for another process, which is writing the same files in {scratch.parent}')
            lock.acquire()
        try:
            _remove(scratch)
            yield scratch
        finally:
            _remove(scratch)
            lock.release()
    except OSError as error:
        raise RunError(
            f'Cannot write in {scratch.parent}: {error}. IMOE_CACHE_DIR moves the cache.'
        ) from None


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def make_once(target: Path, make: Callable[[Path], None]) -> Path:
    """``target``, a file or a folder. If it is missing, ``make`` writes it under another name beside it."""
    if not target.exists():
        with sole_use(target.with_name('.partial')) as partial:
            if not target.exists():
                make(partial)
                partial.replace(target)
    return target


def cached(key: object, name: str, make: Callable[[Path], None]) -> Path:
    """As ``make_once``, in a folder that belongs to ``key``."""
    return make_once(cache_dir('remote') / hashlib.sha256(repr(key).encode()).hexdigest()[:32] / name, make)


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

    return cached(tuple(file), os.path.basename(file.url), make)
