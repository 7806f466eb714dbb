"""What the MMEngine hooks of a run share: MMEngine's order of stages, its counters and the ``MessageHub``.

Two things differ from imoe. MMEngine's iteration is one micro-batch. And it validates only after every hook
has closed the iteration and the epoch, where imoe's ``EvalHook`` is one hook among the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from imoe.compat.mmengine.adapters.hub import Hub
from imoe.compat.mmengine.adapters.views import RunnerView, batches_in_epoch
from imoe.data.loader import Batch
from imoe.engine import Hook, Runner, idempotent
from imoe.errors import UserError
from imoe.protocols import ignores_weights

if TYPE_CHECKING:
    from imoe.compat.mmengine.adapters.hook import HookAdapter

_OUTSIDE = 'A hook'  # The caller, while no stage runs.


class MMEngineRuntimeHook(Hook):
    """Comes with any ``BaseModel`` or MMEngine hook, and precedes all of those.

    Attributes:
        adapters: The MMEngine hooks, in order. The first of them fills it in.
        iter: The micro-batches that this rank has finished, without the current one.
        epoch: The finished epochs, without the current one. It stays 0 in a run by iteration.
        caller: The method that is running, for messages.
        closed: By hook: how many micro-batches of the latest update it has had ``after_train_iter`` for.
        closed_epoch: The hooks that have had ``after_train_epoch`` since that update.
        update_metrics: The latest update's values, without those of MMEngine hooks.
        changed_data: The names of those whose ``before_train_epoch`` has changed the data in this epoch.
    """

    priority = 'HIGHEST'
    watched = False

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self.runner = runner
        self.adapters: list[HookAdapter] = []
        self.closed: dict[HookAdapter, int] = {}
        self.closed_epoch: set[HookAdapter] = set()
        self.update_metrics: dict[str, Any] = {}
        self.changed_data: set[str] = set()
        self.caller = _OUTSIDE
        self.is_resumed = self.is_stopping = False
        self._updates_before = 0
        self._val_batches: int | None = None  # Those finished, while validation runs.
        loader = runner.loader
        self.dataset_meta = getattr(loader.datasets.get(None), 'metainfo', None)
        self.max_epochs = runner.cfg.total_epochs if loader.by_epoch else 1
        self.max_iters = runner.total_iters * loader.accumulation
        if loader.by_epoch:
            self.max_iters = self.max_epochs * batches_in_epoch(loader)
        self.hub = Hub('imoe')
        fixed = dict(max_epochs=self.max_epochs, max_iters=self.max_iters, dataset_meta=self.dataset_meta)
        self.hub.update_info_dict(fixed | {'seed': runner.seed}, resumed=False)
        self.count()
        self.view = RunnerView(self)
        self.hub.visualizer = self.view.visualizer
        runner.resources.enter_context(self.hub.as_current())
        runner.around_val.append(self._validating)
        if runner.evaluator:
            runner.evaluator.before_batch.append(self._before_val_batch)
            runner.evaluator.after_batch.append(self._after_val_batch)
        if loader.accumulation > 1:
            runner.resources.enter_context(runner.optimizer.register_step_pre_hook(self._before_step))

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        self.count()
        self._updates_before = runner.iter
        self.closed = dict.fromkeys(self.adapters, 0)
        self.closed_epoch = set()
        self.update_metrics = {}

    def after_train_iter(self, runner: Runner) -> None:
        self._publish()
        self.pass_on()

    def state_dict(self) -> dict[str, Any]:
        return {'hub': self.hub.saved(), 'stopping': self.is_stopping, 'changed_data': self.changed_data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.hub.restore(state['hub'])
        self.is_stopping = state['stopping']
        self.changed_data = state['changed_data']
        self.is_resumed = True

    def count(self, ahead: int = 0) -> int:
        """Set the counters that many micro-batches ahead of the Runner's. Returns the ``batch_idx``."""
        runner, loader = self.runner, self.runner.loader
        self.epoch = 0
        self.iter = index = runner.iter * loader.accumulation + ahead
        if loader.by_epoch:
            length = batches_in_epoch(loader)
            epochs, offset = divmod(runner.position, loader.size)
            self.iter = epochs * length + offset * loader.accumulation // loader.global_batch_size + ahead
            self.epoch, index = divmod(self.iter, length)
        self.hub.update_info_dict(dict(iter=self.iter, epoch=self.epoch), resumed=False)
        return index

    def call(self, adapter: 'HookAdapter', stage: str, **arguments: Any) -> None:
        groups = self.runner.optimizer.param_groups
        before = [group['lr'] for group in groups]
        outer = self.caller
        self.caller = f'{type(adapter).__name__}.{stage}'
        getattr(adapter.wrapped, stage)(self.view, **arguments)
        is_kept = not self.runner.cfg.get('lr_config') or (stage == 'before_train_iter' and adapter.sets_lr)
        if not is_kept and before != [group['lr'] for group in groups[: len(before)]]:
            raise UserError(
                f'{self.caller} changes a learning rate, which the LR scheduler sets before each update. '
                'Change it in before_train_iter, at the priority HIGH or later, or use no scheduler.'
            )
        self.caller = outer

    def call_all(self, stage: str, **arguments: Any) -> None:
        for adapter in self.adapters:
            if hasattr(adapter.wrapped, stage):  # A hook may call a stage of its own invention.
                self.call(adapter, stage, **arguments)

    def pass_on(self) -> None:
        """Give the Runner the scalars to log, and a wish to stop, for which MMEngine finishes the epoch."""
        runner = self.runner
        scalars = self.hub.latest['train']
        runner.metrics.update({name: scalars[name] for name in scalars if name not in self.update_metrics})
        if self.is_stopping and (runner.at_epoch_boundary or not runner.loader.by_epoch):
            runner.stop('a hook set train_loop.stop_training')

    def _publish(self) -> None:
        new = {name: value for name, value in self.runner.metrics.items() if name not in self.update_metrics}
        self.hub.publish('train', new)
        self.update_metrics |= new

    def _before_step(self, *_: Any) -> None:
        """All micro-batches but the last end before the optimizer steps, as an average of weights shows."""
        for adapter in self.adapters:
            if 'after_train_iter' in adapter.stages:
                self.runner.step.sync()
                self._publish()
                self.runner.call_hook(adapter.close_all_but_last_iter)

    def _close_update(self) -> None:
        runner = self.runner
        if not self.closed or runner.iter == self._updates_before or self.caller != _OUTSIDE:
            return
        for adapter in self.adapters:
            runner.call_hook(adapter.after_train_iter)
        if runner.at_epoch_boundary:
            for adapter in self.adapters:
                runner.call_hook(adapter.after_train_epoch)

    @contextmanager
    def _validating(self) -> Iterator[None]:
        self._close_update()
        if self.caller == _OUTSIDE:
            self.count()
        self.hub.mode = 'val'
        self.call_all('before_val')
        self.call_all('before_val_epoch')
        self._val_batches = 0
        try:
            yield
        except Exception:  # The run is saved next.
            for adapter in self.adapters:
                adapter.abandon_validation()
            raise
        finally:
            self._val_batches = None
        metrics = self.runner.val_metrics
        self.hub.publish('val', metrics)
        for adapter in self.adapters:
            self.runner.call_hook(adapter.close_val_epoch)
        for adapter in self.adapters:
            self.runner.call_hook(adapter.close_val)
        for name, value in self.hub.latest['val'].items():
            metrics.setdefault(name, value)
        self.hub.latest['val'].clear()
        self.hub.mode = 'train'
        if self.is_stopping:
            self.pass_on()

    def _before_val_batch(self, batch: Batch) -> None:
        if self._val_batches is not None:
            self.call_all('before_val_iter', batch_idx=self._val_batches, data_batch=batch.data)

    def _after_val_batch(self, batch: Batch, predictions: Any) -> None:
        if self._val_batches is not None:
            arguments = dict(batch_idx=self._val_batches, data_batch=batch.data, outputs=predictions)
            self.call_all('after_val_iter', **arguments)
            self._val_batches += 1
