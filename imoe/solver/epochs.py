"""How long a run and its epochs are, for LR schedulers that count in epochs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from imoe.arguments import Number, check_value, join_keys
from imoe.errors import ConfigError

# The arguments of imoe's and torch's LR schedulers that count steps.
LENGTHS = (
    'max_iters',
    'max_steps',
    'max_update',
    'num_training_steps',
    't_total',
    'T_max',
    'total_iters',
    'total_steps',
)
WARMUPS = ('num_warmup_steps', 'warmup_iterations', 'warmup_iters', 'warmup_steps', 'warmup_updates')
_PERIODS = ('hold_steps', 'num_decay_steps', 'step_size', 'step_size_down', 'step_size_up', 'T_0')
_MILESTONES = ('lr_steps', 'milestones')
_COUNTS = (*LENGTHS, *WARMUPS, *_PERIODS, *_MILESTONES)


class UnknownEpoch(RuntimeError):
    """An LR scheduler counts in epochs, but there is no data to give their length, as in a dry run."""


@dataclass(frozen=True)
class Timeline:
    """A run's length in the steps of its LR scheduler.

    Attributes:
        epoch_steps: The steps in an epoch, or 0 if that is unknown.
        stride: The steps in an update.
        epochs: The length of a run that goes by epoch, or else None.
        epoch_batches: An epoch's samples divided by a step's. Unlike ``epoch_steps``, it is never rounded to
            whole updates.
    """

    steps: int
    epoch_steps: float = 0
    stride: int = 1
    epochs: int | None = None
    epoch_batches: float = 0

    def require_epoch(self, key: str) -> float:
        """The steps in an epoch, which the config key ``key`` needs."""
        if not self.epoch_steps:
            raise UnknownEpoch(f'{key} needs the number of updates in an epoch, which was not given.')
        return self.epoch_steps

    def length_in_epochs(self, key: str) -> int:
        """An epoch that the run only begins counts too."""
        return self.epochs or math.ceil(self.steps / self.require_epoch(key))


def epochs_to_steps(cfg: Mapping[str, Any], epoch_steps: float, key: str) -> dict[str, Any]:
    """``cfg`` and the schedulers in it, with each count multiplied by ``epoch_steps`` and rounded."""

    def convert(epochs: Any, name: str) -> int:
        check_value(epochs, Number, join_keys(key, name))
        if math.isinf(epochs):
            raise ConfigError(join_keys(key, name), f'found {epochs}, expected a finite number of epochs.')
        if epochs <= 0:  # 0 and -1 stand for none.
            return math.floor(epochs)
        return max(1, round(epochs * epoch_steps))

    converted = dict(cfg)
    for name, value in cfg.items():
        if name == 'schedulers':
            check_value(value, list[dict], join_keys(key, name))
            converted[name] = [
                epochs_to_steps(member, epoch_steps, join_keys(key, f'{name}[{index}]'))
                for index, member in enumerate(value)
            ]
        elif name in _MILESTONES and isinstance(value, list | tuple):
            converted[name] = [convert(epochs, name) for epochs in value]
        elif name in _COUNTS and value is not None:
            converted[name] = convert(value, name)
    return converted


def has_counts(names: Mapping[str, Any]) -> bool:
    """Whether a scheduler with these arguments has any that ``epochs_to_steps`` converts."""
    return any(name in names for name in (*_COUNTS, 'schedulers'))
