"""The hooks that a config asks for."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from imoe.arguments import check_arguments, check_value, construct, parameters_of, under_key
from imoe.builder.rates import scheduler_config
from imoe.builder.ready import class_of
from imoe.builder.settings import RunSettings
from imoe.config.settings import Section, refuse_replaced
from imoe.engine import Hook, hooks
from imoe.engine.hook import check_hook_class, level_to_priority, priority_number
from imoe.engine.hooks.checkpoint import check_saving
from imoe.engine.hooks.expert_bias import bias_balanced
from imoe.engine.hooks.optimizer import GradClip, build_loss_scaler
from imoe.errors import ConfigError, UserError
from imoe.protocols import HasTeacher, offers
from imoe.registry import HOOKS
from imoe.solver import check_schedule

_REPLACED = {'prefix': 'Checkpoints are named iter_N; give each run a work_dir of its own.'}


def check_hooks(settings: RunSettings) -> None:
    """No hook is built here: a user's constructor may have effects."""
    check_value(_advances_on_skip(settings), bool, 'lr_config.advance_on_skip')
    check_schedule(scheduler_config(settings))
    _check_optimizer_hook(settings)
    _check_checkpoint_hook(settings)
    names = []
    for index, entry in enumerate(settings.custom_hooks or ()):
        arguments, attributes = _read_entry(entry, f'custom_hooks[{index}]')
        HOOKS.check(arguments, f'custom_hooks[{index}]')
        name = attributes.get('name')
        if name and name in names:
            raise ConfigError(f'custom_hooks[{index}].name', f'{name!r} is taken by an earlier hook.')
        names.append(name)


def hooks_for_model(model: nn.Module) -> list[Hook]:
    """The hooks that the whole model cannot train without, so that no config has to name them."""
    wanted = {hooks.ExpertBiasHook: bias_balanced(model), hooks.TeacherHook: offers(model, HasTeacher)}
    return [hook() for hook, needed in wanted.items() if needed]


def build_hooks(settings: RunSettings, accumulation: int, for_model: Sequence[Hook]) -> list[Hook]:
    """Built-in hooks come first, so that each precedes the users' hooks of its priority."""
    period = settings.log.period
    stride = 1 if settings.is_lr_accumulation else accumulation
    section, supplied = _optimizer_hook_section(settings)
    experts = hooks.ExpertUseHook(period)
    built = [
        hooks.TimerHook(period),
        hooks.LrUpdaterHook(scheduler_config(settings), _advances_on_skip(settings), stride),
        HOOKS.build(section, 'optimizer_config', **supplied),
        *for_model,  # They must know whether the step was skipped.
        *([hooks.EvalHook(settings.eval_iter_period)] if settings.validation else []),
        *([hooks.TaskMeansHook(settings.train_tasks, period)] if settings.train_tasks else []),
        hooks.TextLoggerHook(period),
        hooks.JSONLoggerHook(period),
        *([hooks.TensorboardLoggerHook(period)] if settings.log.tensorboard else []),
        experts,
        hooks.HealthHook(period, experts),  # Its warnings follow the record that they are about.
        hooks.CheckpointHook(**settings.checkpoint_config or {}),
    ]
    for index, entry in enumerate(settings.custom_hooks or ()):
        arguments, attributes = _read_entry(entry, f'custom_hooks[{index}]')
        built.append(HOOKS.build(arguments, f'custom_hooks[{index}]'))
        vars(built[-1]).update(attributes)
    return built


def _advances_on_skip(settings: RunSettings) -> bool:
    return (settings.lr_config or {}).get('advance_on_skip', False)


def _optimizer_hook_section(settings: RunSettings) -> tuple[Section, dict[str, Any]]:
    """``optimizer_config`` with its ``type``, and the arguments that come from elsewhere in the config."""
    given = settings.optimizer_config or {}
    if settings.fp16 is None:
        return {'type': hooks.OptimizerHook, **given}, {}
    return {'type': hooks.Fp16OptimizerHook, **given}, {'fp16': settings.fp16}


def _check_optimizer_hook(settings: RunSettings) -> None:
    section, supplied = _optimizer_hook_section(settings)
    cls: Any = HOOKS.lookup(section, 'optimizer_config')[0]
    with under_key('optimizer_config.type'):
        check_hook_class(cls)
        if priority_number(cls.priority) > priority_number('HIGH'):
            raise UserError(f'{cls.__name__} needs the priority HIGH, since other hooks follow its step.')
        if not supplied.keys() <= parameters_of(cls)[0].keys():
            raise UserError(f'{cls.__name__} takes no fp16 argument. Subclass Fp16OptimizerHook.')
    if settings.fp16 is not None:
        build_loss_scaler(settings.fp16)
    HOOKS.check(section, 'optimizer_config', supplied)
    if issubclass(cls, hooks.OptimizerHook) and section.get('grad_clip') is not None:
        construct(GradClip, section['grad_clip'], 'optimizer_config.grad_clip')


def _check_checkpoint_hook(settings: RunSettings) -> None:
    saving = settings.checkpoint_config or {}
    refuse_replaced(saving, 'checkpoint_config', _REPLACED)
    check_arguments(hooks.CheckpointHook, saving, 'checkpoint_config')
    with under_key('checkpoint_config'):
        check_saving(**saving)
        if saving.get('epoch_period') and settings.by_iter:
            raise ConfigError('epoch_period', 'has no effect with by_iter. Use iter_period.')
        for key in ('best_metric', 'best_mode'):
            if saving.get(key) and not settings.validation:
                raise ConfigError(key, 'has no effect without val_data. Set it to None.')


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
