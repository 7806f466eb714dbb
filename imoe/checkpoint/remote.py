"""Checkpoints in an object store: which there are, and how to get them from there.

A mirror holds ``checkpoints/iter_N`` and ``checkpoints/best_N``. A store cannot rename a folder, so one
counts only once it has its manifest, which arrives last and leaves first. ``best`` has a number so that the
new one can be whole before the old one goes.
"""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from imoe import storage
from imoe.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from imoe.errors import UserError
from imoe.logs import logger
from imoe.storage import Remote

_NAME = re.compile(r'(iter|best)_([0-9]+)')
# Overwrites a manifest that the store will not delete. A listing tells it by its size, which no manifest has.
WITHDRAWN = b'"imoe has set this checkpoint aside, and could not delete it."\n'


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

    @property
    def counts(self) -> bool:
        return MANIFEST in self.files and self.files[MANIFEST].size != len(WITHDRAWN)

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


def in_folder(directory: str) -> list[RemoteCheckpoint]:
    """The checkpoints in ``directory``, newest first. Of equals, ``best`` is second."""
    folders: dict[str, dict[str, Remote]] = {}
    for path, file in storage.list_remote(directory).items():
        name, _, rest = path.partition('/')
        if rest and _NAME.fullmatch(name):
            folders.setdefault(name, {})[rest] = file
    found = (RemoteCheckpoint(f'{directory}/{name}', inside) for name, inside in folders.items())
    return sorted((one for one in found if one.counts), key=lambda c: (-c.iteration, c.is_best))


def find_remote(url: str) -> list[RemoteCheckpoint]:
    """The checkpoints that ``url`` may mean, newest first: as for a path, one or those of a run."""
    url = url.rstrip('/')
    if storage.is_file(f'{url}/{MANIFEST}'):
        found = RemoteCheckpoint(url, storage.list_remote(url))
        return [found] if found.counts else []
    if url.endswith('/checkpoints/best'):
        return [found for found in in_folder(storage.parent(url)) if found.is_best]
    return in_folder(f'{url}/checkpoints') or in_folder(url)


def fetch_checkpoint(url: str, optimizer: bool = True) -> Path:
    """A copy in the cache of the newest whole checkpoint at ``url``."""
    candidates = find_remote(url)
    if not candidates:
        raise UserError(f'There is no checkpoint at {url}.')
    return _fetch_first(url, candidates, optimizer)


def fetch_weights(url: str) -> Path:
    """A copy in the cache of whatever ``load_weights`` reads: a file, a checkpoint or a model's folder."""
    if file := storage.look_up(url):
        copy = storage.fetch(file)
        storage.repair(copy)
        return copy
    if candidates := find_remote(url):
        return _fetch_first(url, candidates, optimizer=False)
    files = storage.list_remote(url, recursive=False)
    if not files:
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
