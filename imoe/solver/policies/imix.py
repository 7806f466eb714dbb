"""The LR schedulers of iMIX."""

import logging
from typing import Any

from torch.optim import Optimizer

from imoe.arguments import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from imoe.errors import ConfigError
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.base import Method, Milestones, Policy, Warmup, plain_rate
from imoe.solver.policies.curves import (
    BertCurve,
    BertLength,
    BertWarmup,
    bert_factor,
    cosine,
    linear,
    progress,
    stairs,
)

logger = logging.getLogger('imoe')


@LR_SCHEDULERS.register_module()
class ConstantSchedule(Policy):
    """The optimizer's own rates throughout."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)


@LR_SCHEDULERS.register_module()
class WarmupConstantSchedule(Policy):
    """A rise from 0, then constant."""

    def __init__(self, optimizer: Optimizer, num_warmup_steps: Warmup) -> None:
        super().__init__(optimizer, num_warmup_steps)


@LR_SCHEDULERS.register_module()
class WarmupMultiStepLR(Policy):
    """The rate is multiplied by ``gamma`` at each milestone, during the warm-up too."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Milestones,
        gamma: PositiveFloat = 0.1,
        warmup_factor: Fraction = 0.001,
        warmup_iters: Warmup = 1000,
        warmup_method: Method = 'linear',
    ) -> None:
        self.milestones, self.gamma = milestones, gamma
        super().__init__(optimizer, warmup_iters, warmup_factor, warmup_method)

    def decay(self, step: int) -> float:
        return stairs(step, self.milestones, self.gamma)


@LR_SCHEDULERS.register_module()
class PythiaScheduler(Policy):
    """The rate is multiplied by ``lr_ratio`` at each of ``lr_steps``, once the warm-up is over."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_steps: Milestones,
        lr_ratio: PositiveFloat = 0.1,
        use_warmup: bool = False,
        warmup_iterations: Warmup | None = None,
        warmup_factor: Fraction = 0.0,
    ) -> None:
        if use_warmup and warmup_iterations is None:
            raise ConfigError('warmup_iterations', 'is required with use_warmup=True.')
        if warmup_iterations and warmup_iterations > 0 and not use_warmup:
            logger.warning('warmup_iterations=%d has no effect without use_warmup=True.', warmup_iterations)
        self.lr_steps, self.lr_ratio = lr_steps, lr_ratio
        super().__init__(optimizer, (warmup_iterations or 0) if use_warmup else 0, warmup_factor)

    def decay(self, step: int) -> float:
        return 1.0 if self.warmup and step <= self.warmup else stairs(step, self.lr_steps, self.lr_ratio)


@LR_SCHEDULERS.register_module()
class MultiStepScheduler(PythiaScheduler):
    """``PythiaScheduler``, with a warm-up that must end before the first step."""

    def __init__(self, optimizer: Optimizer, lr_steps: Milestones, **kwargs: Any) -> None:
        super().__init__(optimizer, lr_steps, **kwargs)
        if lr_steps and lr_steps[0] <= self.warmup:
            raise ConfigError(
                'lr_steps', f'found {lr_steps}, expected steps after the warm-up ({self.warmup}).'
            )


@LR_SCHEDULERS.register_module()
class WarmupCosineLR(Policy):
    """Half a cosine that starts at the first iteration, under the warm-up."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iters: PositiveInt,
        warmup_factor: Fraction = 0.001,
        warmup_iters: Warmup = 1000,
        warmup_method: Method = 'linear',
    ) -> None:
        self.length = max_iters
        super().__init__(optimizer, warmup_iters, warmup_factor, warmup_method)

    def decay(self, step: int) -> float:
        return cosine(step / self.length)


