"""How a hook follows a validation metric."""

import math
from collections.abc import Callable
from typing import Literal

from imoe.engine.runner import Runner
from imoe.errors import ConfigError, suggest
from imoe.protocols import RunsBatches, offers
from imoe.solver.schedule import is_loss


class BestMetric:
    """A validation metric, the direction in which it improves, and its best value so far.

    Args:
        metric: Its name, or ``'auto'`` for the first that is no loss, by default with the mode ``'max'``.
        mode: By default ``'min'`` for a name that contains ``loss`` or ``perplexity``. Others need it.
        mode_key: The argument in which the user gives the mode, for the message.
    """

    def __init__(self, metric: str, mode: Literal['min', 'max'] | None, mode_key: str = 'mode') -> None:
        if mode is None and not is_loss(metric) and metric != 'auto':
            raise ConfigError(mode_key, f"is required for the metric {metric!r}: 'min' or 'max'.")
        self.metric = metric
        self.mode = mode or 'min'
        self._given_mode = mode
        self.best: float | None = None

    def check(self, runner: Runner, key: str) -> None:
        """Refuse, before training, a metric that evaluation will not give. It also settles ``'auto'``."""
        if runner.evaluator is None:
            raise ConfigError(key, 'follows a validation metric, so val_data is required.')
        is_certain = self.metric == 'loss' and not offers(runner.model, RunsBatches)
        names = ['loss'] if is_certain else runner.val_metric_names()
        if self.metric == 'auto' and names:
            self.metric = min(names, key=is_loss)
            self.mode = self._given_mode or ('min' if is_loss(self.metric) else 'max')
            runner.logger.info(f'{key} follows the {self.mode}imum of {self.metric}.')
        if self.metric not in names:
            raise ConfigError(
                key, f'evaluation gives no metric {self.metric!r}. {suggest(self.metric, names)}'
            )

    def gain(self, value: float, over: float) -> float:
        return over - value if self.mode == 'min' else value - over

    def update(self, value: float, margin: float = 0.0) -> bool:
        """Whether ``value`` beats the best by more than ``margin``, in which case it becomes the best."""
        improved = math.isfinite(value) and (self.best is None or self.gain(value, self.best) > margin)
        if improved:
            self.best = value
        return improved

    def forget(self, is_outdated: Callable[[str], bool]) -> bool:
        """Drop the best value if the metric is outdated. Returns whether one was dropped."""
        if self.best is None or not is_outdated(self.metric):
            return False
        self.best = None
        return True

    def state_dict(self) -> dict:
        return {'metric': self.metric, 'mode': self.mode, 'best': self.best}

    def load_state_dict(self, state: dict) -> None:
        if (state['metric'], state['mode']) == (self.metric, self.mode):
            self.best = state['best']
