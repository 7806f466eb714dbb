"""From an ``lr_config`` to its schedule."""

import difflib
import inspect
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from imoe.arguments import NonNegativeFloat, check_arguments, check_value, construct, join_keys, parameters_of
from imoe.errors import ConfigError, suggest
from imoe.logs import logger
from imoe.registry import LR_SCHEDULERS
from imoe.solver.epochs import LENGTHS, WARMUPS, Timeline, epochs_to_steps, has_counts
from imoe.solver.optimizers.composite import CompositeOptimizer, GroupScheduler
from imoe.solver.policies.base import Milestones, Policy, base_learning_rate
from imoe.solver.policies.pytorch import TORCH_RANGES
from imoe.solver.schedule import BaseSchedule, PlateauSchedule, Schedule

_ONLY_THE_RUN = "only the run's own lr_config can follow a metric."
_NESTING = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)


def is_subclass(target: Any, parent: type) -> bool:
    """A registry may hold functions as well as classes."""
    return inspect.isclass(target) and issubclass(target, parent)


def check_schedule(cfg: Mapping[str, Any] | None, key: str = 'lr_config') -> None:
    """Raise ``ConfigError`` for every mistake that shows without an optimizer or the run's length."""
    if cfg is None:
        return
    if is_subclass(LR_SCHEDULERS.lookup(cfg, key)[0], BaseSchedule):
        LR_SCHEDULERS.check(cfg, key, supplied=('optimizer', 'timeline'))
        return
    cfg, unit = _split_unit(cfg, key)
    if unit == 'converted':
        cfg = epochs_to_steps(cfg, 1, key)
    target, arguments = _read(cfg, 1, key)
    if target in _NESTING:
        for index, member in enumerate(arguments['schedulers']):
            where = join_keys(key, f'schedulers[{index}]')
            check_schedule(member, where)
            _check_member(target, *LR_SCHEDULERS.lookup(member, where), where)
            if _split_unit(member, where)[0] != member:
                raise ConfigError(where, f'by_epoch belongs beside {target.__name__}, for all its parts.')


def check_group_scheduler(policy: GroupScheduler) -> None:
    """As ``check_schedule``, for the policy of one of ``optimizer.groups``."""
    check_schedule(*policy)
    if is_subclass(LR_SCHEDULERS.lookup(*policy)[0], ReduceLROnPlateau):
        raise ConfigError(policy.key, _ONLY_THE_RUN)


def build_schedule(
    cfg: Mapping[str, Any] | None,
    optimizer: Optimizer,
    total_iters: int,
    key: str = 'lr_config',
    epoch_iters: float = 0,
    **timing: Any,
) -> BaseSchedule:
    """Build the schedule that ``cfg`` describes, for a run of ``total_iters`` updates. None is constant.

    ``epoch_iters``, the updates in an epoch, is for a scheduler that counts in epochs. ``timing`` holds the
    other fields of ``Timeline``.
    """
    timeline = Timeline(total_iters, epoch_iters, **timing)
    if not (isinstance(optimizer, CompositeOptimizer) and optimizer.policies):
        return _build_schedule(cfg, optimizer, timeline, key)
    if cfg is None:
        own = next(iter(optimizer.policies.values())).key
        advice = "dict(policy='ConstantSchedule') keeps the other learning rates as they are."
        raise ConfigError(key, f'is required beside {own}. {advice}')
    schedules = [
        _build_schedule(own.cfg, owner, timeline, own.key) for owner, own in optimizer.policies.items()
    ]
    rest = optimizer.without_own_policy()
    if rest:
        schedules.insert(0, _build_schedule(cfg, rest, timeline, key))
    elif cfg != {'policy': 'ConstantSchedule'}:
        raise ConfigError(
            key, "has no effect, since all groups have their own. Use dict(policy='ConstantSchedule')."
        )
    for schedule, policy in zip(reversed(schedules), reversed(optimizer.policies.values()), strict=False):
        if schedule.metric is not None:
            raise ConfigError(policy.key, _ONLY_THE_RUN)
    schedules[0].others = schedules[1:]
    return schedules[0]


