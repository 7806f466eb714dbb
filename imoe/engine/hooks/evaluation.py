"""When to evaluate."""

from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS


class EvalHook(Hook):
    """Evaluates periodically, and at the end.

    Args:
        period: Evaluate every this many updates.
        epoch_period: When training by epoch, evaluate every this many epochs; by default, every one.
        begin: The periods apply only once this many epochs are done, or updates when training by iteration.
    """

    def __init__(
        self, period: int | None = None, epoch_period: int | None = None, begin: int | None = None
    ) -> None:
        self._period = period
        self._epoch_period = epoch_period or 1
        self._begin = begin or 0

    def after_train_iter(self, runner: Runner) -> None:
        done = runner.epoch if runner.loader.by_epoch else runner.iter
        ends_epochs = runner.at_epoch_boundary and runner.epoch % self._epoch_period == 0
        is_periodic = done >= self._begin and (runner.every(self._period) or ends_epochs)
        if is_periodic or runner.iter == runner.total_iters:
            runner.evaluate_or_stop()


@HOOKS.register_module()
class InitialEvalHook(Hook):
    """Evaluates before the first update. That is iteration 0, which can neither stop a run nor be best."""

    priority = 'VERY_LOW'
    runs_last = True  # The loggers and users' hooks must be ready, whatever their priority.
    watched = False

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        if runner.evaluator is None:
            raise ConfigError('val_data', 'is required by InitialEvalHook.')

    def before_train(self, runner: Runner) -> None:
        if runner.iter == 0:
            runner.evaluate()
