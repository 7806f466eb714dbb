"""Call a run's MMEngine hooks in MMEngine's order, and keep MMEngine's counters.

Two things differ from imoe's order. MMEngine's iteration is one micro-batch. And it validates only after
every hook has closed the iteration and the epoch, where imoe's ``EvalHook`` is one hook among the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.hooks import EMAHook

from imoe.compat.mmengine.adapters.hub import Hub
from imoe.compat.mmengine.adapters.views import RunnerView, batches_in_epoch
from imoe.data.loader import Batch
from imoe.engine import Runner
from imoe.errors import UserError

_OUTSIDE = 'A hook'  # The caller, while no stage runs.


class Dispatcher:
    """What the MMEngine hooks of one run share.

    Attributes:
        adapters: imoe's hooks, in order. Each has MMEngine's as ``wrapped``.
        iter: The micro-batches that this rank has finished, without the current one.
        epoch: The finished epochs, without the current one. It stays 0 in a run by iteration.
        caller: The method that is running, for messages.
    """

    def __init__(self, runner: Runner, adapters: list[Any]) -> None:
        self.runner = runner
        self.adapters = adapters
        self.iter = self.epoch = 0
        self.caller = _OUTSIDE
        self.is_resumed = self.is_stopping = False
        loader = runner.loader
        self.dataset_meta = getattr(loader.datasets.get(None), 'metainfo', None)
        self.max_epochs = 1
        self.max_iters = runner.total_iters * loader.accumulation
        if loader.by_epoch:
            self.max_epochs = runner.cfg.total_epochs
            self.max_iters = self.max_epochs * batches_in_epoch(loader)
        self.hub = Hub('imoe')
        self.hub.update_info_dict(
            dict(seed=runner.seed, max_epochs=self.max_epochs, max_iters=self.max_iters), resumed=False
        )
        self.hub.update_info('dataset_meta', self.dataset_meta, resumed=False)
        self.view = RunnerView(self)
        self._updates_before = 0
        self._first = 0  # ``iter`` at the start of the current update.
        self._served: dict[Any, int] = {}  # While one is open: the micro-batches that each hook has closed.
        self._val_batches: int | None = None  # Those begun, while validation runs.
        runner.resources.enter_context(self.hub.as_current())
        runner.around_val.append(self._validating)
        if runner.evaluator:
            runner.evaluator.before_batch.append(self._before_val_batch)
            runner.evaluator.after_batch.append(self._after_val_batch)
        if loader.accumulation > 1:
            runner.resources.enter_context(runner.optimizer.register_step_pre_hook(self._before_step))
        self.count_from_runner()

    def call(self, adapter: Any, stage: str, **arguments: Any) -> None:
        method = getattr(adapter.wrapped, stage, None)
        if method is None:
            return
        groups = self.runner.optimizer.param_groups
        before = [group['lr'] for group in groups]
        outer, self.caller = self.caller, f'{type(adapter).__name__}.{stage}'
        method(self.view, **arguments)
        is_kept = not self.runner.cfg.get('lr_config') or (stage == 'before_train_iter' and adapter.sets_lr)
        if not is_kept and before != [group['lr'] for group in groups][: len(before)]:
            raise UserError(
                f'{self.caller} changes a learning rate, which the LR scheduler sets before each update. '
                'Change it in before_train_iter, at the priority HIGH or later, or use no scheduler.'
            )
        self.caller = outer

    def call_all(self, stage: str, **arguments: Any) -> None:
        for adapter in self.adapters:
            self.call(adapter, stage, **arguments)

    def count_from_runner(self) -> None:
        """Set the counters, between two updates."""
        runner, loader = self.runner, self.runner.loader
        if not loader.by_epoch:
            self._count(runner.iter * loader.accumulation)
            return
        self.epoch, offset = divmod(runner.position, loader.size)
        batches = offset * loader.accumulation // loader.global_batch_size
        self._count(self.epoch * batches_in_epoch(loader) + batches)

    def before_update(self, adapter: Any) -> None:
        if adapter is self.adapters[0]:
            self._first = self.iter
            self._updates_before = self.runner.iter
            self._served = dict.fromkeys(self.adapters, 0)
        for index, batch in enumerate(self.runner.micro_batches):
            self._count(self._first + index)
            self.call(adapter, 'before_train_iter', batch_idx=self._batch_index(), data_batch=batch.data)

    def after_update(self, adapter: Any) -> None:
        """The last hook's call also closes the epoch, if that is over."""
        runner = self.runner
        if self._served:
            if adapter is self.adapters[0]:
                self.hub.publish('train', runner.metrics)
            self._close_batches(adapter, len(runner.micro_batches))
            if adapter is self.adapters[-1]:
                self._served = {}
                self._count(self.iter + 1)
                if runner.at_epoch_boundary:
                    self.call_all('after_train_epoch')
                    self.count_from_runner()
        runner.metrics.update(self.hub.latest['train'])
        self._stop_if_asked()

    @property
    def _by_epoch(self) -> bool:
        return self.runner.loader.by_epoch

    def _stop_if_asked(self) -> None:
        """MMEngine finishes the epoch first."""
        if self.is_stopping and not self._served and (self.runner.at_epoch_boundary or not self._by_epoch):
            self.runner.stop('a hook set train_loop.stop_training')

    def _count(self, iteration: int) -> None:
        self.iter = iteration
        self.hub.update_info_dict(dict(iter=iteration, epoch=self.epoch), resumed=False)

    def _batch_index(self) -> int:
        return self.iter - self.epoch * batches_in_epoch(self.runner.loader) if self._by_epoch else self.iter

    def _before_step(self, *_: Any) -> None:
        """All micro-batches but the last end before the optimizer steps, as an average of weights shows."""
        self.runner.step.sync()
        for adapter in self._served:
            self._close_batches(adapter, len(self.runner.micro_batches) - 1)

    def _close_batches(self, adapter: Any, count: int) -> None:
        while self._served[adapter] < count:
            index = self._served[adapter]
            self._served[adapter] += 1
            self._count(self._first + index)
            if 'after_train_iter' in adapter.stages:
                data = self.runner.micro_batches[index].data
                arguments = dict(batch_idx=self._batch_index(), data_batch=data, outputs=self._outputs())
                self.call(adapter, 'after_train_iter', **arguments)

    def _outputs(self) -> dict[str, Any]:
        """What ``train_step`` would return, as tensors on the CPU."""
        added = {'lr', 'grad_norm', *self.runner.timing, *self.hub.latest['train']}
        values = {name: value for name, value in self.runner.metrics.items() if name not in added}
        return {name: torch.tensor(value) for name, value in values.items() if isinstance(value, float)}

    @contextmanager
    def _validating(self) -> Iterator[None]:
        if self._served and self.runner.iter > self._updates_before and self.caller == _OUTSIDE:
            for adapter in self.adapters:
                self.after_update(adapter)
        self.hub.mode = 'val'
        self.call_all('before_val')
        self.call_all('before_val_epoch')
        self._val_batches = 0
        try:
            yield
        except Exception:  # The run is saved next, so the weights must be its own again.
            for adapter in self.adapters:
                if isinstance(adapter.wrapped, EMAHook):
                    self.call(adapter, 'after_val_epoch', metrics={})
            raise
        finally:
            self._val_batches = None
        metrics = self.runner.val_metrics
        self.hub.publish('val', metrics)
        self.call_all('after_val_epoch', metrics=metrics)
        self.call_all('after_val')
        metrics.update(self.hub.latest['val'])
        self.hub.latest['val'].clear()
        self.hub.mode = 'train'
        self._stop_if_asked()

    def _before_val_batch(self, batch: Batch) -> None:
        if self._val_batches is not None:  # Not in the sanity check.
            self.call_all('before_val_iter', batch_idx=self._val_batches, data_batch=batch.data)

    def _after_val_batch(self, batch: Batch, predictions: Any) -> None:
        if self._val_batches is not None:
            self.call_all(
                'after_val_iter', batch_idx=self._val_batches, data_batch=batch.data, outputs=predictions
            )
            self._val_batches += 1
