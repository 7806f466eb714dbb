"""The start of a run that has a mirror, or whose config names URLs."""

import dataclasses
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from imoe import storage
from imoe.arguments import join_keys, option_name, under_key
from imoe.builder.settings import RunSettings
from imoe.checkpoint import folder, remote, remote_changes
from imoe.checkpoint.lock import MirrorLock, lock_of
from imoe.checkpoint.manifest import DamagedError, Manifest
from imoe.checkpoint.remote import RemoteCheckpoint
from imoe.checkpoint.uploader import RECORDS
from imoe.config.settings import PathLike, Settings
from imoe.errors import ConfigError, RunError, UserError
from imoe.logs import logger
from imoe.parallel import World

FORMAT_VERSION = 1
_KEY = 'checkpoint_config.mirror'
_PLACES = ('files', 'root', 'class_names', 'path', 'tokenizer', 'dictionary', 'load_from', 'resume_from')


def check_urls(settings: Settings) -> None:
    """Refuse credentials in URLs, also in those that this run will save without reading them."""

    def visit(value: Any, key: str, is_place: bool) -> None:
        if isinstance(value, Mapping):
            for name, inner in value.items():
                visit(inner, join_keys(key, str(name)), name in _PLACES)
        elif isinstance(value, list | tuple):
            for inner in value:
                visit(inner, key, is_place)
        elif is_place and storage.is_url(value):
            with under_key(key):
                storage.check_url(value)

    for name in ('train_data', 'val_data', 'test_data', 'load_from', 'resume_from'):
        visit(getattr(settings, name), name, name in _PLACES)


def local_weights(path: PathLike, world: World) -> PathLike:
    """``path``, or a local copy if it is a URL. A collective."""
    return str(world.each(lambda: remote.fetch_weights(str(path)))) if storage.is_url(path) else path


def with_local_weights(settings: RunSettings, world: World) -> RunSettings:
    """The settings with a local copy in the place of a URL in ``load_from``. A collective."""
    source = settings.initial_weights
    if source is None:
        return settings
    with under_key('load_from'):
        path = local_weights(source.path, world)
    return dataclasses.replace(settings, initial_weights=dataclasses.replace(source, path=path))


