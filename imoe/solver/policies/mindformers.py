"""The cosine schedule of MindFormers, which its MAE uses."""

from dataclasses import dataclass

from imoe.arguments import Fraction, NonNegativeFloat, PositiveInt
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Policy, Warmup
from imoe.solver.policies.curves import cosine, steps_or_ratio


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class MindFormersCosine(Policy):
    """A rise from ``warmup_lr_init``, which takes at least one step, then half a cosine down to ``lr_end``.

    Both of those learning rates are the same for all groups.
    """

    round_warmup = int  # How ``warmup_epochs`` becomes steps.

    total_steps: PositiveInt
    warmup_steps: Warmup | None = None
    warmup_ratio: Fraction | None = None
    warmup_lr_init: NonNegativeFloat = 0.0
    lr_end: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        warmup = steps_or_ratio('warmup', self.warmup_steps, self.warmup_ratio, self.total_steps)
        self.period = max(1, self.total_steps - warmup)
        self.begin(max(1, warmup))

    def decay(self, step: int) -> float:
        return cosine(min(1.0, max(0, step - self.warmup_length) / self.period))

    def lowest_lr(self, step: int) -> float:
        return self.warmup_lr_init if step < self.warmup_length else self.lr_end