def _build_schedule(
    cfg: Mapping[str, Any] | None, optimizer: Optimizer, timeline: Timeline, key: str
) -> BaseSchedule:
    cfg = {'policy': 'ConstantSchedule'} if cfg is None else cfg
    check_schedule(cfg, key)
    for group in optimizer.param_groups:
        if group.get('t_total', -1) is None:  # BertAdam's built-in schedule.
            group['t_total'] = timeline.steps
    if is_subclass(LR_SCHEDULERS.lookup(cfg, key)[0], BaseSchedule):
        return LR_SCHEDULERS.build(cfg, key, optimizer=optimizer, timeline=timeline)
    cfg, unit = _split_unit(cfg, key)
    where = join_keys(key, 'by_epoch')
    if unit == 'converted':
        cfg = epochs_to_steps(cfg, timeline.require_epoch(where), key)
    if unit == 'epoch':
        scheduler = _build(cfg, optimizer, timeline.length_in_epochs(where), key, 1)
    else:
        scheduler = _build(cfg, optimizer, timeline.steps, key, timeline.epoch_steps)
    # Otherwise torch warns when the schedule moves before the first update, as it does on a resume.
    optimizer._opt_called = True  # type: ignore[attr-defined]
    if isinstance(scheduler, ReduceLROnPlateau):
        return PlateauSchedule(scheduler, cfg.get('metric'), key)
    return Schedule(scheduler, timeline.require_epoch(where) if unit == 'epoch' else None)


def _split_unit(
    cfg: Mapping[str, Any], key: str
) -> tuple[dict[str, Any], Literal['update', 'epoch', 'converted']]:
    """``cfg`` without the two keys that say what it counts, and what they say."""
    target, _ = LR_SCHEDULERS.lookup(cfg, key)
    accepted, open_ended = parameters_of(target)
    rest = dict(cfg)
    flags = {'by_epoch': False, 'convert_to_iter_based': False}
    for name in sorted(rest.keys() - accepted.keys() - flags.keys(), key=str):
        if not open_ended and difflib.get_close_matches(str(name), flags, cutoff=0.8):
            raise ConfigError(join_keys(key, name), f'unknown key. {suggest(name, flags)}')
    for name in flags:
        if name in rest and name not in accepted:  # A user's class may have its own.
            flags[name] = rest.pop(name)
            check_value(flags[name], bool, join_keys(key, name))
    if flags['by_epoch'] and is_subclass(target, ReduceLROnPlateau):
        raise ConfigError(join_keys(key, 'by_epoch'), f'has no effect: {target.__name__} counts evaluations.')
    if flags['by_epoch'] and 'warmup_epochs' not in rest:
        for name in accepted.keys() & set(WARMUPS) - rest.keys():
            if accepted[name].default not in (None, 0, inspect.Parameter.empty):
                problem = 'is required with by_epoch, since its default is a number of updates.'
                raise ConfigError(join_keys(key, name), problem)
    if not flags['convert_to_iter_based']:
        return rest, 'epoch' if flags['by_epoch'] else 'update'
    where = join_keys(key, 'convert_to_iter_based')
    if not flags['by_epoch']:
        raise ConfigError(where, 'needs by_epoch=True.')
    if not has_counts(accepted):
        raise ConfigError(where, f'{target.__name__} has no argument that is known to count steps.')
    return rest, 'converted'


