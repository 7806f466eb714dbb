"""Keeps a mirror up with a run's ``checkpoints`` folder, from a thread."""

import os
import re
import threading
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from imoe import storage
from imoe.checkpoint import folder, remote_changes
from imoe.checkpoint.lock import LockLost, lock_of
from imoe.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from imoe.logs import logger

RECORDS = (
    'config.py',
    'metrics.jsonl',
    'timing.jsonl',
    'experts.jsonl',
    'media.jsonl',
    'train.log',
    'mlperf_compliance.log',
)
_PAUSES = (0.2, 30.0)  # Seconds between attempts, at first and at most.
_STALL_SECONDS = 60.0


class _Open(NamedTuple):
    """A local checkpoint whose files are open, and so outlive its pruning or replacement."""

    name: str
    manifest: Manifest
    manifest_bytes: bytes
    files: dict[str, BinaryIO]


class _Closed(Exception):
    """Nobody waits for this attempt any more."""


class Uploader:
    """Uploads the newest ``iter_N`` and ``best`` whenever it is told of a save.

    There is no queue: each round looks at what is newest then, so a slow store gets fewer checkpoints rather
    than later ones. Nothing here raises into the run, or makes it wait.
    """

    def __init__(self, work_dir: Path, url: str) -> None:
        self._work_dir = work_dir
        self._url = url
        self._keep: int | None = None
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._closed = False
        self._failure = ''
        self._sent: dict[str, bytes] = {}  # The manifests that are known to be there, by name.
        self._damaged: dict[str, bytes] = {}
        self._unpruned = self._atomic = self._cannot_prune = False
        self._lock = lock_of(url)
        self._withdrawing: list[str] = []
        self._attempt: threading.Thread | None = None
        self._moved = 0.0
        self._stall = _STALL_SECONDS
        threading.Thread(target=self._serve, name='imoe-mirror', daemon=True).start()

    def notify(self, keep: int | None) -> None:
        """There may be a new checkpoint. Once it has arrived, ``keep`` of ``iter_N`` stay in the mirror."""
        with self._changed:
            self._asked, self._keep = self._asked + 1, keep
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether all work was done within that time."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._closed or self._served == self._asked, max(seconds, 0)
            )

    def close(self) -> None:
        """Gives up what is left, and says whether the newest checkpoints arrived."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        names = {}
        for path in self._newest():
            with suppress(DamagedError, OSError):
                names[_name_of(path, Manifest.read(path))] = (path / MANIFEST).read_bytes()
        if late := [name for name, manifest in names.items() if self._sent.get(name) != manifest]:
            logger.warning(
                f'{" and ".join(late)} did NOT reach {self._url} ({self._failure or "time ran out"}). Keep '
                f'{self._work_dir}: --resume there sends what is missing. mirror_wait gives more time.'
            )
        elif names:
            logger.info(f'{self._url} holds {" and ".join(names)}.')

    def _serve(self) -> None:
        pause = _PAUSES[0]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._served < self._asked)
                if self._closed:
                    return
                asked = self._asked
            error = self._try_round()
            if isinstance(error, LockLost):
                self._stand_down(error)
                return
            if error:
                self._report(error)
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, pause)
                pause = min(2 * pause, _PAUSES[1])
                continue
            if self._failure and not self._closed:
                logger.warning(f'Uploads to {self._url} work again.')
            with self._changed:
                self._failure = ''
                self._served = asked
                pause = _PAUSES[0]
                self._changed.notify_all()

    def _stand_down(self, error: LockLost) -> None:
        logger.warning(f'Nothing more is uploaded to {self._url}: {error}. Training goes on.')
        with self._changed:
            self._failure = str(error)
            self._closed = True
            self._changed.notify_all()

    def _report(self, error: Exception) -> None:
        known, self._failure = self._failure, storage.describe(error)
        if not (known or self._closed):
            logger.warning(
                f'Cannot upload to {self._url} ({self._failure}). Training goes on, and so do the attempts.'
            )

    def _try_round(self) -> Exception | None:
        """Watches a round from outside, since a client may wait for ever on a server that has gone silent."""
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                self._round()
            except Exception as error:  # Each backend has errors of its own.
                errors.append(error)

        self._moved = time.monotonic()
        thread = self._attempt = threading.Thread(target=attempt, name='imoe-upload', daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(self._stall / 4)
            if thread.is_alive() and time.monotonic() - self._moved > self._stall:
                silence = TimeoutError(f'no answer for {self._stall:g} s')
                if self._atomic:  # Should it wake up, it can only write a whole file once more.
                    self._attempt, self._stall = None, 2 * self._stall  # The line may merely be slow.
                    return silence
                self._report(silence)
        return next(iter(errors), None)

    def _newest(self) -> list[Path]:
        found = folder.checkpoints(self._work_dir / 'checkpoints')
        best = [found.pop(folder.BEST)] if folder.BEST in found else []
        return [found[name] for name in sorted(found, key=folder.number)[-1:]] + best

    def _round(self) -> None:
        store, root = storage.connect(f'{self._url}/checkpoints')
        self._atomic = store.async_impl  # Those are the object stores.
        with ExitStack() as stack:
            # `best` is opened last and sent first, so no iter_N is there without the best that it remembers.
            for checkpoint in reversed(self._open_newest(stack)):
                name, manifest = checkpoint.name, checkpoint.manifest_bytes
                if manifest not in (self._sent.get(name), self._damaged.get(name)):
                    try:
                        self._upload(store, f'{root}/{name}', checkpoint)
                        self._sent[name] = manifest
                    except DamagedError as error:
                        self._damaged[name] = manifest
                        logger.warning(f'{error} It is not mirrored.')
        if self._unpruned:
            try:
                self._prune(store, root)
            except remote_changes.DeleteDenied as denial:  # The uploads have arrived all the same.
                if not self._cannot_prune:
                    logger.warning(
                        f'Cannot delete old checkpoints in {self._url} ({denial}), so it will keep growing.'
                    )
                self._cannot_prune = True
            self._unpruned = False

    def _open_newest(self, stack: ExitStack) -> list[_Open]:
        """One that a save takes away meanwhile is left out. That save asks for another round."""
        opened = []
        for path in self._newest():
            with suppress(DamagedError, FileNotFoundError):
                content = (path / MANIFEST).read_bytes()
                manifest = Manifest.read(path)
                files: dict[str, BinaryIO] = {
                    name: stack.enter_context((path / name).open('rb')) for name in manifest.files
                }
                if (path / MANIFEST).read_bytes() == content:
                    opened.append(_Open(_name_of(path, manifest), manifest, content, files))
        return opened

    def _upload(self, store: Any, path: str, checkpoint: _Open) -> None:
        sizes = {name: entry['size'] for name, entry in checkpoint.manifest.files.items()}
        if path in self._withdrawing:
            raise TimeoutError(f'no answer to an earlier request to delete {checkpoint.name}')
        stored = remote_changes.sizes(store, path)
        if remote_changes.has_manifest(stored):
            is_complete = sizes.items() <= stored.items()
            if is_complete and store.cat_file(f'{path}/{MANIFEST}') == checkpoint.manifest_bytes:
                return
            self._set_aside(store, path)  # It may be the only good one, so it is not written over.
        self._may_change()
        remote_changes.make_folder(store, f'{path}/records')
        for name, source in checkpoint.files.items():
            if self._send(store, source, f'{path}/{name}') != checkpoint.manifest.files[name]:
                raise DamagedError(f'The checkpoint {checkpoint.name} is damaged: {name} has changed.')
        # They may have grown past the checkpoint. A resumed run cuts them back.
        for name in RECORDS:
            if (self._work_dir / name).exists():
                with (self._work_dir / name).open('rb') as source:
                    sizes[f'records/{name}'] = self._send(store, source, f'{path}/records/{name}')['size']
        if short := sizes.items() - remote_changes.sizes(store, path).items():
            raise OSError(f'{min(short)[0]} did not arrive whole')
        self._may_change()
        store.pipe_file(f'{path}/{MANIFEST}', checkpoint.manifest_bytes)
        self._unpruned = True

    def _set_aside(self, store: Any, path: str) -> None:
        remote_changes.copy_aside(store, path, self._may_change)
        # A delete that is under way cannot be called back, so no later attempt may write there meanwhile.
        self._withdrawing.append(path)
        try:
            remote_changes.withdraw(store, path, self._may_change)
        finally:
            self._withdrawing.remove(path)

    def _send(self, store: Any, source: BinaryIO, target: str) -> dict[str, int]:
        """Uploads a file as far as it is written now, and returns its entry in a manifest."""
        size = 0
        crc = 0
        end = os.fstat(source.fileno()).st_size
        self._may_change()
        with store.open(target, 'wb') as stream:
            try:
                while chunk := source.read(min(1 << 20, end - size)):
                    self._proceed()
                    stream.write(chunk)
                    size, crc = size + len(chunk), zlib.crc32(chunk, crc)
                self._may_change()  # An object store gets a small file only now.
            except Exception:
                if self._atomic:  # Closing would store the part that has been written.
                    stream.closed = True
                    stream.discard()
                raise
        return {'size': size, 'crc32': crc}

    def _proceed(self) -> None:
        """Notes progress, or ends an attempt that was given up: the mirror may be another's by now."""
        if self._closed or threading.current_thread() is not self._attempt:
            raise _Closed
        self._moved = time.monotonic()

    def _may_change(self) -> None:
        self._proceed()
        if self._lock:
            self._lock.confirm()
            self._proceed()  # That answer may have been long in coming.

    def _prune(self, store: Any, root: str) -> None:
        """Removes unfinished uploads, and old checkpoints if a later one of their kind has been sent."""
        files = remote_changes.sizes(store, root)
        names = {name.partition('/')[0] for name in files}
        for kind, keep in ('iter', self._keep), ('best', 1):
            numbers = sorted(int(name[5:]) for name in names if re.fullmatch(f'{kind}_[0-9]+', name))
            newest = max((n for n in numbers if f'{kind}_{n}' in self._sent), default=-1)
            whole = [n for n in numbers if n <= newest and remote_changes.has_manifest(files, f'{kind}_{n}/')]
            for number in numbers:
                if number < newest and number not in whole[-(keep or 0) :]:
                    remote_changes.remove(store, f'{root}/{kind}_{number}', self._may_change)


def _name_of(path: Path, manifest: Manifest) -> str:
    return f'{"best" if folder.BEST in path.name else "iter"}_{manifest.iteration}'
