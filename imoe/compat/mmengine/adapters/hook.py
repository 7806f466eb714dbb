"""MMEngine's ``Hook``. Each gets a hook of imoe's with its name and priority.

A resume repeats the calls that changed a dataset, with the Runner's counters of that time and without data.
So each stage here works out MMEngine's counters from the Runner's.
"""

import copy
import enum
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mmengine.hooks
import torch

from imoe.compat.mmengine.adapters.building import overrides, wrapper_class
from imoe.compat.mmengine.adapters.runtime import MMEngineRuntimeHook
from imoe.compat.mmengine.adapters.views import batches_in_epoch
from imoe.compat.mmengine.adapters.visualizer import offer_visualizer
from imoe.data.snapshot import THOROUGH, Snapshot
from imoe.engine import Hook, Runner
from imoe.engine.hook import priority_number
from imoe.errors import UserError, suggest

STAGES = mmengine.hooks.Hook.stages
_NOT_THE_MODELS = ('lr', 'grad_norm', 'loss_scale')


def adapt(cls: Any) -> type:
    offer_visualizer()
    return _adapter_class(cls)


@functools.cache
def _adapter_class(cls: Any) -> type:
    if not (inspect.isclass(cls) and issubclass(cls, mmengine.hooks.Hook)):
        return cls  # One of imoe's, or something that the builder refuses.
    _check_stages(cls)
    base: type = HookAdapter
    if issubclass(cls, mmengine.hooks.EMAHook):
        base = EMAAdapter
    elif issubclass(cls, mmengine.hooks.EarlyStoppingHook):
        base = EarlyStoppingAdapter
    elif any(overrides(cls, mmengine.hooks.Hook, stage) for stage in STAGES if 'checkpoint' in stage):
        base = SavingAdapter
    priority = cls.priority  # type: ignore[attr-defined]
    return wrapper_class(cls, base, priority=priority.value if isinstance(priority, enum.Enum) else priority)


def _check_stages(cls: type) -> None:
    """Refuse a method that would never run."""
    methods = dict(inspect.getmembers(cls, inspect.isfunction))
    called = {name for method in methods.values() for name in method.__code__.co_names}
    for name in methods:
        if name.startswith(('before_', 'after_')) and name not in STAGES and name not in called:
            raise UserError(
                f'{cls.__name__}.{name} is no stage, and would never run. {suggest(name, STAGES)}'
            )
    own = [stage for stage in STAGES if overrides(cls, mmengine.hooks.Hook, stage)]
    for stage in own:
        if 'test' in stage and not any('val' in other for other in own):
            raise UserError(
                f'{cls.__name__}.{stage} would never run, since `imoe test` calls no hooks. '
                f'Use {stage.replace("test", "val")}, or `imoe test --out` for the predictions.'
            )


class HookAdapter(Hook):
    """Passes each stage on to ``wrapped``. Those that need all hooks to be ready are called by the last."""

    wrapped: Any
    _attribute_changes = 0

    @functools.cached_property
    def stages(self) -> set[str]:
        return set(self.wrapped.get_triggered_stages())

    @property
    def sets_lr(self) -> bool:
        """Whether it follows the LR scheduler, so that its change to a learning rate holds."""
        return priority_number(self.priority) >= priority_number('HIGH')

    def training_hooks(self) -> list[Hook]:
        return [MMEngineRuntimeHook()]

    def prepare(self, runner: Runner) -> None:
        self.run = next(hook for hook in runner.hooks if isinstance(hook, MMEngineRuntimeHook))
        if not self.run.adapters:
            self.run.adapters += [hook for hook in runner.hooks if isinstance(hook, HookAdapter)]
        self.wrapped.priority = self.priority
        self._call('before_run')

    def before_train(self, runner: Runner) -> None:
        self.run.count()
        self._call('before_train')
        is_inside_epoch = not runner.at_epoch_boundary and runner.iter < runner.total_iters
        if is_inside_epoch and self is self.run.adapters[-1]:
            for adapter in self.run.adapters:
                adapter.reopen_epoch()
            runner.model.train()

    def reopen_epoch(self) -> None:
        """MMEngine begins an epoch in every process: also on resuming, and in a run by iteration.

        A call that changed the data is left to imoe, which restores its effect.
        """
        if self.name not in self.run.changed_data:
            self._call('before_train_epoch')

    def before_train_epoch(self, runner: Runner) -> None:
        self.run.count()
        if 'before_train_epoch' in self.stages:
            data = Snapshot(runner.loader.datasets, THOROUGH, {id(runner.model): 'the model'})
            self._call('before_train_epoch')
            self._note_changed_attributes()  # It may have set attributes of the model too.
            self.run.changed_data.discard(self.name)
            if list(data.changes()):
                self.run.changed_data.add(self.name)
        if self is self.run.adapters[-1]:
            runner.model.train()  # As in MMEngine, where a hook's eval() does not outlast this stage.

    def before_train_iter(self, runner: Runner) -> None:
        if 'before_train_iter' in self.stages:
            for ahead, data in enumerate(self._batches(is_done=False)):
                self._call('before_train_iter', batch_idx=self.run.count(ahead), data_batch=data)

    def close_all_but_last_iter(self, runner: Runner) -> None:
        self._close_iters(self._batches(is_done=False)[:-1], 0)

    def after_train_iter(self, runner: Runner) -> None:
        if 'after_train_iter' in self.stages:
            batches = self._batches(is_done=True)
            self._close_iters(batches, -len(batches))
            self.run.pass_on()

    def after_train_epoch(self, runner: Runner) -> None:
        run = self.run
        if self in run.closed_epoch:
            return
        if run.closed:  # Otherwise a resume repeats the call.
            run.closed_epoch.add(self)
        run.count()
        run.epoch -= 1
        self._call('after_train_epoch')
        run.pass_on()

    def close_val_epoch(self, runner: Runner) -> None:
        if not self.run.closed:
            self.run.count()
        self._call('after_val_epoch', metrics=runner.val_metrics)

    def close_val(self, runner: Runner) -> None:
        if not self.run.closed:
            self.run.count()
        self._call('after_val')

    def abandon_validation(self) -> None:
        """Validation has failed after ``before_val_epoch``."""

    def after_train(self, runner: Runner) -> None:
        if runner.error or runner.stop_signal:  # MMEngine calls these only when training is complete.
            return
        self.run.count()
        if self is self.run.adapters[0] and not runner.loader.by_epoch:
            self.run.call_all('after_train_epoch')
        self._call('after_train')
        if self is self.run.adapters[-1]:
            self.run.call_all('after_run')

    def _call(self, stage: str, **arguments: Any) -> None:
        before = dict(vars(self.wrapped))
        self.run.call(self, stage, **arguments)
        if _replaced(vars(self.wrapped), before):
            self._note_changed_attributes()

    def _note_changed_attributes(self) -> None:
        """A resume repeats a call that changed the data and an attribute of the hook, here of the adapter."""
        self._attribute_changes += 1

    def _batches(self, is_done: bool) -> list[Any]:
        """The update's micro-batches, or None for each if a resume repeats the call."""
        runner = self.run.runner
        if runner.micro_batches:
            return [batch.data for batch in runner.micro_batches]
        count = runner.loader.accumulation
        if runner.loader.by_epoch:  # Its last update may be shorter.
            first = self.run.count(-is_done) // count * count
            count = min(count, batches_in_epoch(runner.loader) - first)
        return [None] * count

    def _close_iters(self, batches: list[Any], first: int) -> None:
        run = self.run
        logged = run.update_metrics or run.runner.metrics
        values = {name: value for name, value in logged.items() if name not in _NOT_THE_MODELS}
        for index in range(run.closed.get(self, 0), len(batches)):
            if self in run.closed:
                run.closed[self] += 1
            outputs = {name: torch.tensor(value) for name, value in values.items() if type(value) is float}
            position = run.count(first + index)
            self._call('after_train_iter', batch_idx=position, data_batch=batches[index], outputs=outputs)


