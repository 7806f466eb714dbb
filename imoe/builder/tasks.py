"""Whether a model, a layout and the tasks that the data sections name fit each other."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from imoe.builder.settings import DataSection, RunSettings, TrainTasks
from imoe.errors import ConfigError, suggest
from imoe.logs import logger
from imoe.parallel.layout import Layout
from imoe.protocols import BindsDatasets, CountsLosses, HasTasks, NeedsAllRanks, offers


def check_tasks(model: nn.Module, settings: RunSettings, world_size: int) -> None:
    """It reads no data."""
    for section in settings.data_sections:
        _check_names(model, section, settings.layout)
    names = settings.train_tasks
    if not (names and offers(model, HasTasks)):
        return
    if idle := [name for name in model.tasks if name not in names]:
        logger.info(f'Not trained, since train_data has no data for them: the tasks {", ".join(idle)}.')
    assert settings.train and isinstance(settings.train.options, TrainTasks)
    if len(names) == 1 or world_size == settings.layout.model_ranks or settings.train.options.together:
        return
    tasks: Any = model.tasks
    for name in names:
        task = tasks[name] if isinstance(tasks, Mapping | nn.ModuleDict) else None
        if offers(task, NeedsAllRanks) and task.needs_all_ranks:
            raise ConfigError(
                'train_data.together',
                f'must be True, since the task {name!r} exchanges features between the ranks, and would wait '
                'for ever for those on other tasks. Or turn that exchange off in the task.',
            )


def _check_names(model: nn.Module, section: DataSection, layout: Layout) -> None:
    key, names = section.key, section.tasks
    own = model.tasks if offers(model, HasTasks) else None
    if not names:
        if own and 'task' in inspect.signature(model.forward).parameters and len(own) > 1:
            raise ConfigError(
                f'{key}.dataset',
                f'belongs to no task, and the model has {", ".join(own)}. Write '
                f'{key} = dict(tasks=dict({next(iter(own))}=dict(dataset=..., batch_size=...))).',
            )
        return
    methods: dict[str, Callable] = {'forward': model.forward}
    if offers(model, CountsLosses):
        methods['loss_counts'] = model.loss_counts
    if offers(model, BindsDatasets):
        methods['bind_datasets'] = model.bind_datasets
    for name, method in methods.items():
        try:
            inspect.signature(method).bind_partial(task=names[0])
        except TypeError:
            problem = f'needs a task argument in {type(model).__name__}.{name}.'
            raise ConfigError(f'{key}.tasks', problem) from None
    if layout.has_stages:
        raise ConfigError(f'{key}.tasks', 'cannot be combined with pipeline or context parallelism.')
    for name in names:
        if own is not None and name not in own:
            raise ConfigError(section.key_of(name), f'the model has no such task. {suggest(name, own)}')
