"""Keep two runs out of one work directory, and record there what a run was given."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from imoe import storage
from imoe.arguments import option_name
from imoe.config import Config, dump_config
from imoe.config.dump import to_plain
from imoe.engine.history import History
from imoe.errors import ConfigError
from imoe.logs import logger
from imoe.report.records import EARLIER_SETTINGS, VALIDATION_CHANGED

_HEADER = '# The resolved config of this run, written by imoe. Training from it repeats the run.\n'
_HISTORY = '# However, the run was changed when it was resumed. Its earlier iterations differ as follows.\n'
_held: set[Path] = set()  # A POSIX lock does not keep out the process that holds it.


def work_dir_of(config: Config) -> Path:
    """The one that the config names, or else one named after its file."""
    return Path(config.get('work_dir') or Path('work_dirs', Path(config.filename or 'run').stem)).expanduser()


@contextmanager
def claiming(work_dir: Path) -> Iterator[None]:
    """Keep other runs out of the directory. A run refused before ``write_config`` leaves nothing new."""
    config, log = work_dir / 'config.py', work_dir / 'train.log'
    try:
        if foreign := _foreign_file(work_dir):
            raise ConfigError('work_dir', f'the run would overwrite {foreign}, which imoe did not write.')
        created = [folder.absolute() for folder in (work_dir, *work_dir.parents) if not folder.exists()]
        work_dir.mkdir(parents=True, exist_ok=True)
        path = work_dir.resolve() / '.lock'
        file = _lock(path, work_dir)
    except OSError as error:
        raise ConfigError('work_dir', f'cannot write to {work_dir}: {error.strerror}.') from None
    _held.add(path)
    had_log = log.exists()
    owner = os.getpid()
    try:
        yield
    finally:
        _held.remove(path)
        if os.getpid() == owner:  # Not a forked child that unwinds its copy of the stack.
            with suppress(OSError), file:
                if not (had_log or path.with_name(config.name).exists()):
                    path.with_name(log.name).unlink(missing_ok=True)
                path.unlink()
            with suppress(OSError):
                for folder in created:
                    folder.rmdir()  # Only if it is empty.


def _foreign_file(work_dir: Path) -> Path | None:
    config, metrics = work_dir / 'config.py', work_dir / 'metrics.jsonl'
    if config.exists():
        return None if is_written_config(config) else config
    return metrics if metrics.exists() and not (work_dir / 'checkpoints').exists() else None


def _lock(path: Path, work_dir: Path) -> BinaryIO:
    """The locked file. The lock dies with this process, and loader workers do not inherit it."""
    if path in _held:
        problem = f'{work_dir} is in use by a Runner of this process. Train it, or close its resources.'
        raise ConfigError('work_dir', problem)
    while True:
        with ExitStack() as stack:
            file = stack.enter_context(path.open('a+b', buffering=0))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    holder = os.pread(file.fileno(), 300, 0).decode(errors='replace')
                    problem = f'{work_dir} is in use by a live run ({holder}).'
                    advice = f'Choose another {option_name("--work-dir")}.'
                    raise ConfigError('work_dir', f'{problem} {advice}') from None
                logger.warning(f'{work_dir} cannot be locked, so a second run would go unseen.')
            # A run that ended between the opening and the locking has removed this file: take a new one.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
                file.truncate(0)
                file.write(f'process {os.getpid()} on {socket.gethostname()}'.encode())
                stack.pop_all()
                return file


def is_written_config(path: Path) -> bool:
    """Whether the file is the record that a run wrote of its config."""
    return path.is_file() and path.read_bytes().startswith(_HEADER.strip().encode())


def rewritten_records(work_dir: Path) -> list[Path]:
    """The files that a run which goes back to an earlier checkpoint cuts short or replaces."""
    names = 'config.py', 'metrics.jsonl', 'timing.jsonl', 'experts.jsonl', 'media.jsonl', 'confusion.json'
    return [work_dir / name for name in names]


def write_config(work_dir: Path, config: Config, history: History) -> None:
    """Write ``config.py``. The history goes into helper variables, which a loaded config does not have."""
    values = config.to_dict()
    past = {
        EARLIER_SETTINGS: history.differences_from(to_plain(values)),
        VALIDATION_CHANGED: history.validation_changed_after,
    }
    past = {name: value for name, value in past.items() if value}
    text = _HEADER + (f'{_HISTORY}{dump_config(past)}\n' if past else '')
    with storage.atomic_write(work_dir / 'config.py') as partial:
        partial.write_text(text + dump_config(values), encoding='utf-8')
