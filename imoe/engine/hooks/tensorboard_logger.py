"""Curves for TensorBoard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from imoe.engine.hooks.logger import LoggerHook, LogMode
from imoe.engine.runner import Runner


class TensorboardLoggerHook(LoggerHook):
    """Writes every number, and each expert's share of its layer's load, to ``tensorboard/``.

    Attributes:
        writer: The ``SummaryWriter``, on rank 0 while training; otherwise None.
    """

    writer: Any = None
    _MAX_CURVES = 32  # A layer with more experts gets a histogram of their shares.

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0:
            from torch.utils.tensorboard import SummaryWriter  # Slow to import.

            # The purge hides what an interrupted run wrote after its last checkpoint.
            purge_step = runner.iter + 1 if runner.iter else 0
            self.writer = SummaryWriter(runner.work_dir / 'tensorboard', purge_step=purge_step)

    def write(self, runner: Runner, mode: LogMode, values: Mapping[str, Any]) -> None:
        scalars = {f'{mode}/{name}': value for name, value in values.items() if name != 'iter'}
        if mode == 'train':
            scalars |= {f'timing/{name}': value for name, value in runner.timing.items()}
        for layer, shares in values.get('expert_load', {}).items():
            if len(shares) <= self._MAX_CURVES:
                scalars |= {f'expert_load/{layer}/{expert}': share for expert, share in enumerate(shares)}
            else:
                self.writer.add_histogram(f'expert_load/{layer}', np.array(shares), values['iter'])
        for tag, value in scalars.items():
            if isinstance(value, int | float):
                self.writer.add_scalar(tag, value, values['iter'])

    def state_dict(self) -> dict[str, Any]:
        """There is no state, but a save is coming, and a resume will not write the earlier points again."""
        if self.writer:
            self.writer.flush()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def after_train(self, runner: Runner) -> None:
        super().after_train(runner)
        if self.writer:
            self.writer.close()
            self.writer = None
