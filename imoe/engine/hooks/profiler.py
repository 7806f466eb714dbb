"""A ``torch.profiler`` trace of a few iterations."""

import torch

from imoe.arguments import NonNegativeInt, PositiveInt
from imoe.engine.hook import Hook, idempotent
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS
from imoe.storage import atomic_write


@HOOKS.register_module()
class ProfilerHook(Hook):
    """Writes a Chrome trace and a table of the costliest operators to ``profile/``, for each rank.

    Args:
        start: The updates done before the window opens.
        iters: Its length in updates.
        record_shapes: Like ``profile_memory`` and ``with_stack``, goes to ``torch.profiler.profile``.
    """

    priority = 'ABOVE_NORMAL'  # The window closes before evaluation and saving.
    watched = False

    def __init__(
        self,
        start: NonNegativeInt = 5,
        iters: PositiveInt = 3,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
    ) -> None:
        self._start, self._stop = start, start + iters
        self._options: dict = dict(
            record_shapes=record_shapes, profile_memory=profile_memory, with_stack=with_stack
        )
        self._profile: torch.profiler.profile | None = None

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        if self._start >= runner.total_iters:
            problem = f'found {self._start}, but the run ends at {runner.total_iters}.'
            raise ConfigError(f'{self.name}.start', problem)

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        if self._profile is None and self._start <= runner.iter < self._stop:
            self._profile = torch.profiler.profile(**self._options)
            self._profile.start()

    def after_train_iter(self, runner: Runner) -> None:
        if runner.iter == self._stop:
            self.after_train(runner)

    def after_train(self, runner: Runner) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        stem = runner.work_dir / 'profile' / f'iter_{self._start}_rank_{runner.rank}'
        with atomic_write(stem.with_suffix('.json')) as partial:
            profile.export_chrome_trace(str(partial))
        cost = 'self_cpu_time_total' if runner.world.device.type == 'cpu' else 'self_device_time_total'
        with atomic_write(stem.with_suffix('.txt')) as partial:
            partial.write_text(profile.key_averages().table(sort_by=cost, row_limit=40))
        runner.logger.info(f'Profile written to {stem}.json and .txt.')
