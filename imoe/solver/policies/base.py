"""What imoe's own LR schedulers share. Each computes the rate directly from the number of updates made."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from imoe.arguments import NonNegativeInt, satisfies
from imoe.solver.policies.curves import ramp

Milestones = Annotated[Sequence[NonNegativeInt], satisfies(lambda s: list(s) == sorted(s), 'ascending steps')]
Warmup = Annotated[int, satisfies(lambda n: n >= -1, 'a number of iterations, or 0 or -1 for none')]
Method = Literal['linear', 'constant']


class Policy(LRScheduler):
    """One warm-up times one decay. A subclass sets its attributes before it calls this constructor.

    Args:
        warmup: The iterations of warm-up.
        start: The factor at which the warm-up starts.
        method: Whether the factor rises during the warm-up or stays at ``start``.
    """

    def __init__(
        self, optimizer: Optimizer, warmup: int = 0, start: float = 0, method: Method = 'linear'
    ) -> None:
        self.warmup, self.start, self.method = max(0, warmup), start, method
        super().__init__(optimizer)

    def decay(self, step: int) -> float:
        return 1.0

    def factor(self, step: int) -> float:
        held = self.method == 'constant' and step < self.warmup
        return (self.start if held else ramp(step, self.warmup, self.start)) * self.decay(step)

    def rates(self, step: int) -> list[Any]:
        """Each group's rate after ``step`` updates."""
        factor = self.factor(step)
        return [base * factor for base in self.base_lrs]

    def get_lr(self) -> list[Any]:
        return self.rates(self.last_epoch)


def plain_rate(optimizer: Optimizer) -> float:
    """The optimizer's own rate, before any multiplier."""
    return optimizer.defaults.get('lr') or optimizer.param_groups[0]['lr']
