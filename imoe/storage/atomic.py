"""Replace a local file so that a kill or a power cut leaves the old content or the new."""

import os
import re
import shutil
import socket
import stat
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imoe.errors import RunError
from imoe.storage.paths import Location


@contextmanager
def atomic_write(target: Location, durable: bool = True) -> Iterator[Path]:
    """A temporary path to write a file to. It replaces ``target`` if the block ends without an error.

    Missing folders are made. A symlink is followed, and an earlier file's permissions are kept. A pipe or a
    device, such as ``/dev/stdout``, is sent the finished content. Without ``durable``, there is
    no fsync, so the file is safe from a kill but not from a power cut.

    Raises:
        RunError: For any ``OSError``, also one in the block. It names ``target``.
    """
    path = Path(target)
    try:
        with _through_copy(path) if _is_pipe_or_device(path) else _through_rename(path, durable) as partial:
            yield partial
    except BrokenPipeError:  # As with `| head`, which the command line takes for no failure.
        raise
    except OSError as error:
        raise RunError(f'Cannot write {target}: {error.strerror or error}.') from error


def publish(partial: Path, target: Path) -> None:
    """Rename a finished file or folder to ``target``, after an fsync of all of it."""
    sync_tree(partial)
    partial.replace(target)
    sync(target.parent)


def sync_tree(path: Path) -> None:
    """Fsync a file, or a folder with all that is in it."""
    if path.is_dir():
        for inner in path.iterdir():
            if not inner.is_symlink():
                sync_tree(inner)
    sync(path)


def sync(path: Path) -> None:
    """Fsync a closed file, or the entries of a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_pipe_or_device(path: Path) -> bool:
    """Whether a rename would cut off a reader. That includes a file to which the shell sends our output."""
    if not path.exists() or path.is_dir():
        return False
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return not path.is_file()


@contextmanager
def _through_copy(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder, path.name)
        yield partial
        with partial.open('rb') as source, path.open('ab') as stream:
            shutil.copyfileobj(source, stream)


@contextmanager
def _through_rename(path: Path, durable: bool) -> Iterator[Path]:
    path = Path(os.path.realpath(path))
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    # The name is cut, since the target's may be as long as the file system allows.
    origin = zlib.crc32(os.fsencode(f'{socket.gethostname()}/{path.name}'))
    prefix = f'.{path.name[:40]}.{origin:08x}'
    _remove_leftovers(path.parent, prefix)
    partial = path.with_name(f'{prefix}-{os.getpid()}-{threading.get_native_id()}.partial')
    try:
        partial.touch()
        mode = stat.S_IMODE((path if path.exists() else partial).stat().st_mode)
        yield partial
        with suppress(OSError):  # Some file systems have no permissions.
            partial.chmod(mode)  # safetensors makes files that only their owner can read.
        if durable:
            publish(partial, path)
        else:
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_leftovers(folder: Path, prefix: str) -> None:
    """Delete what killed processes of this machine had written for the same target."""
    pattern = re.compile(re.escape(prefix) + r'-([0-9]{1,9})-[0-9]+\.partial')
    for name in os.listdir(folder):
        if (match := pattern.fullmatch(name)) and not is_running(int(match[1])):
            with suppress(OSError):
                (folder / name).unlink()


def is_running(pid: int) -> bool:
    """Whether this machine has a process of that id."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # It is another user's.
        pass
    return True
