"""The cosine schedule of fairseq, which data2vec uses."""

from dataclasses import dataclass

from imoe.arguments import NonNegativeFloat, PositiveInt
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Policy, Warmup, floor_factor
from imoe.solver.policies.curves import cosine

_SHRINK = 0.1


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class FairseqCosine(Policy):
    """A rise from ``min_lr``, then half a cosine back to it. It restarts, 10 times lower, at the end.

    Args:
        min_lr: The floor for the optimizer's own learning rate. A group's multiplier applies to it too.
    """

    max_update: PositiveInt
    warmup_updates: Warmup = 0
    min_lr: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        self.floor = floor_factor(self.min_lr, self.optimizer)
        self.begin(self.warmup_updates, start=self.floor)

    def decay(self, step: int) -> float:
        period = max(1, self.max_update - self.warmup_length)
        restarts, position = divmod(max(0, step - self.warmup_length), period)
        return _SHRINK**restarts * (self.floor + (1 - self.floor) * cosine(position / period))
