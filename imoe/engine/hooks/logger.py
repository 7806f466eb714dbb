"""What all loggers share: when to write, and in which order."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.utils._pytree import tree_map

from imoe.arguments import PositiveInt
from imoe.engine.hook import Hook
from imoe.engine.media import MediaWriter
from imoe.engine.runner import Runner
from imoe.protocols import ignores_weights

_CURVES_PER_LAYER = 32  # A layer with more experts gets no curve for each.


class LoggerHook(Hook, MediaWriter):
    """Base class of loggers: override ``write``, which only rank 0 calls, and those of ``MediaWriter``.

    A training record holds the values of one update, every ``period`` updates and at the last. A validation
    record follows the training record of its iteration.

    Args:
        period: By default ``log_config.period``.
    """

    priority = 'LOW'  # After users' hooks, which may add values.

    def __init__(self, period: PositiveInt | None = None) -> None:
        self.period = period
        self._validations: list[tuple[int, Mapping[str, Any]]] = []
        self._passed = 0  # The last iteration whose training record is written, or was not due.
        self._media_iter = 0
        self._media_counts: Counter[str] = Counter()  # In that iteration, by folder.

    def write(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> None:
        """Record ``values``: ``iter``, then numbers, and lists or dicts of them. ``mode`` is train or val."""
        raise NotImplementedError

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self.period = self.period or runner.log_period

    def after_val(self, runner: Runner) -> None:
        self._validations.append((runner.iter, runner.val_metrics))
        if runner.iter == self._passed or not runner.metrics:
            self._write_validations(runner)

    def add_validation(self, runner: Runner, values: Mapping[str, Any]) -> None:
        """Add to this iteration's validation record, or start one. For an earlier ``after_train_iter``."""
        if self._validations and self._validations[-1][0] == runner.iter:
            values = {**self._validations.pop()[1], **values}
        self._validations.append((runner.iter, values))

    def after_train_iter(self, runner: Runner) -> None:
        LoggerHook.prepare(self, runner)  # A subclass's own need not call it.
        if runner.is_due(self.period):
            self._write(runner, 'train', runner.iter, runner.metrics)
        self._passed = runner.iter
        self._write_validations(runner)

    def after_train(self, runner: Runner) -> None:
        self._write_validations(runner)

    def _write_validations(self, runner: Runner) -> None:
        while self._validations:
            self._write(runner, 'val', *self._validations.pop(0))

    def _write(self, runner: Runner, mode: str, iteration: int, values: Mapping[str, Any]) -> None:
        if runner.rank == 0:
            counters = {'iter': iteration}
            if runner.loader.by_epoch:
                counters['epoch'] = -(-runner.position // runner.loader.size)
            plain = tree_map(_plain, dict(values))
            self.write(runner, mode, counters | plain | counters)

    def _curves(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> dict[str, float]:
        """A record's numbers, with the throughput and the experts' shares, by the names of their curves."""
        curves = {f'{mode}/{name}': value for name, value in values.items() if name != 'iter'}
        if mode == 'train':
            curves |= {f'timing/{name}': value for name, value in runner.timing.items()}
        for layer, shares in values.get('expert_load', {}).items():
            if len(shares) <= _CURVES_PER_LAYER:
                curves |= {f'expert_load/{layer}/{expert}': share for expert, share in enumerate(shares)}
        return {name: value for name, value in curves.items() if isinstance(value, int | float)}

    def _media_path(self, runner: Runner, name: str) -> str:
        """``NAME/iter_N``, made safe as a relative path, and numbered if it recurs."""
        parts = [re.sub(r'[^\w.-]|^\.', '_', part)[:60] for part in name.split('/') if part]
        folder = '/'.join(parts) or '_'
        if self._media_iter != runner.iter:
            self._media_iter = runner.iter
            self._media_counts.clear()
        self._media_counts[folder] += 1
        count = self._media_counts[folder]
        return f'{folder}/iter_{runner.iter}' + (f'_{count}' if count > 1 else '')


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, 'tolist') else value
