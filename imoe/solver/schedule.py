"""The learning rate of every update.

No learning rate is ever stored. A resume recomputes it from the config, the step and the validation results,
so it is exact for any scheduler, and an edited config takes effect.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from imoe.arguments import join_keys
from imoe.errors import ConfigError, UserError
from imoe.logs import logger
from imoe.solver.policies.base import Policy

FORMAT_VERSION = 1
_SETTINGS_BY_GROUP = (
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.LambdaLR,
    lr_scheduler.MultiplicativeLR,
)


class BaseSchedule:
    """Sets an optimizer's learning rates from the number of updates made.

    ``lr_config`` may name a subclass, which is built with ``optimizer`` and ``timeline``.

    Attributes:
        metric: The validation metric that the policy follows, or None if it follows none.
        others: The schedules of groups with a policy of their own, which move with this one.
    """

    metric: str | None = None

    def __init__(self) -> None:
        self.others: list[BaseSchedule] = []

    def apply(self, step: int, epoch: float | None = None) -> None:
        """Set the learning rates for the update that follows ``step`` advances. ``step`` never decreases.

        ``epoch`` is the passes over the data so far, with the fraction. By default it follows from ``step``.
        """
        for schedule in (self, *self.others):
            schedule._move_to(step, epoch)

    def _move_to(self, step: int, epoch: float | None) -> None:
        """Set this schedule's own learning rates."""

    def check_reaches(self, step: int) -> None:
        """Raise ``ConfigError`` if a resumed run would take the schedule further than it can go."""
        for schedule in self.others:
            schedule.check_reaches(step)

    def check_metrics(self, names: Collection[str]) -> None:
        """Raise ``ConfigError`` unless validation, which gives ``names``, has what the policy follows."""

    def report(self, metrics: Mapping[str, float]) -> None:
        """Take the results of one validation."""

    def forget_best(self) -> None:
        """Stop comparing validation results with the earlier ones."""

    def state_dict(self) -> dict[str, Any]:
        return {'format_version': FORMAT_VERSION}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a newly built schedule."""
        if state.get('format_version') != FORMAT_VERSION:
            raise UserError(
                f'The saved LR schedule has format {state.get("format_version")!r}, '
                f'and this imoe reads format {FORMAT_VERSION}.'
            )


class Schedule(BaseSchedule):
    """Follows an ``LRScheduler``, which steps with each update, or once an epoch if given ``epoch_steps``."""

    def __init__(self, scheduler: LRScheduler, epoch_steps: float | None = None) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._epoch_steps = epoch_steps
        self._step = 0
        self._group_count = len(scheduler.optimizer.param_groups)
        # A Policy's learning rates come straight from the step, unless a subclass overrides ``get_lr``.
        direct = type(scheduler).get_lr is Policy.get_lr
        self._policy = scheduler if isinstance(scheduler, Policy) and direct else None

    def _move_to(self, step: int, epoch: float | None) -> None:
        if self._epoch_steps:
            step = int(step / self._epoch_steps if epoch is None else epoch)
        groups = self._scheduler.optimizer.param_groups
        for group in groups[self._group_count :]:
            _add_group(self._scheduler, group)
        self._group_count = len(groups)
        if self._policy is not None:
            for group, rate in zip(groups, self._policy.learning_rates(step), strict=True):
                group['lr'] = rate
            return
        if step < self._step:
            raise ValueError(f'The schedule is at step {self._step} and cannot go back to {step}.')
        while self._step < step:  # Most of torch's schedulers derive each value from the last.
            self._scheduler.step()
            self._step += 1

    def check_reaches(self, step: int) -> None:
        super().check_reaches(step)
        scheduler = self._scheduler
        by_update = not self._epoch_steps  # Otherwise the length was checked when it was built.
        if by_update and isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.total_steps < step:
            problem = f'is {scheduler.total_steps}, but the resumed run takes OneCycleLR to step {step}.'
            raise ConfigError('lr_config.total_steps', problem)


class PlateauSchedule(Schedule):
    """A schedule that moves with validation results rather than with updates.

    With ``mode='max'`` and no metric named, ``metric`` is ``'loss'`` only until the names are known.
    """

    metric: str

    def __init__(self, scheduler: ReduceLROnPlateau, metric: str | None, key: str) -> None:
        super().__init__(scheduler)
        self.metric = metric or 'loss'
        self._undecided = metric is None and scheduler.mode == 'max'
        self._key = join_keys(key, 'metric')
        self._history: list[float] = []
        self._restarts: list[int] = []  # The lengths of the history at which the best was forgotten.

    def _move_to(self, step: int, epoch: float | None) -> None:
        """The learning rates change only in ``report``."""

    def check_metrics(self, names: Collection[str]) -> None:
        found = ', '.join(sorted(names)) or 'nothing'
        if self._undecided:
            scores = [name for name in names if not is_loss(name.lower())]
            if len(scores) != 1:
                problem = "is required with mode='max', unless there is exactly one metric besides losses."
                raise ConfigError(self._key, f'{problem} Validation gives: {found}.')
            self.metric, self._undecided = scores[0], False
        if self.metric not in names:
            raise ConfigError(self._key, f'found {self.metric!r}, but validation gives: {found}.')

    def report(self, metrics: Mapping[str, float]) -> None:
        self.check_metrics(metrics)
        group = self._scheduler.optimizer.param_groups[0]
        before = group['lr']
        self._advance(float(metrics[self.metric]))
        if getattr(self._scheduler, 'verbose', False) and group['lr'] != before:
            change = f'from {before:g} to {group["lr"]:g}'
            logger.info(f'{self.metric} has stopped improving: the learning rate goes {change}.')

    def forget_best(self) -> None:
        """Judge the coming results only against each other. The reductions so far stay."""
        scheduler: Any = self._scheduler
        scheduler.best, scheduler.num_bad_epochs = scheduler.mode_worse, 0
        self._restarts.append(len(self._history))

    def state_dict(self) -> dict[str, Any]:
        # JSON has no NaN.
        history = [value if math.isfinite(value) else str(value) for value in self._history]
        own = {'metric': self.metric, 'history': history, 'restarts': list(self._restarts)}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if not state.get('history'):
            return
        if self._undecided and not is_loss(state['metric'].lower()):
            self.metric, self._undecided = state['metric'], False
        if self._undecided or state['metric'] != self.metric:
            old = state['metric']
            logger.warning(f'The learning rate no longer follows {old}, so its reductions are dropped.')
            return
        for value in state['history']:
            self._advance(float(value))
            if len(self._history) in state.get('restarts', ()):
                self.forget_best()

    def _advance(self, value: float) -> None:
        self._history.append(value)
        self._scheduler.step(value)  # type: ignore[arg-type]


def _add_group(scheduler: Any, group: dict[str, Any]) -> None:
    """Schedule a group that a hook has added, with its learning rate as the base."""
    if isinstance(scheduler, _SETTINGS_BY_GROUP):
        raise UserError(
            f'{type(scheduler).__name__} cannot schedule a group from add_param_group. Have the hook call '
            'only requires_grad_(True). paramwise_cfg gives such weights their learning rate.'
        )
    if isinstance(scheduler, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        for member in scheduler._schedulers:
            _add_group(member, group)
    else:
        scheduler.base_lrs.append(group.setdefault('initial_lr', group['lr']))


def is_loss(metric: str) -> bool:
    """Whether the name says that lower is better."""
    return 'loss' in metric or 'perplexity' in metric
