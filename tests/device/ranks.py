"""Processes that have a CUDA device, real or simulated, and that run the functions which tests send them."""

import os
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from tests.device.build import simulated_library
from tests.parallel.runs import free_port

_SERVE = 'from tests.device.worker import serve; serve()'
_LOAD = 'import ctypes; ctypes.CDLL({!r}); '  # Before anything imports torch.


class Ranks:
    """They serve one test after another, since starting takes longer than a test. A failure replaces them.

    Args:
        kind: ``'gpu'`` or ``'simulated'``.
        size: How many there are.
        folder: Takes their output.
    """

    def __init__(self, kind, size, folder):
        self._kind = kind
        self._logs = [folder / f'rank{rank}.log' for rank in range(size)]
        self._processes, self._connections = [], []

    def run(self, function, *args, timeout=None):
        """The results of ``function(*args)``, by rank."""
        timeout = timeout or float(os.environ.get('IMOE_TEST_TIMEOUT', 300))
        if not self._processes:
            self._start()
        for log in self._logs:  # A failure shows only its own test's output.
            log.write_text('')
        try:
            for connection in self._connections:
                connection.send((function, args))
            return self._results(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for connection in self._connections:
            connection.close()
        self._processes, self._connections = [], []

    def _start(self):
        program = _SERVE if self._kind == 'gpu' else _LOAD.format(str(simulated_library())) + _SERVE
        world = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(free_port()), WORLD_SIZE=str(len(self._logs)))
        for rank, log in enumerate(self._logs):
            ours, theirs = Pipe()
            with theirs, log.open('a') as output:
                process = subprocess.Popen(
                    [sys.executable, '-u', '-c', program, self._kind, str(theirs.fileno())],
                    cwd=Path(__file__).parents[2],
                    env=os.environ | world | dict(RANK=str(rank), OMP_NUM_THREADS='1'),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            self._processes.append(process)
            self._connections.append(ours)

    def _results(self, deadline):
        results = {}
        while pending := [connection for connection in self._connections if connection not in results]:
            ready = wait(pending, deadline - time.monotonic())
            if not ready:
                self._print_stacks()
                self._fail('The ranks ran out of time.')
            for connection in ready:
                try:
                    failure, results[connection] = connection.recv()
                except (EOFError, ConnectionError):
                    failure = 'Its process has ended.'
                if failure:
                    self._fail(f'Rank {self._connections.index(connection)} failed. {failure}')
        return [results[connection] for connection in self._connections]

    def _print_stacks(self):
        for process in self._processes:
            process.send_signal(signal.SIGPROF)
        time.sleep(1)

    def _fail(self, message):
        outputs = [f'--- {log.name}\n{log.read_text(errors="replace")[-6000:]}' for log in self._logs]
        pytest.fail('\n'.join([message, *outputs]), pytrace=False)
