"""Keep two runs out of one work directory."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from imoe.config import Config, dump_config
from imoe.errors import ConfigError, RunError

_HEADER = '# The resolved config of this run, written by imoe. Training from it repeats the run.\n'
_held: set[Path] = set()  # A POSIX lock does not keep out the process that holds it.


@contextmanager
def claiming(work_dir: Path) -> Iterator[None]:
    """Hold the directory's lock. It dies with this process, and loader workers do not inherit it."""
    path = work_dir.resolve() / '.lock'
    if path in _held:
        raise ConfigError('work_dir', f'{work_dir} is in use by another live run in this process.')
    try:
        work_dir.mkdir(parents=True, exist_ok=True)
        file = path.open('a+')
    except OSError as error:
        raise ConfigError('work_dir', f'cannot write to {work_dir}: {error.strerror}.') from None
    with file:
        file.seek(0)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                problem = f'{work_dir} is in use by a live run ({file.read()}). Choose another --work-dir.'
                raise ConfigError('work_dir', problem) from None
            logging.getLogger('imoe').warning(
                f'{work_dir} cannot be locked, so a second run would go unseen.'
            )
        file.truncate(0)
        print(f'process {os.getpid()} on {socket.gethostname()}', end='', file=file, flush=True)
        config = work_dir / 'config.py'
        if config.exists() and not config.read_bytes().startswith(_HEADER.strip().encode()):
            raise ConfigError('work_dir', f'the run would overwrite {config}, which imoe did not write.')
        _held.add(path)
        try:
            yield
        finally:
            _held.remove(path)


def write_config(work_dir: Path, config: Config) -> None:
    path, partial = work_dir / 'config.py', work_dir / '.config.partial'
    try:
        partial.write_text(_HEADER + dump_config(config.to_dict()), encoding='utf-8')
        partial.replace(path)
    except OSError as error:
        raise RunError(f'Cannot write {path}: {error.strerror}.') from error
