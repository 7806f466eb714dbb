"""When to evaluate."""

from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS


class EvalHook(Hook):
    """Evaluates every ``period`` updates, at the end of each epoch when training by epoch, and at the end."""

    def __init__(self, period: int | None = None) -> None:
        self._period = period

    def after_train_iter(self, runner: Runner) -> None:
        if runner.is_due(self._period) or runner.at_epoch_boundary:
            runner.evaluate_or_stop()


@HOOKS.register_module()
class InitialEvalHook(Hook):
    """Evaluates before the first update. That is iteration 0, which can neither stop a run nor be best."""

    priority = 'VERY_LOW'
    runs_last = True  # The loggers and users' hooks must be ready, whatever their priority.

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        if runner.evaluator is None:
            raise ConfigError('val_data', 'is required by InitialEvalHook.')

    def before_train(self, runner: Runner) -> None:
        if runner.iter == 0:
            runner.evaluate()
