"""Curves for TensorBoard."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.runner import Runner


class TensorboardLoggerHook(LoggerHook):
    """Writes every number, and each expert's share of its layer's load, to ``tensorboard/``.

    If a write fails, the run goes on without the curves: ``metrics.jsonl`` has the same numbers.

    Attributes:
        writer: The ``SummaryWriter``, on rank 0 while training; otherwise None.
    """

    writer: Any = None
    _MAX_CURVES = 32  # A layer with more experts gets a histogram of their shares.

    def before_train(self, runner: Runner) -> None:
        self._folder = runner.work_dir / 'tensorboard'
        self._warn = runner.logger.warning
        if runner.rank == 0:
            from torch.utils.tensorboard import SummaryWriter  # Slow to import.

            # The purge hides what an interrupted run wrote after its last checkpoint.
            with self._giving_up_on_failure():
                self.writer = SummaryWriter(self._folder, purge_step=runner.iter + 1 if runner.iter else 0)

    def write(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> None:
        if self.writer is None:
            return
        scalars = {f'{mode}/{name}': value for name, value in values.items() if name != 'iter'}
        if mode == 'train':
            scalars |= {f'timing/{name}': value for name, value in runner.timing.items()}
        with self._giving_up_on_failure():
            for layer, shares in values.get('expert_load', {}).items():
                if len(shares) <= self._MAX_CURVES:
                    scalars |= {f'expert_load/{layer}/{expert}': share for expert, share in enumerate(shares)}
                else:
                    self.writer.add_histogram(f'expert_load/{layer}', np.array(shares), values['iter'])
            for tag, value in scalars.items():
                if isinstance(value, int | float):
                    self.writer.add_scalar(tag, value, values['iter'])

    def write_image(self, runner: Runner, name: str, image: np.ndarray) -> None:
        if self.writer:
            self.writer.add_image(name, image, runner.iter, dataformats='HWC')

    def after_train(self, runner: Runner) -> None:
        try:
            super().after_train(runner)
        finally:
            if self.writer:
                with self._giving_up_on_failure():
                    self.writer.close()
                self.writer = None

    def state_dict(self) -> dict[str, Any]:
        """There is no state, but a save is coming, and a resume will not write the earlier points again."""
        if self.writer:
            with self._giving_up_on_failure():
                self.writer.flush()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.writer = None
            self._warn(f'Cannot write to {self._folder}: {error.strerror}. The run goes on without it.')
