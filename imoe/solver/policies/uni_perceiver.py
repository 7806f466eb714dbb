"""The cosine schedule of Uni-Perceiver."""

from typing import Any

from torch.optim import Optimizer

from imoe.arguments import NonNegativeFloat, PositiveInt
from imoe.errors import ConfigError
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Warmup, plain_rate
from imoe.solver.policies.curves import cosine, progress
from imoe.solver.policies.imix import WarmupLinearSchedule


@LR_SCHEDULERS.register_module()
class WarmupCosine(WarmupLinearSchedule):
    """A rise from 0, then half a cosine that is cut off, not rescaled, at ``min_lr``.

    Groups keep their ratios, except that none has a base rate below ``min_lr``.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        num_warmup_steps: Warmup,
        num_training_steps: PositiveInt,
        min_lr: NonNegativeFloat = 0.0,
    ) -> None:
        peak = plain_rate(optimizer)
        if min_lr > peak:
            raise ConfigError('min_lr', f"found {min_lr}, expected at most the optimizer's lr ({peak}).")
        self.min_lr, self.floor = min_lr, min_lr and min_lr / peak
        super().__init__(optimizer, num_warmup_steps, num_training_steps)

    def decay(self, step: int) -> float:
        return max(self.floor, cosine(min(1.0, progress(step, self.warmup, self.length))))

    def rates(self, step: int) -> list[Any]:
        return [(base and max(base, self.min_lr)) * self.factor(step) for base in self.base_lrs]
