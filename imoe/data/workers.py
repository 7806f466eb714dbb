"""Read batches in DataLoader workers, which survive the signals that stop a run."""

import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from imoe.arguments import join_keys
from imoe.data.reader import BatchRequest, is_dense
from imoe.errors import ConfigError, RunError, UserError
from imoe.memory import explaining_memory
from imoe.signals import STOP_SIGNALS

T = TypeVar('T')

_WORKERS_ADVICE = 'Lower it or batch_size, or give the job more memory, or more shared memory (/dev/shm).'


def read_batches(
    read: Callable[[BatchRequest], T],
    requests: Iterable[BatchRequest],
    num_workers: int,
    accumulation: int,
    pin_memory: bool,
    section: str = '',
) -> Generator[T, None, None]:
    """``read(request)`` for each, in order. Workers prefetch about two updates. Errors name ``section``."""
    if not num_workers:
        yield from map(read, requests)
        return
    key = join_keys(section, 'num_workers')
    loader: DataLoader = DataLoader(
        _WorkerDataset(read, key),  # type: ignore[arg-type]
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=num_workers,
        prefetch_factor=max(2, -(-2 * accumulation // num_workers)),
        pin_memory=pin_memory,
        worker_init_fn=_ignore_signals,
        generator=torch.Generator(),
    )
    # Workers inherit the mask, so a signal cannot end one before it starts to ignore them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        results: Any = iter(loader)
    except OSError as error:
        raise ConfigError(key, f'cannot start {num_workers} workers: {error}. Lower it.') from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        while True:
            with _detecting_dead_workers(results, key):
                result = next(results, None)
            if result is None:
                return
            if isinstance(result, UserError | RunError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # A traceback may keep it alive, and it would report the kills below.
        for worker in results._workers:  # A stuck one ignores the SIGTERM with which torch would end it.
            worker.kill()


@contextmanager
def _detecting_dead_workers(results: Any, key: str) -> Iterator[None]:
    """Let a worker's death raise an error inside the block, and nowhere else.

    torch raises it from a signal handler, wherever the process then is. In the middle of an optimizer step,
    that would leave weights that cannot be saved.
    """
    try:
        if not results._worker_pids_set:
            signal_handling._set_worker_pids(id(results), tuple(worker.pid for worker in results._workers))
            results._worker_pids_set = True
        _check_workers(results, key)
        yield
    except Exception as error:
        _unregister_workers(results)
        if isinstance(error, ConnectionError | EOFError):  # A dying worker's sockets close before it ends.
            time.sleep(1)
        _check_workers(results, key)
        raise
    finally:
        _unregister_workers(results)


def _unregister_workers(results: Any) -> None:
    if results._worker_pids_set:
        signal_handling._remove_worker_pids(id(results))
        results._worker_pids_set = False


def _check_workers(results: Any, key: str) -> None:
    for worker in results._workers:
        if worker.exitcode is None:
            continue
        ending = f'signal {-worker.exitcode}' if worker.exitcode < 0 else f'status {worker.exitcode}'
        problem = f'a worker ended with {ending}. Set it to 0 to see what the dataset does.'
        if worker.exitcode in (-signal.SIGKILL, -signal.SIGBUS):
            name = signal.Signals(-worker.exitcode).name
            problem = f'a worker was killed by {name}, most likely since memory ran out. {_WORKERS_ADVICE}'
        raise ConfigError(key, problem) from None


class _WorkerDataset:
    """Returns a user's error from a worker as a value, since torch would wrap it in a traceback."""

    def __init__(self, read: Callable[[BatchRequest], Any], key: str) -> None:
        self._read, self._key = read, key

    def __getitem__(self, request: BatchRequest) -> Any:
        try:
            batch = self._read(request)
            with explaining_memory(self._key, 'while a worker handed over a batch', _WORKERS_ADVICE):
                # If the queue did this, a failure would only be printed, and the run would hang.
                for leaf in tree_leaves(batch):
                    if isinstance(leaf, torch.Tensor) and is_dense(leaf):
                        leaf.share_memory_()
            return batch
        except (UserError, RunError) as error:
            return error


def _unchanged(value: Any) -> Any:
    return value


def _ignore_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, but the run needs its workers to finish and save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
