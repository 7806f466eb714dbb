"""What imoe's own LR schedulers share. Each computes the learning rate directly from the step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from imoe.arguments import NonNegativeInt, satisfies
from imoe.errors import ConfigError
from imoe.solver.policies.curves import ramp

Milestones = Annotated[Sequence[NonNegativeInt], satisfies(lambda s: list(s) == sorted(s), 'ascending steps')]
Warmup = Annotated[int, satisfies(lambda n: n >= -1, 'a number of iterations, or 0 or -1 for none')]
Method = Literal['linear', 'constant']


@dataclass(eq=False)
class Policy(LRScheduler):
    """A warm-up times a decay. The fields of a subclass are the keys of its ``lr_config``."""

    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.begin()

    def begin(self, warmup: int = 0, start: float = 0, method: Method = 'linear') -> None:
        """Set the first learning rates. The factor rises from ``start`` for ``warmup`` steps, or stays."""
        self.warmup_length = max(0, warmup)
        self.start, self.method = start, method
        super().__init__(self.optimizer)

    def decay(self, step: int) -> float:
        return 1.0

    def factor(self, step: int) -> float:
        held = self.method == 'constant' and step < self.warmup_length
        return (self.start if held else ramp(step, self.warmup_length, self.start)) * self.decay(step)

    def lowest_lr(self, step: int) -> float:
        """The learning rate of every group where the factor is 0."""
        return 0.0

    def learning_rates(self, step: int) -> list[Any]:
        """Each group's learning rate after ``step`` updates."""
        factor = self.factor(step)
        return [base * factor + self.lowest_lr(step) * (1 - factor) for base in self.base_lrs]

    def get_lr(self) -> list[Any]:
        return self.learning_rates(self.last_epoch)


def base_learning_rate(optimizer: Optimizer) -> float:
    """The optimizer's own learning rate, before any multiplier."""
    return optimizer.defaults.get('lr') or optimizer.param_groups[0]['lr']


def floor_factor(min_lr: float, optimizer: Optimizer) -> float:
    """``min_lr`` as a factor of the optimizer's own learning rate."""
    peak = base_learning_rate(optimizer)
    if min_lr > peak:
        raise ConfigError('min_lr', f"found {min_lr}, expected at most the optimizer's lr ({peak}).")
    return min_lr / peak if min_lr else 0.0
