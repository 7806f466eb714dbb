"""The training loop."""

import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import Tensor
from torch.optim import Optimizer

from imoe.data.loader import Batch, BatchSource
from imoe.engine.evaluator import Evaluator
from imoe.engine.executor import Executor
from imoe.engine.history import History
from imoe.engine.hook import STAGES, Hook, arrange
from imoe.engine.metrics import ROUTING_METRICS, ExpertLoad, PendingMetrics, routing_metrics
from imoe.engine.prefetch import Prefetcher
from imoe.errors import RunError, UserError
from imoe.logs import logger
from imoe.memory import ADVICE_FOR_UPDATES, OutOfMemory, explaining_memory
from imoe.parallel.reducer import HostReducer
from imoe.seeding import derive_seed, seed_all
from imoe.signals import catching_signals
from imoe.tensors import download


class Runner:
    """Owns time: it fetches data, has the executor run it, and calls the hooks, which do all the rest.

    ``imoe.builder.build_runner`` makes one from a config.

    Attributes:
        model: The model, without any wrapper.
        iter: Updates done, skipped ones included.
        position: The place in the stream of samples at which the next update starts. With tasks, the sum.
        samples: How many the current update has, over all ranks.
        micro_batches: This rank's data for the current update, on the CPU.
        routing: The current update's load in each token-routed layer.
        timing: Recent speed and memory.
        val_metrics: The result of the latest evaluation.
        loss_scale: What the loss is multiplied by before backward.
        skipped: Whether the current update was skipped, since its loss or gradient was not finite.
        around_val: Functions that each give a context in which every evaluation runs.
        stop_signal: The signal that stopped the run, or 0.
        error: The exception that is ending the run, for ``after_train``.
        fetching: Whether data is being read. In ``after_train``, that means that reading it failed.
        resources: Closed when training ends. Close it yourself to free the work directory without training.
    """

    def __init__(
        self,
        executor: Executor,
        optimizer: Optimizer,
        loader: BatchSource,
        hooks: Iterable[Hook],
        *,
        total_iters: int,
        work_dir: Path,
        evaluator: Evaluator | None = None,
        seed: int = 0,
        cfg: Config | None = None,
    ) -> None:
        self.executor, self.optimizer, self.loader, self.evaluator = executor, optimizer, loader, evaluator
        self.model, self.world = executor.model, executor.world
        self.total_iters, self.work_dir, self.seed, self.cfg = total_iters, work_dir, seed, cfg or Config()
        self.logger = logger
        self.iter = self.position = self.samples = self.stop_signal = 0
        self.micro_batches: Sequence[Batch] = []
        self._metrics: dict[str, Any] = {}
        self._loads: dict[str, ExpertLoad] = {}  # Those that ``_metrics`` does not show yet.
        self._pending: PendingMetrics | None = None
        self._reducer = HostReducer(self.world)
        self.routing: dict[str, ExpertLoad] = {}
        self._usage: Mapping[Any, dict[str, Any]] = {}  # As in ``StepMetrics``.
        self._failed = False  # Whether the update was skipped, other than for a routine overflow.
        self.timing: dict[str, float] = {}
        self.val_metrics: dict[str, float] = {}
        self.loss_scale, self.data_time, self.skipped = 1.0, 0.0, False
        self.around_val: list[Callable[[], AbstractContextManager]] = []
        self.error: BaseException | None = None
        self.resources = ExitStack()
        self._stop: tuple[str, bool] | None = None
        self._how_to_resume = '--resume'
        self._history = History()
        self._training_arrays: str | None = None  # Their fingerprint, as they were at the start.
        self._after_first_update: list[Callable[[], object]] = []
        self._learning_rate: float | None = None  # Of the latest update.
        self._evaluation_failed = False  # Whether this iteration was saved without its evaluation.
        self._failure: Exception | None = None  # What ``train`` raises once that checkpoint is written.
        self._update_abandoned = False  # Whether memory ran out before the update had changed anything.
        self.hooks = arrange(hooks)
        self._calls = {
            stage: [
                getattr(h, stage) for h in self.hooks if getattr(type(h), stage) is not getattr(Hook, stage)
            ]
            for stage in STAGES
        }
        # The last save comes first, before any hook releases the state that it must hold.
        self._calls['after_train'].sort(key=lambda method: not hasattr(method.__self__, '_runs_last'))
        # Unless another hook comes first, the logged metrics share the gradient norm's device-to-host copy.
        self._hook_reads = any(hasattr(method, '_reads') for method in self._calls['after_backward'][:1])
        self.fetching = self._has_run = False
        # Built-in hooks and optimizers draw nothing, so a run with only those is spared the seeding.
        self._reseed = any(
            type(part).__module__.split('.')[0] not in ('imoe', 'torch') for part in (*self.hooks, optimizer)
        )
        for hook in self.hooks:
            hook.prepare(self)

    def train(self) -> None:
        """Train until ``total_iters`` updates are done, a hook calls ``stop``, or a signal arrives."""
        if self._has_run:  # Its claim on the work directory has ended, and its hooks are closed.
            raise UserError('A Runner trains once. To go on, use build_runner(config, resume=True).')
        self._has_run = True
        remaining = self.total_iters - self.iter
        updates = Prefetcher(self.loader, self.position, remaining, self.executor.uploads, self.world)
        with self.resources, catching_signals(self._on_signal), closing(updates):
            try:
                with explaining_memory('model', 'in an update', ADVICE_FOR_UPDATES):
                    self._loop(updates)
            except BaseException as error:
                self.error = error
                raise
            finally:
                self._finish()

    def _loop(self, updates: Prefetcher) -> None:
        self.model.train()
        self._call('before_train')
        if self._evaluation_failed and self.evaluator:
            self._evaluation_failed = False
            self.evaluate()
        if self.evaluator and self.iter < self.total_iters:
            self.evaluator.sanity_check(self.executor)
        while self.iter < self.total_iters and not self.should_stop():
            if self.at_epoch_boundary:
                self._call('before_train_epoch')
            self._iterate(updates)
            if self.at_epoch_boundary:
                self._call('after_train_epoch')
        self._report_stop()

    def _iterate(self, updates: Prefetcher) -> None:
        started, self.fetching = time.perf_counter(), True
        self.micro_batches, self.samples, end = next(updates)
        self.data_time, self.fetching, self.metrics = time.perf_counter() - started, False, {}
        self._call('before_train_iter')
        seed = derive_seed(self.seed, 'forward', self.iter)
        try:
            self._pending = self.executor.forward_backward(self.micro_batches, self.loss_scale, seed)
        except OutOfMemory:
            updates.put_back()
            self._update_abandoned = True
            raise
        self.data_time += updates.read_ahead()
        if not self._hook_reads:
            self._read()
        self._call('after_backward')
        self.iter, self.position = self.iter + 1, end
        self._learning_rate, self._evaluation_failed = self._metrics.get('lr'), False
        while self._after_first_update:
            self._after_first_update.pop(0)()
        self._call('after_train_iter', reseed=False)

    def evaluate(self) -> dict[str, float]:
        """Evaluate on the validation data, then call ``after_val``. All ranks must call it."""
        if self.evaluator is None:
            raise UserError('val_data: is required for evaluation.')
        with ExitStack() as stack:
            for context in self.around_val:
                stack.enter_context(context())
            self.val_metrics = self.evaluator(self.executor)
        self._call('after_val', reseed=False)
        return self.val_metrics

    def stop(self, reason: str = 'a hook asked for it', failed: bool = False) -> None:
        """End the run after this update, with a checkpoint. One rank's call stops all.

        With ``failed``, ``train`` then raises ``RunError``.
        """
        if self._stop is None or failed:
            self._stop = (reason, failed)

    def should_stop(self) -> bool:
        """Whether any rank wants to stop. All ranks must call it."""
        if not self.world.max(self._stop is not None):
            return False
        requests = [request for request in self.world.gather((self._stop, self.stop_signal)) if request[0]]
        self._stop, self.stop_signal = max(requests, key=lambda request: bool(request[0] and request[0][1]))
        return True

    def every(self, period: int | None) -> bool:
        """Whether the number of updates done is a multiple of ``period``."""
        return bool(period and self.iter % period == 0)

    @property
    def metrics(self) -> dict[str, Any]:
        """The current update's values over all ranks, such as ``loss``, ``lr`` and ``grad_norm``."""
        # Those of the routing are worked out on demand. Built-in hooks that need none use ``_metrics``.
        if self._loads:
            self._metrics.update(routing_metrics(self._loads))
            self._loads = {}
        return self._metrics

    @metrics.setter
    def metrics(self, values: dict[str, Any]) -> None:
        self._metrics, self._loads = values, {}

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def epoch(self) -> int:
        """Whole passes over the training data so far."""
        return self.position // self.loader.size

    @property
    def at_epoch_boundary(self) -> bool:
        """Whether the run goes by epoch and stands between two."""
        return self.loader.by_epoch and self.position % self.loader.size == 0

    def _is_due(self, period: int | None) -> bool:
        """Whether a period ends with this update, or the run does."""
        return self.every(period) or self.iter == self.total_iters

    def _read(self, tensors: Sequence[Tensor] = ()) -> list[Any]:
        """``tensors`` summed over the ranks. An update's first call also fills the metrics. A collective."""
        pending, self._pending = self._pending, None
        if pending is None:
            return list(self._reducer.sum(dict(enumerate(download(tensors)))).values())
        (metrics, self.routing, self._usage), numbers = pending.read(self.world, tensors, self._reducer)
        self._loads = {name: load for name, load in self.routing.items() if load.tokens}
        self._metrics = metrics | self._metrics | dict.fromkeys(ROUTING_METRICS if self._loads else ())
        return numbers

    def _call(self, stage: str, reseed: bool = True) -> None:
        if reseed and self._reseed:  # Hooks then draw the same on every rank, and after a resume.
            seed_all(self.seed, stage, self.iter, device=self.world.device)
        for method in self._calls[stage]:
            method(self)

    def _on_signal(self, number: int) -> None:
        self.stop_signal = number
        self.stop(f'{signal.Signals(number).name} received; {self._how_to_resume} continues the run')

    def _report_stop(self) -> None:
        if self.should_stop() and self._stop:
            message = f'Stopped after iteration {self.iter}: {self._stop[0]}.'
            if self._stop[1]:
                self.error = self._failure or RunError(message)
            else:
                self.logger.warning(message)

    def _finish(self) -> None:
        """Every hook gets its ``after_train``, whatever another one raises. The first error is kept."""
        for method in self._calls['after_train']:
            try:
                method(self)
            except Exception as error:
                if self.error:
                    self.logger.error(f'{method.__qualname__} failed too: {error!r}')
                self.error = self.error or error
        if self.error:
            raise self.error
