"""MMEngine's ``Hook``. Each gets a hook of imoe's with its name and priority."""

import enum
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mmengine.hooks

from imoe.compat.mmengine.adapters.building import overrides, wrapper_class
from imoe.compat.mmengine.adapters.dispatch import Dispatcher
from imoe.engine import Hook, Runner, idempotent
from imoe.engine.hook import priority_number
from imoe.errors import UserError, suggest
from imoe.protocols import ignores_weights

STAGES = mmengine.hooks.Hook.stages


class MessageHubHook(mmengine.hooks.Hook):
    """Does nothing, but with any MMEngine hook a run keeps a ``MessageHub`` up to date."""

    priority = 'VERY_HIGH'


@functools.cache
def adapt(cls: Any) -> type:
    if not (inspect.isclass(cls) and issubclass(cls, mmengine.hooks.Hook)):
        return cls  # One of imoe's, or something that the builder refuses.
    _check_stages(cls)
    base: type = HookAdapter
    if cls is MessageHubHook:
        base = _Harmless
    elif issubclass(cls, mmengine.hooks.EMAHook):
        base = EMAAdapter
    elif issubclass(cls, mmengine.hooks.EarlyStoppingHook):
        base = EarlyStoppingAdapter
    priority = cls.priority.value if isinstance(cls.priority, enum.Enum) else cls.priority
    return wrapper_class(cls, base, priority=priority)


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
    """Passes each stage on. Those that need all hooks to be ready are called by the last one."""

    wrapped: Any
    run: Dispatcher
    _has_begun = False

    @functools.cached_property
    def stages(self) -> set[str]:
        return set(self.wrapped.get_triggered_stages())

    @property
    def sets_lr(self) -> bool:
        """Whether it follows the LR scheduler, so that its change to a learning rate holds."""
        return priority_number(self.priority) >= priority_number('HIGH')

    def prepare(self, runner: Runner) -> None:
        adapters = [hook for hook in runner.hooks if isinstance(hook, HookAdapter)]
        self.run = Dispatcher(runner, adapters) if self is adapters[0] else adapters[0].run
        self.wrapped.priority = self.priority
        self.run.call(self, 'before_run')

    def before_train(self, runner: Runner) -> None:
        self.run.is_resumed = runner.iter > 0
        self.run.count_from_runner()
        self.run.call(self, 'before_train')
        self._has_begun = True
        # MMEngine begins an epoch in every process, also on resuming and in a run by iteration.
        if (
            self is self.run.adapters[-1]
            and not runner.at_epoch_boundary
            and runner.iter < runner.total_iters
        ):
            for adapter in self.run.adapters:
                adapter.before_train_epoch(runner)

    def before_train_epoch(self, runner: Runner) -> None:
        self.run.call(self, 'before_train_epoch')
        if self is self.run.adapters[-1]:
            runner.model.train()  # As in MMEngine, where a hook's eval() does not outlast this stage.

    def before_train_iter(self, runner: Runner) -> None:
        self.run.before_update(self)

    def after_train_iter(self, runner: Runner) -> None:
        self.run.after_update(self)

    def after_train(self, runner: Runner) -> None:
        if runner.error or runner.stop_signal:  # MMEngine calls these only when training is complete.
            return
        if self is self.run.adapters[0] and not runner.loader.by_epoch:
            self.run.call_all('after_train_epoch')
        self.run.call(self, 'after_train')
        if self is self.run.adapters[-1]:
            self.run.call_all('after_run')

    def state_dict(self) -> dict[str, Any]:
        """What ``before_save_checkpoint`` adds, and the weights that it replaces."""
        if not self._has_begun:  # imoe asks beforehand, to check the state, but the hook expects a save.
            return {}
        state: dict[str, Any] = {'hub': self.run.hub.saved()} if self is self.run.adapters[0] else {}
        if self.stages & {'before_save_checkpoint', 'after_load_checkpoint'}:
            weights = self.run.runner.model.state_dict()
            meta = dict(epoch=self.run.epoch, iter=self.run.iter, seed=self.run.runner.seed)
            checkpoint: dict[str, Any] = {'meta': meta, 'state_dict': dict(weights)}
            self.run.call(self, 'before_save_checkpoint', checkpoint=checkpoint)
            state['weights'] = _replaced(checkpoint.pop('state_dict', {}), weights)
            state['checkpoint'] = checkpoint
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run.is_resumed = True
        self.run.count_from_runner()
        if 'hub' in state:
            self.run.hub.restore(state['hub'])
        if 'checkpoint' in state:
            model = self.run.runner.model
            weights = model.state_dict()
            checkpoint = state['checkpoint'] | {'state_dict': {**weights, **state['weights']}}
            self.run.call(self, 'after_load_checkpoint', checkpoint=checkpoint)
            model.load_state_dict(_replaced(checkpoint['state_dict'], weights), strict=False)


def _replaced(changed: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changed.items() if value is not original.get(name)}


class _Harmless(HookAdapter):
    """A model's hook must not cost the run its faster start, or its save when memory runs out."""

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        super().prepare(runner)

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        super().before_train_iter(runner)


class EMAAdapter(HookAdapter):
    """``EMAHook`` puts its average in the place of a checkpoint's weights, so ``imoe test`` uses those."""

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

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if state:
            state['averages'] = state.pop('weights')
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state | {'weights': state['averages']})


class EarlyStoppingAdapter(HookAdapter):
    """MMEngine forgets these two numbers on resuming."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {'best': self.wrapped.best_score, 'waited': self.wrapped.wait_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.wrapped.best_score = state['best']
        self.wrapped.wait_count = state['waited']
