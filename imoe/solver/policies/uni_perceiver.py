"""The cosine schedule of Uni-Perceiver."""

from dataclasses import dataclass
from typing import Any

from imoe.arguments import NonNegativeFloat
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import floor_factor
from imoe.solver.policies.curves import cosine
from imoe.solver.policies.imix import WarmupLinearSchedule


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupCosine(WarmupLinearSchedule):
    """A rise from 0, then half a cosine that is cut off, not rescaled, at ``min_lr``.

    Groups keep their ratios, except that none has a base learning rate below ``min_lr``.
    """

    min_lr: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        self.floor = floor_factor(self.min_lr, self.optimizer)
        super().__post_init__()

    def decay(self, step: int) -> float:
        return max(self.floor, cosine(min(1.0, self.progress(step))))

    def learning_rates(self, step: int) -> list[Any]:
        return [(base and max(base, self.min_lr)) * self.factor(step) for base in self.base_lrs]
