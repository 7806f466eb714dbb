"""When to save."""

import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

from imoe.arguments import PositiveInt, satisfies, under_key
from imoe.checkpoint import CheckpointStore, Uploader, check_state
from imoe.engine.best_metric import BestMetric
from imoe.engine.hook import Hook, idempotent
from imoe.engine.runner import Runner
from imoe.engine.state import capture
from imoe.errors import ConfigError, UserError
from imoe.protocols import RunsBatches, ignores_weights, offers
from imoe.storage import check_url, is_url

_MIRROR_WAIT = 600
_Seconds = Annotated[float, satisfies(lambda t: 0 <= t <= 86400, 'seconds, up to a day')]


class CheckpointHook(Hook):
    """Saves periodically, at each new best, and whenever the run ends between updates.

    Its arguments are ``checkpoint_config``. It runs after all other hooks, whatever their priority, except in
    ``after_train``: there it goes first, so that the others find the last checkpoint on the disk.

    Args:
        iter_period: Save every this many updates.
        epoch_period: When training by epoch, save every this many epochs; by default, every one.
        max_num_checkpoints: How many to keep, apart from ``best``; by default, all. None is removed while
            updates are failing.
        best_metric: The validation metric by which ``best`` is chosen; None keeps no ``best``. ``'auto'``
            takes the first that is no loss, and by default its maximum.
        best_mode: ``'min'`` or ``'max'``. Optional for a loss.
        background: Copy the state to memory, and write it while training goes on.
        tuned_only: Leave out the frozen weights that ``load_from`` gave. That file must then be kept.
        mirror: A URL to which checkpoints are copied while training goes on, and from which a run resumes.
        mirror_wait: The seconds that the end of a run waits for those uploads.
    """

    priority = 'LOWEST'
    runs_last = True  # A later hook could change state that the checkpoint has already taken.

    def __init__(
        self,
        iter_period: PositiveInt | None = None,
        epoch_period: PositiveInt | None = None,
        max_num_checkpoints: PositiveInt | None = None,
        best_metric: str | None = 'loss',
        best_mode: Literal['min', 'max'] | None = None,
        background: bool = False,
        tuned_only: bool = False,
        mirror: str | None = None,
        mirror_wait: _Seconds = _MIRROR_WAIT,
    ) -> None:
        if mirror is not None:
            _check_mirror(mirror)
        elif mirror_wait != _MIRROR_WAIT:
            raise ConfigError('mirror_wait', 'has no effect without mirror.')
        if best_mode and not best_metric:
            raise ConfigError('best_mode', 'has no effect without best_metric.')
        self._iter_period, self._epoch_period = iter_period, epoch_period
        self._keep = max_num_checkpoints
        self._mirror = mirror and mirror.rstrip('/')
        self._mirror_wait = mirror_wait
        self._best = BestMetric(best_metric, best_mode, 'best_mode') if best_metric else None
        self._background = background
        self._tuned_only = tuned_only
        self._is_best = self._save_follows = self._awaits_evaluation = False

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._store = CheckpointStore(runner.work_dir / 'checkpoints', self._keep)
        if self._best and (self._best.metric, self._best.mode) != ('loss', 'min'):
            self._best.check(runner, 'checkpoint_config.best_metric')
        elif self._best and _lacks_validation_loss(runner):
            runner.logger.info('There is no validation loss, so checkpoints/best needs a best_metric.')
            self._best = None
        for hook in runner.hooks:
            _check_state_of(hook)

    def before_train(self, runner: Runner) -> None:
        found = [(self._store.directory / name).exists() for name in ('best', f'iter_{runner.iter}')]
        has_best, has_current = runner.world.gather(found)[0]  # A network file system may lag on some ranks.
        if self._best and not has_best:
            self._best.best = None  # That checkpoint lies in another work directory, or was set aside.
        # A resume from `best`, or from elsewhere, has no checkpoint of its own number yet.
        self._saved = runner.iter if has_current or not runner.iter else None
        self._save_follows = self._awaits_evaluation = runner.evaluation_failed and bool(runner.evaluator)
        if self._mirror:
            self._start_mirror(runner, self._mirror)

    def _start_mirror(self, runner: Runner, url: str) -> None:
        uploader = Uploader(runner.work_dir, url) if runner.rank == 0 else None
        # The wait comes after every hook's after_train, while the log is still open.
        runner.resources.callback(_finish_mirror, runner, uploader, self._mirror_wait)
        if uploader:
            self._store.on_saved = lambda: uploader.notify(self._store.keep)
            uploader.notify(self._keep)  # The run that is resumed may have ended in an outage.

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        self._store.poll()

    def after_backward(self, runner: Runner) -> None:
        self._save_follows = True

    def after_val(self, runner: Runner) -> None:
        # The weights that a hook evaluates before an update are gone by the time of the next save.
        if self._best and self._save_follows and self._best.update(runner.val_metrics[self._best.metric]):
            self._is_best = True
        if self._awaits_evaluation:  # The checkpoint that was resumed lacks what the hooks have just learnt.
            self._awaits_evaluation = False
            self._saved = None
            self._save(runner, due=True)

    def after_train_iter(self, runner: Runner) -> None:
        if not runner.at_epoch_boundary:  # There the save waits until the other hooks have closed the epoch.
            self._save(runner, runner.every(self._iter_period))

    def after_train_epoch(self, runner: Runner) -> None:
        self._save(runner, runner.every(self._iter_period) or runner.epoch % (self._epoch_period or 1) == 0)

    def after_train(self, runner: Runner) -> None:
        if runner.can_save:
            self._save(runner, due=True)
        if runner.ranks_in_step:
            self._store.wait()

    def _save(self, runner: Runner, due: bool) -> None:
        self._save_follows = False
        stopping = runner.should_stop() or runner.iter >= runner.total_iters or runner.error is not None
        periodic = (due or stopping) and self._saved != runner.iter
        if not (periodic or self._is_best):
            return
        best, self._is_best = self._is_best, False
        self._store.wait()
        # Weights that give non-finite values may be beyond repair, and must not push out older ones.
        self._store.keep = None if runner.failing else self._keep
        background = self._background and not stopping
        contents = capture(runner)
        if not self._tuned_only:
            contents.base = None
        self._store.save(runner.iter, contents, periodic=periodic, best=best, background=background)
        self._saved = runner.iter if periodic else self._saved
        names = [f'checkpoints/iter_{runner.iter}'] * periodic + ['checkpoints/best'] * best
        runner.logger.info(f'{"Saving" if background else "Saved"} {" and ".join(names)}.')

    def state_dict(self) -> dict[str, Any]:
        return {'goal': self._best and self._best.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best and state['goal']:
            self._best.load_state_dict(state['goal'])

    def forget_scores(self, runner: Runner, is_outdated: Callable[[str], bool]) -> None:
        if self._best and self._best.forget(is_outdated):
            runner.logger.warning(
                f'The best validation {self._best.metric} starts anew, since earlier scores are not '
                'comparable. The next evaluation replaces checkpoints/best.'
            )


def _lacks_validation_loss(runner: Runner) -> bool:
    may_lack = runner.evaluator is not None and offers(runner.model, RunsBatches)
    return may_lack and 'loss' not in runner.val_metric_names()


def _check_mirror(url: str) -> None:
    with under_key('mirror'):
        check_url(url)
    if not (is_url(url) and url.partition('://')[2].strip('/')):
        examples = 's3://bucket/run or file:///nfs/run'
        raise ConfigError('mirror', f'found {url!r}, expected a URL such as {examples}.')


def _finish_mirror(runner: Runner, uploader: Uploader | None, seconds: float) -> None:
    deadline = time.monotonic() + (seconds if isinstance(runner.error, Exception | None) else 0)

    def busy() -> bool:
        """Wait up to a second, and say whether to go on waiting."""
        left = deadline - time.monotonic()
        return uploader is not None and not uploader.wait(min(left, 1)) and left > 1

    try:
        if busy():
            runner.logger.info(f'Waiting up to {seconds:g} s for the upload of the last checkpoint.')
        # The other ranks wait too, in short collectives: a single one might outlast their timeout.
        any_rank = runner.world.max if runner.ranks_in_step else bool
        while any_rank(busy()):
            pass
    finally:
        if uploader:
            uploader.close()


def _check_state_of(hook: Hook) -> None:
    """Find now what would otherwise fail at the first save, or on resuming."""
    call = f'{hook.name}.state_dict()'
    try:
        state = hook.state_dict()
    except AttributeError as error:
        raise UserError(
            f'{call} failed: {error}. Create the state in __init__ or prepare, since a resume loads it '
            'before before_train.'
        ) from error
    if not isinstance(state, dict):
        raise UserError(f'{call} returned a {type(state).__name__}, expected a dict.')
    check_state(state, call)
