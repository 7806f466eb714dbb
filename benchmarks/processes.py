"""The time and the memory of whole processes. It needs Linux."""

import ctypes
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from benchmarks.report import Skipped

T = TypeVar('T')


class Cost(NamedTuple):
    seconds: float
    bytes: int


def require_linux() -> None:
    if not all(Path('/proc/self', name).exists() for name in ('smaps_rollup', 'clear_refs')):
        raise Skipped("it needs Linux's /proc for the memory figures")


def memory(field: str, file: str = 'status') -> int:
    """One of the kernel's figures for this process, in bytes."""
    lines = Path('/proc/self', file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f'{field}:')) * 1024


def in_fork(work: Callable[[], T]) -> T:
    """``work()`` in a copy of this process, so that it leaves no caches or free memory to the next."""
    context = multiprocessing.get_context('fork')
    source, sink = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sink.send(work()))
    process.start()
    sink.close()
    try:
        return source.recv()
    except EOFError:
        raise RuntimeError('a measuring process failed, with the error above') from None
    finally:
        source.close()
        process.join()


def cost(work: Callable[[], object]) -> Cost:
    """The CPU time of ``work()``, and how far it raises the resident memory, mapped files apart."""

    def measure() -> Cost:
        if trim := getattr(ctypes.CDLL(None), 'malloc_trim', None):
            trim(0)  # Small work would otherwise fit unseen into the heap's free pages.
        Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
        before, started = memory('VmRSS') - memory('RssFile'), time.process_time()
        work()
        return Cost(time.process_time() - started, max(0, memory('VmHWM') - memory('RssFile') - before))

    return in_fork(measure)
