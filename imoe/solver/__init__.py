"""Optimizers, parameter groups and LR schedulers."""

from imoe.solver import constructor, optimizers, policies  # noqa: F401 (they register)
from imoe.solver.build import build_optimizer, check_optimizer, freeze, plan_groups
from imoe.solver.lr_config import build_schedule, check_schedule
from imoe.solver.optimizers.closure import ClosureStep
from imoe.solver.parameters import matching_parameters
from imoe.solver.schedule import Schedule

__all__ = [
    'ClosureStep',
    'Schedule',
    'build_optimizer',
    'build_schedule',
    'check_optimizer',
    'check_schedule',
    'freeze',
    'matching_parameters',
    'plan_groups',
]
