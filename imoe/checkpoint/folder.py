"""The names in a ``checkpoints`` folder, and changes to them that a kill at any moment cannot spoil.

``NAME`` is ``iter_N`` or ``best``. ``.NAME.partial`` is being written, ``.NAME.removed`` is being deleted,
and ``.NAME.previous`` is being replaced: it stands in for ``NAME`` while that is absent. What cannot be
deleted yet, such as a file that a reader on NFS has open, is left for the next save.
"""

import re
from pathlib import Path

from imoe.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from imoe.storage import entries, sync

BEST = 'best'
_NAME = r'(best|iter_[0-9]+)'


def is_checkpoint(path: Path) -> bool:
    """Whether the folder is one checkpoint, whole or not."""
    return (path / MANIFEST).exists() or (path / 'model.json').exists()


def resolve(path: Path) -> Path:
    """``path``, or what stands in for it after a kill in the middle of its replacement."""
    previous = _beside(path, 'previous')
    return previous if not path.exists() and previous.is_dir() else path


def checkpoints(directory: Path) -> dict[str, Path]:
    """The checkpoints in the folder by name, whole or not. Changes nothing."""
    entries = [entry.name for entry in directory.iterdir()] if directory.is_dir() else []
    matches = [
        re.fullmatch(_NAME, entry) or re.fullmatch(rf'\.{_NAME}\.previous', entry) for entry in entries
    ]
    return {name: resolve(directory / name) for name in sorted({match[1] for match in matches if match})}


def newest_first(directory: Path) -> list[tuple[int | None, Path]]:
    """The iteration and path of each checkpoint. A ``best`` too damaged to tell its own comes first."""
    found: list[tuple[int | None, Path]] = []
    for name, path in reversed(checkpoints(directory).items()):  # Of equals, `best` comes second.
        try:
            found.append((Manifest.read(path).iteration if name == BEST else number(name), path))
        except DamagedError:
            found.append((None, path))
    return sorted(found, key=lambda entry: float('-inf') if entry[0] is None else -entry[0])


def find(path: Path) -> list[Path]:
    """The checkpoints that ``path`` may mean, newest first."""
    if is_checkpoint(resolve(path)):
        return [resolve(path)]
    return [found for _, found in newest_first(path) or newest_first(path / 'checkpoints')]


def number(name: str) -> int:
    return int(name.removeprefix('iter_'))


def partial(path: Path) -> Path:
    """Where the checkpoint ``path`` is written."""
    return _beside(path, 'partial')


def publish(path: Path) -> None:
    """Gives a completely written checkpoint its name, replacing any that had it."""
    sync(partial(path))
    previous = _beside(path, 'previous')
    if path.exists() or path.is_symlink():
        path.rename(previous)
    partial(path).rename(path)
    sync(path.parent)
    entries.remove(previous, ignore_errors=True)


def remove(path: Path) -> None:
    """Deletes a checkpoint, without ever leaving part of it under its name."""
    removed = _beside(path, 'removed')
    path.rename(removed)
    sync(path.parent)
    entries.remove(removed, ignore_errors=True)


def recover(directory: Path) -> None:
    """Undoes an interrupted replacement, and deletes what interrupted saves and removals left."""
    for entry in sorted(directory.glob('.*')):
        if match := re.fullmatch(rf'\.{_NAME}\.(partial|previous|removed)', entry.name):
            if match[2] == 'previous' and not (directory / match[1]).exists():
                entry.rename(directory / match[1])
                sync(directory)
            else:
                entries.remove(entry, ignore_errors=True)


def _beside(path: Path, suffix: str) -> Path:
    return path.parent / f'.{path.name}.{suffix}'
