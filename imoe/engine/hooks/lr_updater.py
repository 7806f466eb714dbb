"""Set the learning rates."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from imoe.data import Loader
from imoe.engine.hook import Hook, idempotent
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.solver import build_schedule


class LrUpdaterHook(Hook):
    """Sets every group's learning rate before each update, and tells a plateau scheduler of each evaluation.

    It also keeps, for a resume, whatever else has changed in the optimizer's groups since they were built.

    Args:
        policy: ``lr_config``, or None to leave the learning rates alone.
        advance_on_skip: Whether a skipped update moves the schedule on.
        stride: The LR scheduler's steps per update.
    """

    priority = 'HIGH'

    def __init__(self, policy: dict[str, Any] | None, advance_on_skip: bool = False, stride: int = 1) -> None:
        self._policy = policy
        self._scheduled = {'lr'} if policy else set()  # The keys of a group that are never saved.
        self._advance_on_skip = advance_on_skip
        self._stride = stride
        self._step = 0
        self._applied: tuple[int, float] | None = None  # The step and the epoch of the latest update.

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._runner = weakref.proxy(runner)
        loader = runner.loader
        epoch = loader.size / loader.global_batch_size
        timing: dict[str, Any] = {'stride': self._stride, 'epoch_batches': epoch * self._stride}
        if isinstance(loader, Loader) and loader.by_epoch:
            epoch = loader.count_updates(0, 1)
            timing['epochs'] = runner.cfg.get('total_epochs') or -(-runner.total_iters // epoch)
        length = runner.total_iters * self._stride
        self._schedule = build_schedule(
            self._policy, runner.optimizer, length, epoch_iters=epoch * self._stride, **timing
        )
        self._groups = runner.optimizer.param_groups
        self._configured = [dict(group) for group in self._groups]
        if self._schedule.metric is not None:
            if runner.evaluator is None:
                raise ConfigError('lr_config', 'follows a validation metric, so val_data is required.')
            self._schedule.check_metrics(runner.val_metric_names())

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        if self._policy:
            self._applied = self._step, runner.position / runner.loader.size
            self._schedule.apply(*self._applied)

    def after_train_iter(self, runner: Runner) -> None:
        if self._advance_on_skip or not runner.skipped:
            self._step += self._stride

    def after_val(self, runner: Runner) -> None:
        if self._schedule.metric is not None and runner.iter:
            self._schedule.report(runner.val_metrics)

    def state_dict(self) -> dict[str, Any]:
        state = {'step': self._step, 'schedule': self._schedule.state_dict(), 'groups': self._changes()}
        return state | {'applied': self._applied}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state['step']
        remaining = self._runner.total_iters - self._runner.iter
        if remaining > 0:
            # The steps so far may have been made with another stride.
            self._schedule.check_reaches(self._step + (remaining - 1) * self._stride)
        self._applied = state.get('applied')
        added = self._groups[len(self._configured) :]
        _restore(added, state['groups'])
        self._schedule.load_state_dict(state['schedule'])
        if added and self._policy and self._applied:
            self._schedule.apply(*self._applied)
        _restore(added, state['groups'])  # The scheduler has caught up on steps from before they were added.
        _restore(self._groups[: len(self._configured)], state['groups'], self._scheduled)

    def forget_scores(self, runner: Runner, is_outdated: Callable[[str], bool]) -> None:
        if self._schedule.metric is not None and is_outdated(self._schedule.metric):
            self._schedule.forget_best()

    def _changes(self) -> dict[str, dict[str, Any]]:
        """What the optimizer or a hook has written into the groups, by each group's first parameter."""
        changes = {}
        for group, configured in zip(self._groups, self._configured, strict=False):
            keys = [key for key in group if _may_differ(group[key], configured.get(key))]
            if group.get('param_names'):
                changes[group['param_names'][0]] = {k: group[k] for k in keys if k not in self._scheduled}
        for group in self._groups[len(self._configured) :]:
            settings = {key: value for key, value in group.items() if key not in ('params', 'param_names')}
            # A hook has added it, and another layout may divide it among pipeline stages.
            changes |= dict.fromkeys(group.get('param_names', ()), settings)
        return changes


def _may_differ(value: Any, configured: Any) -> bool:
    return value is not configured or isinstance(value, Tensor)


def _restore(groups: list[dict[str, Any]], saved: dict[str, Any], skipped: Collection[str] = ()) -> None:
    for group in groups:
        for name in saved.keys() & group.get('param_names', ()):
            group.update({key: value for key, value in saved[name].items() if key not in skipped})
