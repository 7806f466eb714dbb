"""Stop when a validation metric is good enough, or no longer improves."""

from collections.abc import Callable
from typing import Any, Literal

from imoe.arguments import NonNegativeFloat, Number, PositiveInt
from imoe.engine.best_metric import BestMetric
from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS


@HOOKS.register_module()
class EarlyStoppingHook(Hook):
    """Ends the run, with a checkpoint. Resuming it with the same settings ends at once.

    Args:
        metric: The validation metric to follow.
        mode: Whether it improves towards ``'min'`` or ``'max'``. Optional for a loss.
        patience: Stop after this many evaluations in a row without improvement.
        min_delta: A smaller gain is no improvement.
        target: Stop once the metric reaches this value.
    """

    watched = False

    def __init__(
        self,
        metric: str = 'loss',
        mode: Literal['min', 'max'] | None = None,
        patience: PositiveInt | None = None,
        min_delta: NonNegativeFloat = 0.0,
        target: Number | None = None,
    ) -> None:
        if patience is None and (target is None or min_delta):
            raise ConfigError('patience', 'is required, unless a target alone is given.')
        self._best = BestMetric(metric, mode)
        self._patience = patience
        self._min_delta = min_delta
        self._target = target
        self._stale = 0
        self._latest: float | None = None

    @property
    def reached_target(self) -> bool:
        if self._target is None or self._latest is None:
            return False
        return self._best.gain(self._latest, over=self._target) >= 0

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._best.check(runner, f'{self.name}.metric')

    def before_train(self, runner: Runner) -> None:
        self._decide(runner)

    def after_val(self, runner: Runner) -> None:
        if runner.iter:
            self._latest = runner.val_metrics[self._best.metric]
            self._stale = 0 if self._best.update(self._latest, self._min_delta) else self._stale + 1
            self._decide(runner)

    def _decide(self, runner: Runner) -> None:
        if self.reached_target:
            runner.stop(f'validation {self._best.metric} reached the target of {self._target}')
        elif self._patience and self._stale >= self._patience:
            runner.stop(f'validation {self._best.metric} has not improved in {self._stale} evaluations')

    def state_dict(self) -> dict[str, Any]:
        return {'goal': self._best.state_dict(), 'stale': self._stale, 'latest': self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best.load_state_dict(state['goal'])
        if self._best.best == state['goal']['best']:  # Otherwise another metric was being followed.
            self._stale, self._latest = state['stale'], state['latest']

    def forget_scores(self, runner: Runner, is_outdated: Callable[[str], bool]) -> None:
        if self._best.forget(is_outdated):
            self._stale, self._latest = 0, None
            runner.logger.warning(f'{self.name} starts anew, since earlier scores are not comparable.')
