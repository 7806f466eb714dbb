"""Keeps a second run out of a mirror.

A store has no lock that ends with its holder. So the holder writes ``lock/owner.json`` once, and changes
``lock/heartbeat.json`` every few seconds. Another run takes over once the heartbeat has stood still, which it
judges by its own clock. A holder that was only cut off finds the new owner before its next change. Its
heartbeats cannot win the lock back, since they go to the other file.
"""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from imoe import storage
from imoe.checkpoint.remote_changes import make_folder
from imoe.errors import UserError
from imoe.logs import logger
from imoe.storage.atomic import is_running

FORMAT_VERSION = 1
_BEAT_SECONDS = 10.0
_SILENCE_SECONDS = 40.0
_CLOCK_SKEW_SECONDS = 3600.0
_RELEASE_SECONDS = 5.0

_held: dict[str, 'MirrorLock'] = {}


class LockLost(Exception):
    """Another run has taken the mirror over."""


def lock_of(url: str) -> 'MirrorLock | None':
    """The lock that this process holds on a mirror."""
    return _held.get(url)


class MirrorLock:
    """Call ``wait``, read the mirror, call ``take``, change the mirror, and call ``release``."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._token = secrets.token_hex(8)
        self._pid = os.getpid()
        self._previous: dict[str, Any] = {}
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name='imoe-mirror-lock', daemon=True)

    def wait(self) -> None:
        """Return once the last holder is known to be gone, or raise ``UserError`` if it is alive."""
        self._previous = owner = self._read('owner')
        if any(lock._token == owner.get('token') for lock in _held.values()):
            raise self._refusal(owner)
        if not owner or (owner.get('machine') == _machine() and _has_ended(owner['pid'])):
            return
        first = self._read('heartbeat')
        if _is_over(owner, first):
            return
        logger.info(
            f'{self._url} is locked by {_name(owner)}. Waiting up to {_SILENCE_SECONDS:g} s to see '
            'whether it is alive.'
        )
        deadline = time.monotonic() + _SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 10)
            beat = self._read('heartbeat')
            if _is_over(owner, beat):
                return
            if beat != first:
                raise self._refusal(owner)

    def take(self) -> None:
        """Raises ``UserError`` if another run has come first since ``wait``."""
        began = time.monotonic()
        owner = self._read('owner')
        if owner != self._previous:
            raise self._refusal(owner)
        holder = {'host': socket.gethostname(), 'machine': _machine(), 'pid': self._pid}
        try:
            storage.with_retries(self._url, lambda store, root: self._write(store, root, 'owner', holder))
        except storage.Unreachable as error:
            logger.warning(f'{error} The mirror cannot be locked, so a second run would go unseen.')
            return
        # A run that read the old owner when we did needs about as long to write. The last to write wins.
        time.sleep(min(0.05 + 2 * (time.monotonic() - began), _BEAT_SECONDS))
        owner = self._read('owner')
        if owner.get('token') != self._token:
            raise self._refusal(owner)
        _held[self._url] = self
        self._heart.start()

    def confirm(self) -> None:
        """Raises ``LockLost`` unless the mirror is still ours, or the backend's error in an outage."""
        store, root = storage.connect(self._url)
        owner = _load(store, f'{root}/lock/owner.json')
        if owner.get('token', self._token) != self._token:
            raise LockLost(f'{_name(owner)} has taken it over')

    def release(self) -> None:
        """Spare the next run its wait. An outage delays the end of this one by seconds at most."""
        if _held.get(self._url) is self and os.getpid() == self._pid:
            del _held[self._url]
            self._released.set()
            self._heart.join(_RELEASE_SECONDS)

    def _keep_beating(self) -> None:
        self._beat(_SILENCE_SECONDS / 2)
        while not self._released.wait(_BEAT_SECONDS):
            self._beat(_SILENCE_SECONDS / 2)
        self._beat(_RELEASE_SECONDS)

    def _beat(self, timeout: float) -> None:
        """In a thread, since a client may wait for ever on a silent server. The uploader reports outages."""

        def write() -> None:
            with suppress(Exception):
                self.confirm()
                self._write(*storage.connect(self._url), 'heartbeat', {'released': self._released.is_set()})

        thread = threading.Thread(target=write, name='imoe-mirror-beat', daemon=True)
        thread.start()
        thread.join(timeout)

    def _write(self, store: Any, root: str, name: str, fields: dict[str, Any]) -> None:
        note = {'format_version': FORMAT_VERSION, 'token': self._token, 'time': time.time(), **fields}
        make_folder(store, f'{root}/lock')
        store.pipe_file(f'{root}/lock/{name}.json', json.dumps(note).encode())

    def _read(self, name: str) -> dict[str, Any]:
        return storage.with_retries(self._url, lambda store, root: _load(store, f'{root}/lock/{name}.json'))

    def _refusal(self, owner: dict[str, Any]) -> UserError:
        return UserError(
            f'{self._url} is in use by a live run ({_name(owner)}). Stop that run, or choose another mirror.'
        )


def _load(store: Any, path: str) -> dict[str, Any]:
    """Empty if the file is absent, or was cut short by a kill."""
    try:
        note = json.loads(store.cat_file(path))
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
        return {}
    return note if isinstance(note, dict) else {}


def _is_over(owner: dict[str, Any], beat: dict[str, Any]) -> bool:
    """Whether the owner has released the lock, or has been silent for longer than clocks can differ."""
    if not beat or beat.get('token') != owner.get('token'):
        return False
    return beat.get('released', False) or time.time() - beat.get('time', 0) > _CLOCK_SKEW_SECONDS


def _has_ended(pid: int) -> bool:
    return pid == os.getpid() or not is_running(pid)


def _machine() -> str:
    """Equal for two processes only if they see the same process ids. Containers may share a host name."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these.
        parts += [
            Path('/proc/sys/kernel/random/boot_id').read_text().strip(),
            os.readlink('/proc/self/ns/pid'),
        ]
    return ' '.join(parts)


def _name(owner: dict[str, Any]) -> str:
    return f'process {owner.get("pid")} on {owner.get("host")}'
