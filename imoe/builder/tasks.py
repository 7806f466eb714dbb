"""Whether a model, a layout and the tasks that the data sections name fit each other."""

import inspect

from torch import nn

from imoe.builder.data import SECTIONS, task_names
from imoe.config.settings import Settings
from imoe.errors import ConfigError, suggest
from imoe.logs import logger
from imoe.parallel.layout import Layout


def check_tasks(model: nn.Module, settings: Settings, layout: Layout, size: int) -> None:
    """For training on ``size`` ranks. It reads no data."""
    for key in SECTIONS:
        if getattr(settings, key) is not None:
            check_task_names(model, settings, key, layout)
    names, own = task_names(settings, 'train_data'), getattr(model, 'tasks', None)
    if not (names and own):
        return
    if idle := [name for name in own if name not in names]:
        logger.info(f'Not trained, since train_data has no data for them: the tasks {", ".join(idle)}.')
    assert settings.train_data is not None
    if len(names) == 1 or size == layout.model_ranks or settings.train_data.get('together'):
        return
    for name in names if hasattr(own, 'keys') else ():
        if getattr(own[name], 'needs_all_ranks', False):
            raise ConfigError(
                'train_data.together',
                f'must be True, since the task {name!r} exchanges features between the ranks, and would wait '
                'for ever for those on other tasks. Or turn that exchange off in the task.',
            )


def check_task_names(model: nn.Module, settings: Settings, key: str, layout: Layout) -> None:
    """For one data section."""
    names, own, kind = task_names(settings, key), getattr(model, 'tasks', None), type(model).__name__
    if not names:
        if own and 'task' in inspect.signature(model.forward).parameters and len(own) > 1:
            raise ConfigError(
                f'{key}.dataset',
                f'belongs to no task, and the model has {", ".join(own)}. Write '
                f'{key} = dict(tasks=dict({next(iter(own))}=dict(dataset=..., batch_size=...))).',
            )
        return
    for method in ('forward', 'loss_counts', 'bind_datasets'):
        try:
            if hasattr(model, method):
                inspect.signature(getattr(model, method)).bind_partial(task=names[0])
        except TypeError:
            raise ConfigError(f'{key}.tasks', f'needs a task argument in {kind}.{method}.') from None
    if layout.pipeline > 1 or layout.context > 1:
        raise ConfigError(f'{key}.tasks', 'cannot be combined with pipeline or context parallelism.')
    for name in names:
        if own is not None and name not in own:
            raise ConfigError(f'{key}.tasks.{name}', f'the model has no such task. {suggest(name, own)}')