class Mirror:
    """A run's mirror, locked from ``claim`` until ``close``. Only the first rank calls its methods.

    ``mirror.json``, there and in the work directory, tells whether the two belong to one run.
    """

    def __init__(self, url: str, work_dir: Path) -> None:
        self._url = url.rstrip('/')
        self._work_dir = work_dir
        self._directory = work_dir / 'checkpoints'
        self._found: list[RemoteCheckpoint] = []
        self._damaged: dict[str, str] = {}
        self._run = secrets.token_hex(8)
        self._lock = MirrorLock(self._url)

    def close(self) -> None:
        self._lock.release()

    def pull(self, newest: bool, path: str | os.PathLike | None) -> str | os.PathLike | None:
        """Refuse a mirror that is another run's or in use, and fetch what the run continues from.

        Args:
            newest: Whether the run continues from its newest checkpoint, if it has any.
            path: What it continues from otherwise.

        Returns:
            ``path``, or its copy if it lies in the mirror.
        """
        scheme, _, place = self._url.partition('://')
        if scheme == 'file' and Path(place).expanduser().resolve().is_relative_to(self._work_dir.resolve()):
            raise ConfigError(_KEY, f'found {self._url}, expected a place outside the work directory.')
        try:
            with under_key(_KEY):
                self._lock.wait()
                self._found = remote.in_folder(f'{self._url}/checkpoints')
                theirs = _read_run(f'{self._url}/mirror.json')
        except storage.Unreachable as error:
            raise RunError(
                f'{error} The mirror may hold later checkpoints; {_KEY}=None goes without.'
            ) from None
        ours = _read_run(self._work_dir / 'mirror.json')
        has_local = bool(folder.checkpoints(self._directory))
        inside = storage.is_url(path) and f'{path}/'.startswith(f'{self._url}/')
        if not self._found:
            return path
        if not (newest or inside or (path and has_local)):
            problem = f'{self._url} holds the checkpoints of an earlier run.'
            advice = f'Add {option_name("--resume")} to continue it, or choose another mirror.'
            raise ConfigError(_KEY, f'{problem} {advice}')
        if has_local and (theirs is None or ours != theirs):
            raise ConfigError(
                _KEY,
                f'{self._url} and {self._work_dir} hold the checkpoints of different runs. Choose another '
                f"mirror, or an empty {option_name('--work-dir')} to continue the mirror's run.",
            )
        self._run = theirs or self._run
        if newest:
            self._restore(self._found, only_if_newer=True)
        elif inside:
            asked = {found.url for found in remote.find_remote(str(path))}
            if wanted := [found for found in self._found if found.url in asked]:
                return self._restore(wanted, only_if_newer=False)
        return path

    def claim(self, iteration: int) -> None:
        """Make the mirror this run's, which starts after ``iteration``. Nothing later must win a resume."""
        self._note_run()

        def write(store: Any, path: str) -> None:
            remote_changes.make_folder(store, path)
            store.pipe_file(f'{path}/mirror.json', (self._work_dir / 'mirror.json').read_bytes())

        try:
            with under_key(_KEY):
                self._lock.take()
            theirs = _read_run(f'{self._url}/mirror.json')
            if not self._found or theirs is None:
                storage.with_retries(self._url, write)
        except (FileNotFoundError, NotADirectoryError):
            raise ConfigError(_KEY, f'cannot write to {self._url}. Does its bucket exist?') from None
        if theirs and lock_of(self._url):
            self._abort_uploads()
        for found in reversed(self._found):  # The newest goes last, so a kill leaves it the newest.
            if found.iteration > iteration or found.url in self._damaged:
                self._set_aside(found)

    def _abort_uploads(self) -> None:
        try:
            remote_changes.abort_uploads(*storage.connect(self._url))
        except Exception as error:  # Not every store offers or permits it, and the run does not need it.
            reason = storage.describe(error)
            logger.warning(f'Cannot look for unfinished multipart uploads in {self._url} ({reason}).')

    def _set_aside(self, found: RemoteCheckpoint) -> None:
        try:
            storage.with_retries(found.url, remote_changes.copy_aside)
            denial = storage.with_retries(found.url, remote_changes.withdraw)
        except storage.AccessDenied as error:
            raise RunError(
                f'{error} That checkpoint cannot be set aside, and a later resume would take it. Choose '
                f'another {_KEY}.'
            ) from None
        if denial:
            logger.warning(
                f'Cannot delete {found.url} ({denial}). It is copied to {self._url}/set_aside, and marked so '
                'that no resume takes it.'
            )
        else:
            logger.warning(f'Moved {found.url} to {self._url}/set_aside.')

    def _restore(self, candidates: list[RemoteCheckpoint], only_if_newer: bool) -> Path | None:
        folder.recover(self._directory)
        local = _newest_whole(self._directory)
        chosen = self._stage(found for found in candidates if found.iteration > local or not only_if_newer)
        if chosen is None and (local < 0 or not only_if_newer):
            raise DamagedError('\n'.join([f'No whole checkpoint in {self._url}.', *self._damaged.values()]))
        if chosen:
            self._note_run()
            # The checkpoint gets its name last, so that after a kill all of this is done again.
            if chosen.iteration > local:
                self._restore_records(chosen)
                earlier = (one for one in self._found if one.is_best and one.iteration <= chosen.iteration)
                if not chosen.is_best and (best := self._stage(earlier)):
                    folder.publish(self._path_of(best))
            folder.publish(self._path_of(chosen))
            logger.info(f'Fetched {chosen.url}.')
        for problem in self._damaged.values():
            logger.warning(f'{problem} Skipping it.')
        return self._path_of(chosen) if chosen else None

    def _stage(self, candidates: Iterable[RemoteCheckpoint]) -> RemoteCheckpoint | None:
        """Download the first that is whole, as far as publishing it."""
        for found in candidates:
            try:
                found.download(folder.partial(self._path_of(found)))
                return found
            except DamagedError as error:
                self._damaged[found.url] = str(error)
        return None

    def _path_of(self, found: RemoteCheckpoint) -> Path:
        return self._directory / (folder.BEST if found.is_best else found.name)

    def _restore_records(self, found: RemoteCheckpoint) -> None:
        for name in RECORDS:
            if file := found.files.get(f'records/{name}'):
                content, path = storage.read_bytes(file.url), self._work_dir / name
                if name == 'train.log' and path.exists():  # What only this machine has logged is kept.
                    known = set(content.splitlines(keepends=True))
                    lines = path.read_bytes().splitlines(keepends=True)
                    content += b''.join(line for line in lines if line not in known)
                _write(path, content)

    def _note_run(self) -> None:
        note = json.dumps({'format_version': FORMAT_VERSION, 'run': self._run})
        _write(self._work_dir / 'mirror.json', f'{note}\n'.encode())


def _write(path: Path, content: bytes) -> None:
    if path.suffix != '.log':
        with storage.atomic_write(path) as partial:
            partial.write_bytes(content)
        return
    try:
        path.write_bytes(content)  # In place, since the logger has it open.
    except OSError as error:
        raise RunError(f'Cannot write {path}: {error.strerror}.') from error


def _read_run(path: storage.Location) -> str | None:
    try:
        note = json.loads(storage.read_bytes(path))
        version, run = int(note['format_version']), note.get('run')
    except UserError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if version > FORMAT_VERSION:
        raise UserError(f'{path} has format_version {version}. Upgrade imoe to use it.')
    return run


def _newest_whole(directory: Path) -> int:
    """The iteration of the newest checkpoint that is not damaged, or -1."""
    for _, path in folder.newest_first(directory):
        with suppress(DamagedError):
            manifest = Manifest.read(path)
            manifest.check(path, manifest.files, read=True)
            return manifest.iteration
    return -1
