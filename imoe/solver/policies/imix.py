"""The LR schedulers of iMIX."""

from dataclasses import dataclass
from typing import Any

from imoe.arguments import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from imoe.errors import ConfigError
from imoe.logs import logger
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies import curves
from imoe.solver.policies.base import Method, Milestones, Policy, Warmup, base_learning_rate


@LR_SCHEDULERS.register_module()
class ConstantSchedule(Policy):
    """The optimizer's own learning rates throughout."""


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupConstantSchedule(Policy):
    """A linear warm-up from 0, then constant."""

    num_warmup_steps: Warmup

    def __post_init__(self) -> None:
        self.begin(self.num_warmup_steps)


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupMultiStepLR(Policy):
    """The learning rate is multiplied by ``gamma`` at each milestone, during the warm-up too."""

    milestones: Milestones
    gamma: PositiveFloat = 0.1
    warmup_factor: Fraction = 0.001
    warmup_iters: Warmup = 1000
    warmup_method: Method = 'linear'

    def __post_init__(self) -> None:
        self.begin(self.warmup_iters, self.warmup_factor, self.warmup_method)

    def decay(self, step: int) -> float:
        return curves.stairs(step, self.milestones, self.gamma)


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class PythiaScheduler(Policy):
    """The learning rate is multiplied by ``lr_ratio`` at each of ``lr_steps``, once the warm-up is over."""

    lr_steps: Milestones
    lr_ratio: PositiveFloat = 0.1
    use_warmup: bool = False
    warmup_iterations: Warmup | None = None
    warmup_factor: Fraction = 0.0

    def __post_init__(self) -> None:
        if self.use_warmup and self.warmup_iterations is None:
            raise ConfigError('warmup_iterations', 'is required with use_warmup=True.')
        warmup = self.warmup_iterations or 0
        if warmup > 0 and not self.use_warmup:
            logger.warning(f'warmup_iterations={warmup} has no effect without use_warmup=True.')
        self.begin(warmup if self.use_warmup else 0, self.warmup_factor)

    def decay(self, step: int) -> float:
        in_warmup = self.warmup_length and step <= self.warmup_length
        return 1.0 if in_warmup else curves.stairs(step, self.lr_steps, self.lr_ratio)


@LR_SCHEDULERS.register_module()
class MultiStepScheduler(PythiaScheduler):
    """``PythiaScheduler``, with a warm-up that must end before the first step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr_steps and self.lr_steps[0] <= self.warmup_length:
            problem = f'found {self.lr_steps}, expected steps after the warm-up ({self.warmup_length}).'
            raise ConfigError('lr_steps', problem)


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupCosineLR(Policy):
    """Cosine decay that starts at the first iteration, under the warm-up."""

    max_iters: PositiveInt
    warmup_factor: Fraction = 0.001
    warmup_iters: Warmup = 1000
    warmup_method: Method = 'linear'

    def __post_init__(self) -> None:
        self.begin(self.warmup_iters, self.warmup_factor, self.warmup_method)

    def decay(self, step: int) -> float:
        return curves.cosine(step / self.max_iters)


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class BertWarmupLinearLR(Policy):
    """BERT's schedules, with the warm-up as a fraction of the length."""

    max_iters: curves.BertLength
    warmup: curves.BertWarmup = -1
    warmup_method: curves.BertCurve = 'warmup_linear'

    def factor(self, step: int) -> float:
        return curves.bert_factor(step, self.max_iters, self.warmup, self.warmup_method)


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupLinearSchedule(WarmupConstantSchedule):
    """A linear warm-up from 0, then linear decay to 0. Subclasses replace the decay."""

    num_training_steps: PositiveInt

    def progress(self, step: int) -> float:
        return curves.progress(step, self.warmup_length, self.num_training_steps)

    def decay(self, step: int) -> float:
        return curves.linear_after(step, self.warmup_length, self.num_training_steps)


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupLinearScheduleNonZero(Policy):
    """``WarmupLinearSchedule`` with a floor, which holds during the warm-up too."""

    t_total: PositiveInt
    warmup_iterations: Warmup = 0
    min_lr: NonNegativeFloat = 1e-5
    use_warmup: bool | None = None

    def __post_init__(self) -> None:
        warmup = self.warmup_iterations
        if self.use_warmup is not None and self.use_warmup != (warmup > 0):
            logger.warning(f'use_warmup has no effect here: warmup_iterations={warmup} decides.')
        self.begin(warmup)
        if max(self.base_lrs) <= self.min_lr:
            logger.warning(f'No learning rate is above min_lr={self.min_lr:g}, so each stays at min_lr.')

    def decay(self, step: int) -> float:
        return curves.linear_after(step, self.warmup_length, self.t_total)

    def learning_rates(self, step: int) -> list[Any]:
        return [max(self.min_lr, rate) for rate in super().learning_rates(step)]


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupCosineSchedule(WarmupLinearSchedule):
    """A linear warm-up from 0, then ``num_cycles`` periods of a cosine."""

    num_cycles: PositiveFloat = 0.5

    def decay(self, step: int) -> float:
        return curves.cosine(2 * self.num_cycles * self.progress(step))


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupCosineWithHardRestartsSchedule(WarmupLinearSchedule):
    """A linear warm-up from 0, then ``num_cycles`` cosine decays."""

    num_cycles: PositiveFloat = 1

    def decay(self, step: int) -> float:
        x = self.progress(step)
        return curves.cosine(self.num_cycles * x % 1) if x < 1 else 0.0


@LR_SCHEDULERS.register_module()
@dataclass(eq=False)
class WarmupPolynomialSchedule(WarmupLinearSchedule):
    """A linear warm-up from 0, then polynomial decay to ``lr_end``. Groups keep their ratios."""

    lr_end: NonNegativeFloat = 1e-7
    power: PositiveFloat = 1.0

    def __post_init__(self) -> None:
        peak = base_learning_rate(self.optimizer)
        if self.lr_end >= peak:
            problem = f"found {self.lr_end}, expected less than the optimizer's lr ({peak})."
            raise ConfigError('lr_end', problem)
        self.end = self.lr_end / peak
        super().__post_init__()

    def decay(self, step: int) -> float:
        return self.end + (1 - self.end) * curves.linear(self.progress(step)) ** self.power