def _read(
    cfg: Mapping[str, Any], length: int, key: str, epoch_iters: float = 0
) -> tuple[Any, dict[str, Any]]:
    """The scheduler's class and its checked arguments, with ``length`` filled in."""
    target, arguments = LR_SCHEDULERS.lookup(cfg, key)
    accepted = parameters_of(target)[0]
    if is_subclass(target, ReduceLROnPlateau) and 'metric' not in accepted:
        check_value(arguments.pop('metric', None), str | None, join_keys(key, 'metric'))
    epochs = None if 'warmup_epochs' in accepted else arguments.pop('warmup_epochs', None)
    if epochs is not None:
        where = join_keys(key, 'warmup_epochs')
        check_value(epochs, NonNegativeFloat, where)
        steps = next((name for name in WARMUPS if name in accepted), None)
        if steps is None:
            raise ConfigError(where, f'found {epochs}, but {target.__name__} has no warm-up in steps.')
        if arguments.get(steps) is not None:
            raise ConfigError(where, f'found {epochs} as well as {steps}. Set one of the two to None.')
        arguments[steps] = getattr(target, 'round_warmup', round)(epochs * epoch_iters)
    for name in LENGTHS:
        if name in accepted and arguments.get(name) is None:
            unset = accepted[name].default in (None, inspect.Parameter.empty)
            if (unset and 'steps_per_epoch' not in arguments) or target is lr_scheduler.PolynomialLR:
                arguments[name] = max(1, length)
    check_arguments(target, arguments, key, supplied=('optimizer', 'last_epoch'))
    if target.__module__ == lr_scheduler.__name__:
        for name in sorted(arguments.keys() & TORCH_RANGES.keys()):
            check_value(arguments[name], TORCH_RANGES[name], join_keys(key, name))
    if target is lr_scheduler.SequentialLR:
        milestones, where = arguments['milestones'], join_keys(key, 'milestones')
        check_value(milestones, Milestones, where)
        if len(milestones) != len(arguments['schedulers']) - 1:
            raise ConfigError(where, f'found {milestones}, expected one fewer than there are schedulers.')
    return target, arguments


def _check_member(outer: Any, target: Any, arguments: dict[str, Any], key: str) -> None:
    if is_subclass(target, BaseSchedule):
        raise ConfigError(key, f'{target.__name__} cannot be part of {outer.__name__}.')
    if is_subclass(target, ReduceLROnPlateau):
        raise ConfigError(key, f'a policy that follows a metric cannot be part of {outer.__name__}.')
    if outer is lr_scheduler.ChainedScheduler and (
        is_subclass(target, Policy) or arguments.get('start_factor') == 0
    ):
        raise ConfigError(key, 'it sets the learning rate outright, undoing the others. Use SequentialLR.')


def _build(
    cfg: Mapping[str, Any], optimizer: Optimizer, length: int, key: str, epoch_iters: float
) -> LRScheduler:
    target, arguments = _read(cfg, length, key, epoch_iters)
    if target in _NESTING:
        members = arguments['schedulers']
        lengths = [end - start for start, end in pairwise([0, *arguments.get('milestones', ()), length])]
        if target is lr_scheduler.ChainedScheduler:
            lengths *= len(members)
        arguments['schedulers'] = [
            _build(member, optimizer, lengths[index], join_keys(key, f'schedulers[{index}]'), epoch_iters)
            for index, member in enumerate(members)
        ]
    base = base_learning_rate(optimizer)
    if target in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR) and base:
        # These replace the learning rates, which would discard the multipliers of paramwise_cfg.
        ratios = [group.get('initial_lr', group['lr']) / base for group in optimizer.param_groups]
        for name in ('base_lr', 'max_lr'):
            if isinstance(arguments.get(name), (int, float)):
                arguments[name] = [arguments[name] * ratio for ratio in ratios]
    scheduler = construct(target, arguments, key, optimizer=optimizer)
    if not isinstance(scheduler, LRScheduler):
        raise ConfigError(join_keys(key, 'policy'), f'{cfg["policy"]!r} is no subclass of LRScheduler.')
    if isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.total_steps < length:
        problem = f'found {scheduler.total_steps}, but OneCycleLR cannot stop before the run ({length}).'
        raise ConfigError(join_keys(key, 'total_steps'), problem)
    if isinstance(scheduler, Policy) and scheduler.warmup_length > length:
        warmup = scheduler.warmup_length
        logger.warning(f'{key}: the warm-up ({warmup}) outlasts the run ({length} iterations).')
    return scheduler
