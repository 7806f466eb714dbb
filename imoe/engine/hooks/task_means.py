"""What a run with several tasks logs of each."""

import math
from collections.abc import Collection
from typing import Any

from imoe.engine.hook import Hook
from imoe.engine.runner import Runner


class TaskMeansHook(Hook):
    """When a record is due, turns each ``TASK/name`` into its mean over the period's updates of that task.

    The values of a single update would leave out all tasks that it did not draw.
    """

    priority = 'BELOW_NORMAL'  # Users' hooks see the update's own values, and the loggers see the means.

    def __init__(self, tasks: Collection[str], period: int) -> None:
        self._prefixes = tuple(f'{task}/' for task in tasks)
        self._period = period
        self._sums: dict[str, tuple[float, int]] = {}

    def after_train_iter(self, runner: Runner) -> None:
        own = {
            name: value
            for name, value in runner.metrics.items()
            if name.startswith(self._prefixes) and isinstance(value, int | float)
        }
        for name, value in own.items():
            if math.isfinite(value):  # One skipped update would hide all the others.
                total, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = (total + value, count + 1)
        if runner.is_due(self._period):
            means = own | {name: total / count for name, (total, count) in self._sums.items()}
            others = {name: value for name, value in runner.metrics.items() if name not in means}
            runner.metrics = others | dict(sorted(means.items()))
        if runner.every(self._period):
            self._sums = {}

    def state_dict(self) -> dict[str, Any]:
        return {'sums': dict(self._sums)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = dict(state['sums'])
