"""Checkpoints in an object store: which there are, and how to get them from there.

A mirror holds ``checkpoints/iter_N`` and ``checkpoints/best_N``. A store cannot rename a folder, so one
counts only once it has its manifest, which arrives last and leaves first. ``best`` has a number so that the
new one can be whole before the old one goes.
"""

import logging
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imoe import storage
from imoe.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from imoe.errors import UserError
from imoe.storage import Remote

logger = logging.getLogger('imoe')

_NAME = re.compile(r'(iter|best)_([0-9]+)')


@dataclass(frozen=True)
class RemoteCheckpoint:
    """The folder of one checkpoint, with its files by relative name."""

    url: str
    files: Mapping[str, Remote]

    @property
    def name(self) -> str:
        return self.url.rpartition('/')[2]

    @property
    def is_best(self) -> bool:
        return self.name.startswith('best')

    @property
    def iteration(self) -> int:
        return int(self.name.rpartition('_')[2])

    def download(self, target: Path, optimizer: bool = True) -> None:
        """Makes ``target`` a verified copy, or raises ``DamagedError``."""
        shutil.rmtree(target, ignore_errors=True)
        try:
            storage.download(self.files[MANIFEST], target / MANIFEST)
            manifest = Manifest.read(target)
            for name in manifest.files:
                if name not in self.files or '/' in name:
                    raise FileNotFoundError(0, '', name)
                if optimizer or not name.startswith('optimizer'):
                    storage.download(self.files[name], target / name)
                    manifest.check(target, [name], read=True)
        except BaseException as error:
            shutil.rmtree(target, ignore_errors=True)
            if isinstance(error, FileNotFoundError):
                raise DamagedError(
                    f'The checkpoint {self.url} is damaged: {error.filename} is gone.'
                ) from None
            if isinstance(error, UserError):
                error.args = (str(error).replace(str(target), self.url),)
            raise


def group(directory: str, files: Mapping[str, Remote]) -> list[RemoteCheckpoint]:
    """The checkpoints among the files below ``directory``, newest first. Of equals, ``best`` is second."""
    folders: dict[str, dict[str, Remote]] = {}
    for path, file in files.items():
        name, _, rest = path.partition('/')
        if rest and _NAME.fullmatch(name):
            folders.setdefault(name, {})[rest] = file
    found = (RemoteCheckpoint(f'{directory}/{name}', inside) for name, inside in folders.items())
    return sorted((one for one in found if MANIFEST in one.files), key=lambda c: (-c.iteration, c.is_best))


def in_folder(directory: str) -> list[RemoteCheckpoint]:
    return group(directory, storage.below(directory))


def find_remote(url: str) -> list[RemoteCheckpoint]:
    """The checkpoints that ``url`` may mean, newest first: as for a path, one or those of a run."""
    url = url.rstrip('/')
    if storage.is_file(f'{url}/{MANIFEST}'):
        return [RemoteCheckpoint(url, storage.below(url))]
    if url.endswith('/checkpoints/best'):
        return [found for found in in_folder(storage.parent(url)) if found.is_best]
    return in_folder(f'{url}/checkpoints') or in_folder(url)


def fetch_checkpoint(url: str, optimizer: bool = True) -> Path:
    """A copy in the cache of the newest whole checkpoint at ``url``."""
    if not (candidates := find_remote(url)):
        raise UserError(f'There is no checkpoint at {url}.')
    return _fetch_first(url, candidates, optimizer)


def fetch_weights(url: str) -> Path:
    """A copy in the cache of whatever ``load_weights`` reads: a file, a checkpoint or a model's folder."""
    if file := storage.look_up(url):
        copy = storage.fetch(file)
        storage.mend(copy)
        return copy
    if candidates := find_remote(url):
        return _fetch_first(url, candidates, optimizer=False)
    if not (files := storage.below(url, recursive=False)):
        raise UserError(f'Cannot load weights from {url}: there is no such file, folder or checkpoint.')

    def make(partial: Path) -> None:
        logger.info(f'Fetching {url}')
        for name, file in files.items():
            storage.download(file, partial / name)

    return storage.cached(list(files.values()), url.rstrip('/').rpartition('/')[2], make, read_whole=True)


def _fetch_first(url: str, candidates: Iterable[RemoteCheckpoint], optimizer: bool) -> Path:
    problems: list[str] = []
    for candidate in candidates:

        def make(partial: Path, candidate: RemoteCheckpoint = candidate) -> None:
            logger.info(f'Fetching {candidate.url}')
            candidate.download(partial, optimizer)

        try:
            key = list(candidate.files.values()), optimizer
            path = storage.cached(key, candidate.name, make, read_whole=True)
        except DamagedError as error:
            problems.append(str(error))
            continue
        for problem in problems:
            logger.warning(f'{problem} Skipping it.')
        return path
    raise DamagedError('\n'.join([f'There is no whole checkpoint at {url}.', *problems]))


def make_folder(store: Any, path: str) -> None:
    """Object stores have no folders, and asking one for a folder may create a bucket."""
    if not store.async_impl:
        store.makedirs(path, exist_ok=True)


def remove(store: Any, path: str) -> None:
    """Deletes a checkpoint, without ever leaving part of it with a manifest."""
    for name, recursive in (f'{path}/{MANIFEST}', False), (path, True):
        try:
            store.rm(name, recursive=recursive)
        except FileNotFoundError:
            continue


def set_aside(store: Any, path: str) -> None:
    """Moves a checkpoint to the mirror's ``set_aside`` folder, where no resume looks for it."""
    root, _, name = path.rsplit('/', 2)
    files = storage.listing(store, path)
    if MANIFEST not in files:  # An earlier attempt has come this far.
        return
    taken = {other.partition('/')[0] for other in storage.listing(store, f'{root}/set_aside')}
    choices = (name, *(f'{name}.{number}' for number in range(2, len(taken) + 2)))
    target = f'{root}/set_aside/{next(choice for choice in choices if choice not in taken)}'
    for file in sorted(files, key=lambda file: file == MANIFEST):
        make_folder(store, f'{target}/{file}'.rpartition('/')[0])
        store.cp_file(f'{path}/{file}', f'{target}/{file}')
    remove(store, path)