@LR_SCHEDULERS.register_module()
class BertWarmupLinearLR(Policy):
    """BERT's schedules, with the warm-up as a fraction of the length."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iters: BertLength,
        warmup: BertWarmup = -1,
        warmup_method: BertCurve = 'warmup_linear',
    ) -> None:
        self.shape = max_iters, warmup, warmup_method
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return bert_factor(step, *self.shape)


@LR_SCHEDULERS.register_module()
class WarmupLinearSchedule(Policy):
    """A rise from 0, then a line down to 0. Subclasses replace that line with another decay."""

    def __init__(
        self, optimizer: Optimizer, num_warmup_steps: Warmup, num_training_steps: PositiveInt
    ) -> None:
        self.length = num_training_steps
        super().__init__(optimizer, num_warmup_steps)

    def decay(self, step: int) -> float:
        return 1.0 if step < self.warmup else max(0, self.length - step) / max(1, self.length - self.warmup)


@LR_SCHEDULERS.register_module()
class WarmupLinearScheduleNonZero(WarmupLinearSchedule):
    """``WarmupLinearSchedule`` with a floor, which holds during the warm-up too."""

    def __init__(
        self,
        optimizer: Optimizer,
        t_total: PositiveInt,
        warmup_iterations: Warmup = 0,
        min_lr: NonNegativeFloat = 1e-5,
        use_warmup: bool | None = None,
    ) -> None:
        if use_warmup is not None and use_warmup != (warmup_iterations > 0):
            logger.warning('use_warmup has no effect here: warmup_iterations=%d decides.', warmup_iterations)
        self.min_lr = min_lr
        super().__init__(optimizer, warmup_iterations, t_total)
        if max(self.base_lrs) <= min_lr:
            logger.warning('No rate is above min_lr=%g, so the rate stays at min_lr throughout.', min_lr)

    def rates(self, step: int) -> list[Any]:
        return [max(self.min_lr, rate) for rate in super().rates(step)]


@LR_SCHEDULERS.register_module()
class WarmupCosineSchedule(WarmupLinearSchedule):
    """A rise from 0, then ``num_cycles`` periods of a cosine."""

    def __init__(
        self,
        optimizer: Optimizer,
        num_warmup_steps: Warmup,
        num_training_steps: PositiveInt,
        num_cycles: PositiveFloat = 0.5,
    ) -> None:
        self.num_cycles = num_cycles
        super().__init__(optimizer, num_warmup_steps, num_training_steps)

    def decay(self, step: int) -> float:
        x = progress(step, self.warmup, self.length)
        return cosine(2 * self.num_cycles * x)


@LR_SCHEDULERS.register_module()
class WarmupCosineWithHardRestartsSchedule(WarmupCosineSchedule):
    """A rise from 0, then ``num_cycles`` falls along half a cosine."""

    def __init__(
        self,
        optimizer: Optimizer,
        num_warmup_steps: Warmup,
        num_training_steps: PositiveInt,
        num_cycles: PositiveFloat = 1,
    ) -> None:
        super().__init__(optimizer, num_warmup_steps, num_training_steps, num_cycles)

    def decay(self, step: int) -> float:
        x = progress(step, self.warmup, self.length)
        return cosine(self.num_cycles * x % 1) if x < 1 else 0.0


@LR_SCHEDULERS.register_module()
class WarmupPolynomialSchedule(WarmupLinearSchedule):
    """A rise from 0, then a polynomial down to ``lr_end``. Groups keep their ratios."""

    def __init__(
        self,
        optimizer: Optimizer,
        num_warmup_steps: Warmup,
        num_training_steps: PositiveInt,
        lr_end: NonNegativeFloat = 1e-7,
        power: PositiveFloat = 1.0,
    ) -> None:
        peak = plain_rate(optimizer)
        if lr_end >= peak:
            raise ConfigError('lr_end', f"found {lr_end}, expected less than the optimizer's lr ({peak}).")
        self.end, self.power = lr_end / peak, power
        super().__init__(optimizer, num_warmup_steps, num_training_steps)

    def decay(self, step: int) -> float:
        x = progress(step, self.warmup, self.length)
        return self.end + (1 - self.end) * linear(x) ** self.power
