"""Speed and memory."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from imoe.engine.hook import Hook, idempotent
from imoe.engine.runner import Runner


class TimerHook(Hook):
    """Fills ``runner.timing`` with means over the current logging period.

    An iteration's time runs from fetching its data to the optimizer's step, so it leaves out evaluation and
    saving. The time left counts those too, at their average so far.
    """

    priority = 'HIGH'

    def __init__(self, period: int) -> None:
        self._period = period
        self._next_refresh = 0.0
        self._window: dict[str, float] = defaultdict(float)

    def before_train(self, runner: Runner) -> None:
        self._first_iter = runner.iter
        self._run_started = time.perf_counter()

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        if runner.every(self._period):
            self._window.clear()
        self._started = time.perf_counter() - runner.data_time

    def after_train_iter(self, runner: Runner) -> None:
        now = time.perf_counter()
        window = self._window
        rows = sum(batch.rows for batch in runner.micro_batches)
        window['iters'] += 1
        window['time'] += now - self._started
        window['data_time'] += runner.data_time
        window['samples'] += runner.samples
        # With several ranks, this one's rows stand for all.
        window['tokens'] += sum(map(_count_tokens, runner.micro_batches)) * runner.samples / max(rows, 1)
        if now < self._next_refresh and not runner.is_due(self._period):
            return
        self._next_refresh = now + 0.1  # Often enough for a progress bar.
        pace = (now - self._run_started) / (runner.iter - self._first_iter)
        runner.timing = {
            'iter_time': window['time'] / window['iters'],
            'data_time': window['data_time'] / window['iters'],
            'samples_per_second': window['samples'] / window['time'],
            'peak_memory_mb': _peak_memory(runner.world.device) / 2**20,
            'seconds_left': pace * (runner.total_iters - runner.iter),
        }
        if window['tokens']:
            runner.timing['tokens_per_second'] = window['tokens'] / window['time']

    def after_train(self, runner: Runner) -> None:
        if runner.timing:
            done = runner.iter - self._first_iter
            seconds = time.perf_counter() - self._run_started
            memory = runner.timing['peak_memory_mb']
            runner.logger.info(
                f'{done} iterations in {seconds:.1f} s, with at most {memory:.0f} MB of memory.'
            )


def _count_tokens(batch: Any) -> int:
    """The tokens in a batch of text, without padding if it states ``lengths``; 0 for other data.

    A mix of tasks is measured in samples, since only some of them may have tokens.
    """
    data = batch.data if batch.rows and batch.task is None and isinstance(batch.data, Mapping) else {}
    if not isinstance(data.get('input_ids'), torch.Tensor):
        return 0
    return int(torch.as_tensor(data['lengths']).sum()) if 'lengths' in data else data['input_ids'].numel()


def _peak_memory(device: torch.device) -> int:
    if device.type == 'cuda':
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 1024)
