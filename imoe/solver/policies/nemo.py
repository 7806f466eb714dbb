"""The LR schedulers of NVIDIA NeMo that MLPerf's Mixtral benchmark uses."""

from typing import Any

from torch.optim import Optimizer

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from imoe.errors import ConfigError
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Policy, Warmup
from imoe.solver.policies.curves import cosine, progress, steps_or_ratio


class NemoPolicy(Policy):
    """NeMo's warm-up, which starts one step above 0, and its ``min_lr``, which is the same for all groups."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_steps: PositiveInt,
        warmup_steps: Warmup | None = None,
        warmup_ratio: Fraction | None = None,
        min_lr: NonNegativeFloat = 0.0,
    ) -> None:
        self.length, self.min_lr = max_steps, min_lr
        warmup = steps_or_ratio('warmup', warmup_steps, warmup_ratio, max_steps)
        super().__init__(optimizer, warmup, start=1 / (warmup + 1))

    def rates(self, step: int) -> list[Any]:
        floor, factor = 0.0 if step <= self.warmup else self.min_lr, self.factor(step)
        return [base * factor + floor * (1 - factor) for base in self.base_lrs]


@LR_SCHEDULERS.register_module()
class WarmupHoldPolicy(NemoPolicy):
    """Constant after the warm-up, and ``min_lr`` once both ``max_steps`` and the hold are over."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_steps: PositiveInt,
        hold_steps: NonNegativeInt | None = None,
        hold_ratio: NonNegativeFloat | None = None,
        **kwargs: Any,
    ) -> None:
        self.hold = steps_or_ratio('hold', hold_steps, hold_ratio, max_steps)
        super().__init__(optimizer, max_steps, **kwargs)

    def decay(self, step: int) -> float:
        return float(step <= max(self.warmup, self.length) or step < self.warmup + self.hold)


@LR_SCHEDULERS.register_module()
class CosineAnnealing(NemoPolicy):
    """Half a cosine from the end of the warm-up down to ``min_lr``."""

    def __init__(self, optimizer: Optimizer, max_steps: PositiveInt, **kwargs: Any) -> None:
        super().__init__(optimizer, max_steps, **kwargs)
        lowest = min(self.base_lrs)
        if self.min_lr > lowest:
            raise ConfigError(
                'min_lr', f"found {self.min_lr}, expected at most every group's rate ({lowest})."
            )

    def decay(self, step: int) -> float:
        return cosine(min(1.0, progress(step, self.warmup, self.length)))
