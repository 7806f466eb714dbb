"""The LR schedulers of NVIDIA NeMo that MLPerf's Mixtral benchmark uses."""

from dataclasses import dataclass

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from imoe.errors import ConfigError
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Policy, Warmup
from imoe.solver.policies.curves import cosine, progress, steps_or_ratio


@dataclass(eq=False)
class NemoPolicy(Policy):
    """NeMo's warm-up, which starts one step above 0, and its ``min_lr``, which is the same for all groups."""

    max_steps: PositiveInt
    warmup_steps: Warmup | None = None
    warmup_ratio: Fraction | None = None
    min_lr: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        warmup = steps_or_ratio('warmup', self.warmup_steps, self.warmup_ratio, self.max_steps)
        self.begin(warmup, start=1 / (warmup + 1))

    def lowest_lr(self, step: int) -> float:
        return 0.0 if step <= self.warmup_length else self.min_lr


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupHoldPolicy(NemoPolicy):
    """Constant after the warm-up, and ``min_lr`` once both ``max_steps`` and the hold are over."""

    hold_steps: NonNegativeInt | None = None
    hold_ratio: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        self.hold = steps_or_ratio('hold', self.hold_steps, self.hold_ratio, self.max_steps)
        super().__post_init__()

    def decay(self, step: int) -> float:
        return float(step <= max(self.warmup_length, self.max_steps) or step < self.warmup_length + self.hold)


@LR_SCHEDULERS.register_module()
class CosineAnnealing(NemoPolicy):
    """Half a cosine from the end of the warm-up down to ``min_lr``."""

    def __post_init__(self) -> None:
        super().__post_init__()
        lowest = min(self.base_lrs)
        if self.min_lr > lowest:
            raise ConfigError('min_lr', f"found {self.min_lr}, expected at most each group's lr ({lowest}).")

    def decay(self, step: int) -> float:
        return cosine(min(1.0, progress(step, self.warmup_length, self.max_steps)))
