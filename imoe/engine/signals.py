"""Turn SIGTERM and Ctrl-C into a request to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# A terminal signals both torchrun and its workers, and torchrun passes it on: that is no second press.
_ECHO_SECONDS = 1.0


@contextmanager
def catching_signals(notify: Callable[[int], None]) -> Iterator[None]:
    """Call ``notify(number)`` on a signal. Ctrl-C pressed again interrupts at once."""
    first: list[float] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if first and number == signal.SIGINT and time.monotonic() > first[0] + _ECHO_SECONDS:
            raise KeyboardInterrupt
        first.append(time.monotonic())
        notify(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None if it was not set from Python.
