"""Turn the signals of terminals and job schedulers into a request to stop."""

import ctypes
import os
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

# A scheduler may signal both a launcher and its ranks, and the launcher passes it on: no second press.
_ECHO_SECONDS = 1.0


@contextmanager
def catching_signals(notify: Callable[[int], None]) -> Iterator[None]:
    """Call ``notify(number)`` on a signal. Ctrl-C pressed again interrupts at once."""
    arrivals: list[float] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if arrivals and number == signal.SIGINT and time.monotonic() > arrivals[0] + _ECHO_SECONDS:
            raise KeyboardInterrupt
        arrivals.append(time.monotonic())
        discard_closed_output()
        notify(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if number in ALWAYS_CAUGHT or _has_default_action(number):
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


def _has_default_action(number: int) -> bool:
    """``signal.getsignal`` would miss a handler that was set from C, as ``faulthandler.register`` sets it."""
    current_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(('PyOS_getsig', ctypes.pythonapi))
    return current_handler(number) is None  # SIG_DFL is the null pointer.
