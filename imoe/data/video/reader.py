"""Decode videos in a subprocess, so that no file can hang or crash the caller.

Each process that reads videos keeps one decoder process per backend. It is not made by multiprocessing,
which forbids that to DataLoader workers.
"""

import json
import multiprocessing.util
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from imoe.data.video.player import FrameSampler, Player
from imoe.data.vision import Unreadable
from imoe.data.vision.sizes import MAX_CLIP_PIXELS, MAX_FRAME_PIXELS
from imoe.errors import RunError
from imoe.signals import STOP_SIGNALS
from imoe.storage import Location

Backend = Literal['pyav', 'decord']

_PROGRAM = str(Path(__file__).with_name('decoders.py'))
_LAUNCH = 'import runpy, sys; sys.path[:] = sys.argv[3:]; runpy.run_path(sys.argv[2], run_name="__main__")'
_START_SECONDS = 300  # Imports from a cold network disk are slow, and are no fault of a video.


def read_frames(
    path: Location,
    choose: FrameSampler,
    backend: Backend = 'pyav',
    timeout: float = 60,
    player: Player | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Decode some frames of a video, each of them once.

    Args:
        path: The file.
        choose: Given the number of frames and their rate, returns frame numbers in an array of any shape.
        backend: The library that decodes.
        timeout: The seconds allowed for opening the file, and again for decoding.
        player: Without one, frames come as they are stored: by number whatever their times, and with alpha.

    Returns:
        The distinct frames as upright RGB, uint8 ``[N, H, W, 3]``, and the index among them of each choice.
    """
    with _lock:
        if backend in _decoders and _decoders[backend].process.poll() is not None:
            _decoders.pop(backend).stop()
        if backend not in _decoders:
            _decoders[backend] = _DecoderProcess(backend)
        decoder = _decoders[backend]
        try:
            frames, places, tags = decoder.read(os.fspath(path), choose, timeout, player)
        except Unreadable:
            raise
        except BaseException as error:  # It is in the middle of a request, and of no further use.
            _decoders.pop(backend).stop()
            if isinstance(error, TimeoutError):
                raise Unreadable(f'Cannot read {path}: it took longer than timeout={timeout:g} s.') from None
            if isinstance(error, ConnectionError):
                raise Unreadable(f'Cannot read {path}: the decoder crashed.') from None
            raise
    if player is not None:
        frames = player.show(frames, **tags)
    return frames, places


class _DecoderProcess:
    """A process that runs decoders.py, and the socket to it: lines of JSON, then raw pixels."""

    def __init__(self, backend: Backend) -> None:
        self.socket, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        # It keeps this mask: terminals and schedulers signal every process, but the run must finish and save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, '-c', _LAUNCH, backend, _PROGRAM, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {'OPENBLAS_NUM_THREADS': '1', 'OMP_NUM_THREADS': '1'},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._replies = self.socket.makefile('rb')
        # Unlike atexit, this also runs when a DataLoader worker ends.
        self.stop = multiprocessing.util.Finalize(None, self._stop, exitpriority=0)
        try:
            self.socket.settimeout(_START_SECONDS)
            self._receive()
        except OSError:
            self.stop()
            raise RunError(f'the {backend} decoder process did not start; see its message above.') from None

    def read(
        self, path: str, choose: FrameSampler, timeout: float, player: Player | None
    ) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        self.socket.settimeout(timeout)
        reply = self._ask([os.path.abspath(path), MAX_FRAME_PIXELS, MAX_CLIP_PIXELS])
        while 'length' in reply:  # A second time if decoding showed the video to be shorter.
            if player is not None and reply['seconds']:
                chosen = player.choose_by_time(choose, reply['seconds'])
            else:
                chosen = choose(reply['length'], reply['rate'])
            numbers = np.unique(chosen)
            reply = self._ask(numbers.tolist())
        if 'error' in reply:
            raise Unreadable(f'Cannot read {path}: {reply["error"]}.')
        frames = np.empty(reply['shape'], np.uint8)
        if self._replies.readinto(frames.data.cast('B')) < frames.nbytes:
            raise ConnectionError
        return frames, np.searchsorted(numbers, chosen), reply['tags']

    def _ask(self, message: Any) -> dict[str, Any]:
        self.socket.sendall(json.dumps(message).encode() + b'\n')
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        line = self._replies.readline()
        if not line.endswith(b'\n'):
            raise ConnectionError
        return json.loads(line)

    def _stop(self) -> None:
        self.process.kill()
        self._replies.close()
        self.socket.close()
        with suppress(subprocess.TimeoutExpired):  # One that waits for a dead disk cannot even be killed.
            self.process.wait(1)


def _forget_after_fork() -> None:
    """A forked process must neither talk to its parent's decoders nor keep them alive."""
    global _lock
    _lock = threading.Lock()
    while _decoders:
        decoder = _decoders.popitem()[1]
        os.close(decoder.socket.detach())
        decoder.process.returncode = 0


_lock = threading.Lock()
_decoders: dict[str, _DecoderProcess] = {}
os.register_at_fork(after_in_child=_forget_after_fork)
