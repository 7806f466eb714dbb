"""torch's own schedulers by name, and the two that are extended here."""

from typing import Annotated, Any, Literal

from torch.optim import Optimizer, lr_scheduler

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, satisfies
from imoe.registry import LR_SCHEDULERS
from imoe.solver.policies.curves import progress


def _are_functions(value: Any) -> bool:
    return all(map(callable, value if isinstance(value, (list, tuple)) else [value]))


# What torch's schedulers do not check, and would fail on or misread in the middle of a run.
TORCH_RANGES: dict[str, Any] = {
    **dict.fromkeys(('step_size', 'step_size_up', 'T_max'), PositiveInt),
    **dict.fromkeys(('gamma', 'eta_min', 'power'), NonNegativeFloat),
    **dict.fromkeys(('div_factor', 'final_div_factor'), PositiveFloat),
    'milestones': list[NonNegativeInt],
    'schedulers': Annotated[list[dict], satisfies(bool, 'a list of one or more policies')],
    'lr_lambda': Annotated[Any, satisfies(_are_functions, 'a function of the step')],
}

for _name in lr_scheduler.__all__:
    if _name not in ('LRScheduler', 'LinearLR'):
        LR_SCHEDULERS.register_module(_name, module=getattr(lr_scheduler, _name))


@LR_SCHEDULERS.register_module()
class LinearLR(lr_scheduler.LinearLR):
    """torch's ``LinearLR``, which here may start from 0."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_iters: PositiveInt,
        start_factor: Fraction = 1 / 3,
        end_factor: Fraction = 1.0,
    ) -> None:
        self.from_zero = start_factor == 0
        super().__init__(optimizer, start_factor or 1.0, end_factor, total_iters)

    def get_lr(self) -> list[Any]:
        if not self.from_zero:
            return super().get_lr()
        # torch multiplies the previous learning rate, which could never leave 0.
        factor = self.end_factor * min(1.0, progress(self.last_epoch, 0, self.total_iters))
        return [base * factor for base in self.base_lrs]

    def _get_closed_form_lr(self) -> list[Any]:  # SequentialLR starts a scheduler through this.
        return self.get_lr() if self.from_zero else super()._get_closed_form_lr()


@LR_SCHEDULERS.register_module()
class ReduceOnPlateauSchedule(lr_scheduler.ReduceLROnPlateau):
    """iMIX's spelling of torch's ``ReduceLROnPlateau``.

    Args:
        verbose: Log each change of the learning rate.
        use_warmup: iMIX's configs set it to False. This policy has no warm-up.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal['min', 'max'] = 'min',
        factor: Annotated[float, satisfies(lambda x: 0 < x < 1, 'a number between 0 and 1')] = 0.1,
        patience: NonNegativeInt = 10,
        cooldown: NonNegativeInt = 0,
        threshold: NonNegativeFloat = 1e-4,
        min_lr: NonNegativeFloat = 0.0,
        verbose: bool = False,
        use_warmup: Annotated[bool, satisfies(lambda on: not on, 'False: there is no warm-up')] = False,
    ) -> None:
        super().__init__(optimizer, mode, factor, patience, threshold, cooldown=cooldown, min_lr=min_lr)
        self.verbose = verbose
