"""The cosine schedule of MindFormers, which its MAE uses."""

from typing import Any

from torch.optim import Optimizer

from imoe.arguments import Fraction, NonNegativeFloat, PositiveInt
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Policy, Warmup
from imoe.solver.policies.curves import cosine, steps_or_ratio


@LR_SCHEDULERS.register_module()
class MindFormersCosine(Policy):
    """A rise from ``warmup_lr_init``, which takes at least one step, then half a cosine down to ``lr_end``.

    Both of those rates are the same for all groups.
    """

    round_warmup = int  # How ``warmup_epochs`` becomes steps.

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: PositiveInt,
        warmup_steps: Warmup | None = None,
        warmup_ratio: Fraction | None = None,
        warmup_lr_init: NonNegativeFloat = 0.0,
        lr_end: NonNegativeFloat = 0.0,
    ) -> None:
        warmup = steps_or_ratio('warmup', warmup_steps, warmup_ratio, total_steps)
        self.period, self.first, self.last = max(1, total_steps - warmup), warmup_lr_init, lr_end
        super().__init__(optimizer, max(1, warmup))

    def decay(self, step: int) -> float:
        return cosine(min(1.0, max(0, step - self.warmup) / self.period))

    def rates(self, step: int) -> list[Any]:
        floor, factor = self.first if step < self.warmup else self.last, self.factor(step)
        return [base * factor + floor * (1 - factor) for base in self.base_lrs]
