"""Set the learning rates."""

from typing import Any

from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.solver import build_schedule


class LrUpdaterHook(Hook):
    """Sets every group's rate before each update, and tells a plateau policy of each evaluation.

    Args:
        policy: ``lr_config``, or None for constant rates.
        advance_on_skip: Whether a skipped update moves the schedule on.
        stride: The policy's steps per update.
    """

    priority = 'HIGH'

    def __init__(self, policy: dict[str, Any] | None, advance_on_skip: bool = False, stride: int = 1) -> None:
        self._policy, self._advance_on_skip, self._stride = policy, advance_on_skip, stride
        self._step = 0

    def prepare(self, runner: Runner) -> None:
        self._schedule = build_schedule(self._policy, runner.optimizer, runner.total_iters * self._stride)
        if self._schedule.metric is not None:
            if runner.evaluator is None:
                raise ConfigError('lr_config', 'follows a validation metric, so val_data is required.')
            self._schedule.check_metrics(runner.evaluator.names(runner.executor))

    def before_train_iter(self, runner: Runner) -> None:
        self._schedule.apply(self._step)

    def after_train_iter(self, runner: Runner) -> None:
        if self._advance_on_skip or not runner.skipped:
            self._step += self._stride

    def after_val(self, runner: Runner) -> None:
        if self._schedule.metric is not None and runner.iter:
            self._schedule.report(runner.val_metrics)

    def state_dict(self) -> dict[str, Any]:
        return {'step': self._step, 'schedule': self._schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state['step']
        self._schedule.load_state_dict(state['schedule'])
