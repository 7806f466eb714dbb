"""Read in worker processes, which stay up through the signals that end a run."""

import signal
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from imoe.data.reader import Job
from imoe.errors import RunError, UserError

T = TypeVar('T')

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def read_jobs(
    read: Callable[[Job], T],
    jobs: Iterable[Job],
    num_workers: int,
    accumulation: int,
    pin_memory: bool,
) -> Generator[T, None, None]:
    """``read(job)`` for each, in order. Workers keep about two updates ahead."""
    if not num_workers:
        yield from map(read, jobs)
        return
    loader: DataLoader = DataLoader(
        _Guarded(read),  # type: ignore[arg-type]
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=num_workers,
        prefetch_factor=max(2, -(-2 * accumulation // num_workers)),
        pin_memory=pin_memory,
        worker_init_fn=_ignore_signals,
        generator=torch.Generator(),
    )
    # Workers inherit the mask, so a signal cannot end one before it has come to ignore them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        results: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for result in results:
            if isinstance(result, UserError | RunError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # A traceback may keep it alive, and it would report the kills below.
        for worker in results._workers:  # A stuck one ignores the SIGTERM with which torch would end it.
            worker.kill()


class _Guarded:
    """Carries a user's mistake out of a worker as it is; torch would wrap it in a traceback."""

    def __init__(self, read: Callable[[Job], Any]) -> None:
        self._read = read

    def __getitem__(self, job: Job) -> Any:
        try:
            return self._read(job)
        except (UserError, RunError) as error:
            return error


def _unchanged(value: Any) -> Any:
    return value


def _ignore_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, but the run needs its workers to finish and save."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
