"""When to evaluate."""

from imoe.data import Loader
from imoe.engine.hook import Hook
from imoe.engine.prefetch import is_on_all_ranks
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.registry import HOOKS


class EvalHook(Hook):
    """Evaluates every ``period`` updates, at the end of each epoch when training by epoch, and at the end."""

    def __init__(self, period: int | None = None) -> None:
        self._period = period

    def after_train_iter(self, runner: Runner) -> None:
        if not (runner._is_due(self._period) or runner.at_epoch_boundary):
            return
        earlier = runner.val_metrics
        try:
            runner.evaluate()
        except Exception as error:  # Of any kind, since ranks may see one failure as different errors.
            in_after_val = runner.val_metrics is not earlier  # The hooks would be left halfway through it.
            if in_after_val or not is_on_all_ranks(error, runner.world):
                raise
            # The update is good, so it is saved first. The resumed run begins with this evaluation.
            runner._evaluation_failed, runner._failure = True, error
            runner.stop('the evaluation failed', failed=True)


@HOOKS.register_module()
class InitialEvalHook(Hook):
    """Evaluates before the first update. That is iteration 0, which can neither stop a run nor be best."""

    priority = 'VERY_LOW'
    _runs_last = True  # The loggers and users' hooks must be ready, whatever their priority.

    def prepare(self, runner: Runner) -> None:
        if runner.evaluator is None:
            raise ConfigError('val_data', 'is required by InitialEvalHook.')

    def before_train(self, runner: Runner) -> None:
        if runner.iter == 0:
            runner.evaluate()


def single_loaders(runner: Runner, hook: Hook) -> tuple[Loader, Loader | None]:
    """The loaders of training and of validation, for a hook that cannot work with a mix of tasks."""
    if not isinstance(runner.loader, Loader) or (runner.evaluator and None not in runner.evaluator.sets):
        raise ConfigError('custom_hooks', f'{hook.name} needs data sections with one dataset, not tasks.')
    return runner.loader, runner.evaluator.loader if runner.evaluator else None