def _replaced(changed: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changed.items() if value is not original.get(name)}


class SavingAdapter(HookAdapter):
    """Its state is what ``before_save_checkpoint`` adds to a checkpoint, and the weights that it replaces."""

    _has_begun = False
    _weights_key = 'weights'

    def prepare(self, runner: Runner) -> None:
        self._unloaded: dict[
            str, Any
        ] = {}  # The attributes that after_load_checkpoint has set, as they were.
        super().prepare(runner)

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self._has_begun = True

    def reopen_epoch(self) -> None:
        """The saved state has counted this call already."""
        loaded = {
            name: copy.copy(value) for name, value in vars(self.wrapped).items() if name in self._unloaded
        }
        super().reopen_epoch()
        if self.run.runner.loader.by_epoch:
            vars(self.wrapped).update(loaded)

    def state_dict(self) -> dict[str, Any]:
        if not self._has_begun:  # imoe asks beforehand, to check the state, but the hook expects a save.
            return {}
        runner = self.run.runner
        self.run.count()
        weights = runner.model.state_dict()
        meta = dict(epoch=self.run.epoch, iter=self.run.iter, seed=runner.seed)
        checkpoint: dict[str, Any] = {'meta': meta, 'state_dict': dict(weights)}
        self._call('before_save_checkpoint', checkpoint=checkpoint)
        return {
            self._weights_key: _replaced(checkpoint.pop('state_dict', {}), weights),
            'checkpoint': checkpoint,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:  # A resume goes back to the first state, to repeat calls.
            vars(self.wrapped).update(self._unloaded)
            return
        model = self.run.runner.model
        self.run.count()
        weights = model.state_dict()
        checkpoint = state['checkpoint'] | {'state_dict': {**weights, **state[self._weights_key]}}
        before = dict(vars(self.wrapped))
        self._call('after_load_checkpoint', checkpoint=checkpoint)
        self._unloaded = {name: before.get(name) for name in _replaced(vars(self.wrapped), before)}
        if replaced := _replaced(checkpoint['state_dict'], weights):
            model.load_state_dict(replaced, strict=False)


class EMAAdapter(SavingAdapter):
    """``EMAHook`` puts its average in the place of a checkpoint's weights, so ``imoe test`` uses those."""

    _weights_key = 'averages'

    @property
    def evaluate(self) -> bool:
        return getattr(self.wrapped, 'evaluate_on_ema', True)

    def prepare(self, runner: Runner) -> None:
        if runner.world.size > 1 and runner.world.layout.is_sharded:
            raise UserError(
                f"custom_hooks: MMEngine's {self.name} copies the model, which this parallel layout shards. "
                "Use imoe's own EMAHook."
            )
        super().prepare(runner)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self.wrapped._swap_ema_parameters()
        try:
            yield
        finally:
            self.wrapped._swap_ema_parameters()

    def abandon_validation(self) -> None:
        if self.evaluate:
            self.wrapped._swap_ema_parameters()


class EarlyStoppingAdapter(SavingAdapter):
    """MMEngine forgets these two numbers on resuming."""

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and state | {'best': self.wrapped.best_score, 'waited': self.wrapped.wait_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state:
            self.wrapped.best_score = state['best']
            self.wrapped.wait_count = state['waited']
