"""The cosine schedule of fairseq, which data2vec uses."""

from torch.optim import Optimizer

from imoe.arguments import NonNegativeFloat, PositiveInt
from imoe.errors import ConfigError
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Policy, Warmup, plain_rate
from imoe.solver.policies.curves import cosine

_SHRINK = 0.1


@LR_SCHEDULERS.register_module()
class FairseqCosine(Policy):
    """A rise from ``min_lr``, then half a cosine back to it. It restarts, 10 times lower, at the end.

    Args:
        min_lr: The floor for the optimizer's own rate. A group with a multiplier has it multiplied too.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_update: PositiveInt,
        warmup_updates: Warmup = 0,
        min_lr: NonNegativeFloat = 0.0,
    ) -> None:
        peak = plain_rate(optimizer)
        if min_lr > peak:
            raise ConfigError('min_lr', f"found {min_lr}, expected at most the optimizer's rate ({peak}).")
        self.length, self.floor = max_update, min_lr / peak if min_lr else 0.0
        super().__init__(optimizer, warmup_updates, start=self.floor)

    def decay(self, step: int) -> float:
        period = max(1, self.length - self.warmup)
        restarts, position = divmod(max(0, step - self.warmup), period)
        return _SHRINK**restarts * (self.floor + (1 - self.floor) * cosine(position / period))
