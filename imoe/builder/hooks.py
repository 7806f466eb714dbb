"""The hooks that a config asks for."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from imoe.arguments import check_value, construct, parameters_of, under_key
from imoe.builder.rates import rate_policy
from imoe.builder.ready import class_of
from imoe.builder.settings import RunSettings
from imoe.config.settings import Section, refuse_replaced
from imoe.engine import Hook, hooks
from imoe.engine.hook import check_hook_class, level_to_priority, priority_number
from imoe.engine.hooks.expert_bias import bias_balanced
from imoe.engine.hooks.optimizer import build_loss_scaler
from imoe.errors import ConfigError
from imoe.protocols import HasTeacher, offers
from imoe.registry import HOOKS
from imoe.solver import check_schedule

_REPLACED = {'prefix': 'Checkpoints are named iter_N; give each run a work_dir of its own.'}


def check_hooks(settings: RunSettings) -> None:
    """Users' hooks are not built here: their constructors may have effects."""
    _built_in_hooks(settings, accumulation=1, for_model=())
    saving = settings.checkpoint_config or {}
    if saving.get('epoch_period') and settings.by_iter:
        raise ConfigError('checkpoint_config.epoch_period', 'has no effect with by_iter. Use iter_period.')
    for key in ('best_metric', 'best_mode'):
        if saving.get(key) and not settings.validation:
            raise ConfigError(f'checkpoint_config.{key}', 'has no effect without val_data. Set it to None.')
    names = []
    for index, entry in enumerate(settings.custom_hooks or ()):
        arguments, attributes = _read_entry(entry, f'custom_hooks[{index}]')
        HOOKS.check(arguments, f'custom_hooks[{index}]')
        if (name := attributes.get('name')) and name in names:
            raise ConfigError(f'custom_hooks[{index}].name', f'{name!r} is taken by an earlier hook.')
        names.append(name)


def hooks_for_model(model: nn.Module) -> list[Hook]:
    """The hooks that the whole model cannot train without, so that no config has to name them."""
    wanted = {hooks.ExpertBiasHook: bias_balanced(model), hooks.TeacherHook: offers(model, HasTeacher)}
    return [hook() for hook, needed in wanted.items() if needed]


def build_hooks(settings: RunSettings, accumulation: int, for_model: Sequence[Hook]) -> list[Hook]:
    """Built-in hooks come first, so that each precedes the users' hooks of its priority."""
    built = _built_in_hooks(settings, accumulation, for_model)
    for index, entry in enumerate(settings.custom_hooks or ()):
        arguments, attributes = _read_entry(entry, f'custom_hooks[{index}]')
        built.append(HOOKS.build(arguments, f'custom_hooks[{index}]'))
        vars(built[-1]).update(attributes)
    return built


def _built_in_hooks(settings: RunSettings, accumulation: int, for_model: Sequence[Hook]) -> list[Hook]:
    log = settings.log
    refuse_replaced(settings.checkpoint_config or {}, 'checkpoint_config', _REPLACED)
    tasks = settings.train_tasks
    return [
        hooks.TimerHook(log.period),
        _lr_updater(settings, accumulation),
        _optimizer_hook(settings),
        *for_model,  # They must know whether the step was skipped.
        *([hooks.EvalHook(settings.eval_iter_period)] if settings.validation else []),
        *([hooks.TaskMeansHook(tasks, log.period)] if tasks else []),
        hooks.TextLoggerHook(log.period),
        hooks.JSONLoggerHook(log.period),
        *([hooks.TensorboardLoggerHook(log.period)] if log.tensorboard else []),
        experts := hooks.ExpertUseHook(log.period),
        hooks.HealthHook(log.period, experts),  # Its warnings follow the record that they are about.
        construct(hooks.CheckpointHook, settings.checkpoint_config or {}, 'checkpoint_config'),
    ]


def _lr_updater(settings: RunSettings, accumulation: int) -> Hook:
    policy, advance_on_skip = rate_policy(settings), (settings.lr_config or {}).get('advance_on_skip', False)
    check_value(advance_on_skip, bool, 'lr_config.advance_on_skip')
    check_schedule(policy)
    return hooks.LrUpdaterHook(policy, advance_on_skip, 1 if settings.is_lr_accumulation else accumulation)


def _optimizer_hook(settings: RunSettings) -> Hook:
    arguments = settings.optimizer_config or {}
    if settings.fp16 is None:
        return construct(hooks.OptimizerHook, arguments, 'optimizer_config')
    build_loss_scaler(settings.fp16)  # Its mistakes lie under another key.
    return construct(hooks.Fp16OptimizerHook, arguments, 'optimizer_config', fp16=settings.fp16)


def _read_entry(entry: Section, key: str) -> tuple[Section, dict[str, Any]]:
    """Split an entry of ``custom_hooks`` into what builds the hook, and the attributes that it then gets.

    A ``level`` or ``name`` that the hook's constructor asks for is an ordinary argument.
    """
    cls, _ = HOOKS.lookup(entry, key)
    taken = entry.keys() & {'priority', 'level', 'name'} - parameters_of(cls)[0].keys()
    attributes = {}
    with under_key(key):
        check_hook_class(class_of(cls))
        if 'priority' in entry and 'level' in taken:
            raise ConfigError('level', 'is another way to give priority. Give only one of them.')
        if 'priority' in entry:
            attributes['priority'] = priority_number(entry['priority'])
        if 'level' in taken:
            attributes['priority'] = level_to_priority(entry['level'])
        if 'name' in taken:
            check_value(entry['name'], str, 'name')
            attributes['name'] = entry['name']
    return {name: value for name, value in entry.items() if name not in taken}, attributes
