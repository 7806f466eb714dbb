"""Pass a launcher's signals on to its ranks, and give them the time to save.

Left to itself, torchrun catches SIGHUP even under nohup, dies of SIGUSR1, kills the ranks 30 s after any
signal, and restarts ranks that have stopped on purpose.
"""

import functools
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch.distributed.elastic import multiprocessing
from torch.distributed.elastic.multiprocessing.api import RunProcsResult, SignalException, SubprocessContext

from imoe.errors import RunError
from imoe.logs import logger
from imoe.signals import ALWAYS_CAUGHT, STOP_SIGNALS, catching_signals

_NOTICE_SECONDS = 30  # For the ranks to notice a lost machine, or to meet the same mistake, and say so.


@contextmanager
def supervising(grace_seconds: float, has_lost_peer: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Inside, torchrun starts its ranks as ``_Ranks``.

    Neither it nor its agent takes that class as an argument, so the name that they look up is swapped.
    """
    names = vars(multiprocessing)
    names['SubprocessContext'] = functools.partial(_Ranks, grace_seconds, has_lost_peer)
    try:
        yield
    finally:
        names['SubprocessContext'] = SubprocessContext


class _Ranks(SubprocessContext):
    """The ranks of one attempt on this machine. torchrun calls ``wait`` ten times a second.

    Args:
        grace_seconds: How long they may take to end after SIGTERM or Ctrl-C. Other signals set no deadline,
            since the ranks may have handlers of their own for them, and go on.
        has_lost_peer: Whether the attempt has ended on another machine.
    """

    def __init__(self, grace_seconds: float, has_lost_peer: Callable[[], bool], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._grace_seconds = grace_seconds
        self._has_lost_peer = has_lost_peer
        self._deadline = math.inf
        self._lost_at = math.inf
        self._is_abandoned = False
        self._received: list[int] = []
        self._handlers = ExitStack()

    def start(self) -> None:
        super().start()
        # Afterwards, so that the ranks inherit an ignored signal as ignored.
        self._handlers.enter_context(catching_signals(self._pass_on))

    def wait(self, timeout: float = -1, period: float = 1) -> RunProcsResult | None:
        result = super().wait(timeout, period)
        if result is None:
            self._stop_if_alone()
        if result is None and time.monotonic() > self._deadline:
            self.close(signal.SIGKILL)
            raise RunError(
                f'The ranks had not stopped after {self._grace_seconds:g} s '
                '(TORCH_ELASTIC_SHUTDOWN_TIMEOUT), and were killed. The earlier checkpoints are intact.'
            )
        statuses = [failure.exitcode for failure in result.failures.values()] if result else []
        if statuses and (number := self._signal_behind(statuses)):
            raise SignalException('The ranks have stopped.', signal.Signals(number))  # It prevents a restart.
        return result

    def close(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        try:
            super().close(death_sig, timeout)
        finally:
            self._handlers.close()  # A handler could not interrupt the rendezvous of a restart.

    def _stop_if_alone(self) -> None:
        """Ranks that are still starting would wait for the lost machine, and keep this one from a restart."""
        if self._has_lost_peer():
            self._lost_at = min(self._lost_at, time.monotonic())
        if time.monotonic() > self._lost_at + _NOTICE_SECONDS and not self._is_abandoned:
            self._is_abandoned = True
            logger.warning(
                'The job has ended on another machine, or lost contact with it. Stopping the ranks.'
            )
            self._send(signal.SIGTERM)

    def _pass_on(self, number: int) -> None:
        self._received.append(number)
        self._send(number)

    def _send(self, number: int) -> None:
        if number in ALWAYS_CAUGHT:
            self._deadline = min(self._deadline, time.monotonic() + self._grace_seconds)
        for pid in self.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _signal_behind(self, statuses: Collection[int]) -> int | None:
        """The signal that ended the ranks, or None if they failed and may be restarted."""
        saved = [status - 128 for status in statuses if status - 128 in STOP_SIGNALS]
        # Until its training begins, a rank dies of the signal.
        died = [number for number in self._received if -number in statuses]
        demanded = [number for number in self._received if number in ALWAYS_CAUGHT]
        return next(iter(saved + died + demanded), None)
