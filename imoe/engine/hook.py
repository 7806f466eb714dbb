"""The base class of hooks, and the order in which they run."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from imoe.errors import ConfigError, UserError, suggest
from imoe.protocols import ignores_weights

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

Method = TypeVar('Method', bound=Callable[..., None])

PRIORITIES = dict(
    HIGHEST=0,
    VERY_HIGH=10,
    HIGH=30,
    ABOVE_NORMAL=40,
    NORMAL=50,
    BELOW_NORMAL=60,
    LOW=70,
    VERY_LOW=90,
    LOWEST=100,
)
# iMIX's levels, each with the priority that stands at the same place.
LEVELS = dict(HIGHEST=0, HIGHER=10, HIGH=30, NORMAL=50, LOW=70, LOWER=90, LOWEST=100)


class Hook:
    """Code that the Runner calls at fixed points. Override the stages that you need::

        before_train
        for each epoch:                 the epoch stages run only when training by epoch
            before_train_epoch
            for each iteration:
                before_train_iter       learning rates are set, gradients cleared
                (forward and backward over the micro-batches)
                after_backward          the optimizer steps
                (runner.iter += 1)
                after_train_iter        EMA, evaluation (then after_val), loggers, checkpoint
            after_train_epoch
        after_train                     also after an exception, which is then in runner.error

    Attributes:
        priority: A name from HIGHEST to LOWEST, or a number from 0 to 100. Lower numbers run first.
        name: The key of its state in a checkpoint. By default the class's name, numbered if it recurs.
        per_rank: Whether its state differs between ranks. If not, rank 0's is saved and given to all.
        runs_last: Whether it follows the hooks without this, whatever their priority. In ``after_train`` it
            precedes them, before any has released its state.
        watched: Whether the Runner looks for what it changes in the datasets and in which weights are frozen.
            False spares a hook that changes neither the time for that. A subclass does not inherit it.
    """

    priority: str | float = 'NORMAL'
    name: str = ''
    per_rank: bool = False
    runs_last: bool = False
    watched: bool = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.watched = vars(cls).get('watched', True)

    @ignores_weights
    def prepare(self, runner: 'Runner') -> None:
        """Called once, before saved state is loaded: the place to allocate state and check the setup."""

    def before_train(self, runner: 'Runner') -> None:
        """Also called on resuming, after ``load_state_dict``: do not reset saved state here."""

    def before_train_epoch(self, runner: 'Runner') -> None:
        """Called once per epoch: not again on resuming in the middle of one."""

    def before_train_iter(self, runner: 'Runner') -> None:
        """``runner.micro_batches`` holds the data of the coming update."""

    def after_backward(self, runner: 'Runner') -> None:
        """To see gradients before they are unscaled, clipped and applied, use the priority VERY_HIGH."""

    def after_train_iter(self, runner: 'Runner') -> None:
        """``runner.iter`` counts this update. What a hook above LOW adds to ``runner.metrics`` is logged."""

    def after_val(self, runner: 'Runner') -> None:
        """``runner.val_metrics`` holds the result."""

    def after_train_epoch(self, runner: 'Runner') -> None:
        """``runner.epoch`` already counts this epoch."""

    def after_train(self, runner: 'Runner') -> None:
        """The place to release resources. Unless the run failed, its last checkpoint is on the disk."""

    def state_dict(self) -> dict[str, Any]:
        """What an exact resume needs: tensors, arrays, numbers and strings, in dicts, lists and tuples."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` gave."""

    def forget_scores(self, runner: 'Runner', is_outdated: Callable[[str], bool]) -> None:
        """On resuming: drop the earlier values of each validation metric whose name ``is_outdated``."""

    def undo_update(self, runner: 'Runner') -> None:
        """Memory ran out in forward or backward: restore what they changed, since a last save follows."""


STAGES = tuple(name for name in vars(Hook) if name.startswith(('before_', 'after_')))


def is_repeatable(hook: object, name: Any) -> bool:
    """Whether a checkpoint may name this method: a stage of the loop, or a public one that is like them."""
    if name in STAGES:
        return name not in ('before_train', 'after_train')
    if not isinstance(name, str) or name.startswith('_') or hasattr(Hook, name):
        return False
    method = inspect.getattr_static(type(hook), name, None)
    return inspect.isfunction(method) and list(inspect.signature(method).parameters)[1:] == ['runner']


def defers_sync(after_backward: Method) -> Method:
    """Mark an ``after_backward`` that needs none of the update's values before it calls ``step.sync()``."""
    vars(after_backward)['defers_sync'] = True  # On the method, so that an override does not inherit it.
    return after_backward


def idempotent(before_train_iter: Method) -> Method:
    """Mark a ``before_train_iter`` that may run again for the same update, as after an out-of-memory save."""
    vars(before_train_iter)['idempotent'] = True
    return before_train_iter


def priority_number(priority: Any) -> float:
    """The number of an MMEngine priority."""
    return _number(priority, 'priority', PRIORITIES, 100)


def level_to_priority(level: Any) -> float:
    """The priority of an iMIX level: one of its names, or a number from 0 to 60."""
    number = _number(level, 'level', LEVELS, 60)
    if isinstance(level, str):
        return number
    return float(np.interp(number, range(0, 61, 10), list(LEVELS.values())))


def check_hook_class(cls: Any) -> None:
    """Refuse a class with a stage that would never run, a bad priority, or state that it cannot load."""
    if not (inspect.isclass(cls) and issubclass(cls, Hook)):
        raise UserError(f'{getattr(cls, "__name__", cls)} must be a subclass of imoe.engine.Hook.')
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name in STAGES:
            try:
                inspect.signature(method).bind('self', 'runner')
            except TypeError:
                raise UserError(f'{cls.__name__}.{name} must take (self, runner).') from None
        elif name.startswith(('before_', 'after_')):
            raise UserError(
                f'{cls.__name__}.{name} is no stage, and would never run. {suggest(name, STAGES)}'
            )
    try:
        priority_number(cls.priority)
    except ConfigError as error:
        raise UserError(f'{cls.__name__}.{error}') from None
    if cls.state_dict is not Hook.state_dict and cls.load_state_dict is Hook.load_state_dict:
        raise UserError(
            f'{cls.__name__} has state_dict but no load_state_dict: a resume would lose its state.'
        )


def arrange(hooks: Iterable[Hook]) -> list[Hook]:
    """Check the hooks, give each its own name, and sort them. Equal priorities keep their order."""
    hooks = list(hooks)
    seen: Counter[str] = Counter()
    for hook in hooks:
        check_hook_class(type(hook))
        name = hook.name or type(hook).__name__
        seen[name] += 1
        hook.name = name if seen[name] == 1 else f'{name}#{seen[name]}'
    return sorted(hooks, key=lambda hook: (hook.runs_last, priority_number(hook.priority)))


def _number(value: Any, key: str, names: dict[str, int], limit: int) -> float:
    if isinstance(value, str) and value.upper() in names:
        return names[value.upper()]
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= limit:
        return value
    raise ConfigError(
        key, f'found {value!r}, expected a number from 0 to {limit}, or one of {", ".join(names)}.'
    )
