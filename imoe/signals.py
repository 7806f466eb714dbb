"""Turn the signals of terminals and job schedulers into a request to stop."""

import ctypes
import os
import resource
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

ALWAYS_CAUGHT = (signal.SIGINT, signal.SIGTERM)
# The others may have a meaning already: nohup ignores SIGHUP, and a program may have its own handlers.
STOP_SIGNALS = (*ALWAYS_CAUGHT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
SUBMISSION = 'IMOE_SUBMISSION'  # Set by the Slurm script, to a name for all the jobs that it starts.
LAUNCH = 'IMOE_LAUNCH'  # Set by `imoe launch`, to a name for all its attempts on all machines.

# A scheduler may signal both a launcher and its ranks, and the launcher passes it on: no second press.
_ECHO_SECONDS = 1.0


@contextmanager
def catching_signals(notify: Callable[[int], None]) -> Iterator[None]:
    """Call ``notify(number)`` on a signal. Ctrl-C pressed again interrupts at once."""
    arrivals: list[float] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if arrivals and number == signal.SIGINT and time.monotonic() > arrivals[0] + _ECHO_SECONDS:
            raise KeyboardInterrupt
        if number in ALWAYS_CAUGHT:
            arrivals.append(time.monotonic())
        if number == signal.SIGXCPU:  # It would come again each second, also once this handler is gone.
            _, hard_limit = resource.getrlimit(resource.RLIMIT_CPU)
            resource.setrlimit(resource.RLIMIT_CPU, (hard_limit, hard_limit))
        discard_closed_output()
        notify(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if _may_catch(number):
                previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is handle:  # Otherwise a hook has installed its own since.
                signal.signal(number, handler or signal.SIG_DFL)  # None if it was not set from Python.
        discard_closed_output()


def discard_closed_output() -> None:
    """Send stdout and stderr to the null device if their terminal or pipe is gone, so that no print fails."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            with open(os.devnull, 'wb') as null:
                os.dup2(null.fileno(), descriptor)


def _may_catch(number: int) -> bool:
    # signal.getsignal would miss a handler that was set from C, as faulthandler.register sets it.
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int)(('PyOS_getsig', ctypes.pythonapi))
    handler = get_handler(number)
    if number == signal.SIGUSR1 and handler == signal.SIG_IGN:
        return SUBMISSION in os.environ  # That script ignores it only until there is something to save.
    return number in ALWAYS_CAUGHT or handler == signal.SIG_DFL
