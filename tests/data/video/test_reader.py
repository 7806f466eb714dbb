"""No file can hang a run, and the decoder process lives exactly as long as its owner."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from imoe.data import Loader
from imoe.data.video import reader
from imoe.data.video.reader import read_frames
from imoe.data.vision import Unreadable
from imoe.errors import RunError
from tests.data.video.clips import number_on, write

needs_proc = pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')


@pytest.fixture
def good(tmp_path):
    return write(tmp_path / 'good.mp4', 8)


@pytest.fixture
def endless(tmp_path):
    """Opening a pipe that nobody writes to never returns."""
    os.mkfifo(tmp_path / 'endless.mp4')
    return tmp_path / 'endless.mp4'


def fifth(path, timeout=60):
    return number_on(read_frames(path, lambda length, rate: np.array([5]), timeout=timeout)[0][0])


def decoder():
    return reader._decoders['pyav'].process


def ends(pid):
    for _ in range(1000):
        try:
            if Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[0] == 'Z':
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


class Files:
    """Each sample is the number on a file's fifth frame, or -1, and the process that decoded it."""

    def __init__(self, *paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        try:
            return fifth(path, 0.2 if path.is_fifo() else 60), decoder().pid
        except Unreadable:
            return -1, -1


def test_an_endless_file_times_out_and_the_next_is_read(good, endless):
    assert fifth(good) == 5
    stuck = decoder()
    with pytest.raises(Unreadable, match=r'endless\.mp4: .* timeout=0\.2 s'):
        fifth(endless, 0.2)
    assert stuck.returncode == -signal.SIGKILL
    assert fifth(good) == 5


@needs_proc
def test_a_loader_worker_has_its_own_decoder_which_ends_with_it(good, endless):
    assert fifth(good) == 5  # Before the fork.
    ours = decoder().pid
    (update,) = Loader(Files(good, good, endless, good), 4, shuffle=False, num_workers=1).updates(0, 1)
    numbers, (first, second, _, last) = (values.tolist() for values in update.micro_batches[0].data)
    assert numbers == [5, 5, -1, 5]
    assert first == second and len({ours, first, last}) == 3
    assert ends(first) and ends(last)
    assert fifth(good) == 5 and decoder().pid == ours


def test_a_crash_names_the_file(good, endless):
    fifth(good)
    threading.Timer(0.2, decoder().kill).start()
    with pytest.raises(Unreadable, match=r'endless\.mp4: the decoder crashed'):
        fifth(endless)


def test_a_decoder_that_died_while_idle_costs_no_video(good):
    fifth(good)
    decoder().kill()
    decoder().wait()
    assert fifth(good) == 5


def test_an_interrupted_exchange_does_not_spoil_the_next(good):
    with pytest.raises(ZeroDivisionError):
        read_frames(good, lambda length, rate: 1 / 0)
    assert fifth(good) == 5


def test_the_decoder_survives_the_signals_that_stop_a_run(good):
    fifth(good)
    process = decoder()
    for name in ('INT', 'TERM', 'HUP', 'USR1', 'USR2', 'XCPU'):
        process.send_signal(signal.Signals[f'SIG{name}'])
    assert fifth(good) == 5 and decoder() is process


def test_a_broken_installation_is_not_blamed_on_the_video(good, tmp_path, monkeypatch):
    (tmp_path / 'av.py').write_text('raise ImportError')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(reader, '_decoders', {})
    with pytest.raises(RunError, match='did not start'):
        fifth(good)


@needs_proc
def test_no_file_stays_open_between_samples(good, tmp_path):
    fifth(good)
    with pytest.raises(Unreadable):
        fifth(write(tmp_path / 'empty.mp4', 0))
    files = [os.readlink(link) for link in Path(f'/proc/{decoder().pid}/fd').iterdir()]
    assert files and not [name for name in files if name.endswith('.mp4')]


OWNER = """
import os, sys, numpy
from imoe.data.video import reader
reader.read_frames(sys.argv[1], lambda length, rate: numpy.arange(1))
if not os.fork():  # Like a loader worker, it outlives its parent.
    sys.stdin.read()
    os._exit(0)
print(reader._decoders['pyav'].process.pid, 'av' in sys.modules or 'decord' in sys.modules, flush=True)
reader.read_frames(sys.argv[2], None)
"""


@needs_proc
def test_a_stuck_decoder_ends_when_its_owner_is_killed(good, endless):
    command = [sys.executable, '-c', OWNER, good, endless]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        pid, imported_a_decoder = owner.stdout.readline().split()
        with endless.open('wb'):  # Returns once the decoder has opened it, and sends nothing.
            owner.kill()
            assert ends(pid)
    assert imported_a_decoder == 'False'
