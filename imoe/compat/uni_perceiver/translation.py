"""A whole file: its network, its tasks and how they take turns, and its solver."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from imoe.compat.table import Format, Keys
from imoe.compat.tree import without_defaults
from imoe.compat.uni_perceiver.datasets import Section, Split
from imoe.compat.uni_perceiver.network import find_tokenizer, network
from imoe.compat.uni_perceiver.parameters import describe_count
from imoe.compat.uni_perceiver.scope import Scope
from imoe.compat.uni_perceiver.solver import solver
from imoe.compat.uni_perceiver.table import TABLE
from imoe.compat.uni_perceiver.tasks import Task, task_type, translate_task
from imoe.errors import ConfigError

# The original aborts on their defaults, and its recipes set them in the tasks that read them.
_SET_BY_TASKS = ('DATALOADER.UNIFIED_DATASET', 'DATALOADER.TIMESFORMER_AUG', 'DECODE_STRATEGY.NAME')


def recognizes(raw: Mapping) -> bool:
    return any(key in raw for key in ('_BASE_', 'TASKS', 'SHARED_TARGETS', 'MODEL', 'SOLVER'))


def translate(keys: Keys, world_size: int) -> dict[str, Any]:
    top = Scope(keys)
    scopes = [Scope(keys, f'{key}.') for key in keys.children('TASKS')]
    if not scopes:
        raise ConfigError('TASKS', 'found none, expected a list of tasks. A base file cannot run alone.')
    for scope in scopes:  # First, so that VQA is refused by its name, whatever else its file holds.
        task_type(scope)
    for key in _SET_BY_TASKS:
        if key not in top:
            keys.ignore(key, 'the tasks that need it have their own')
    trained = [scope for scope in scopes if scope['DATASETS.TRAIN']]
    strategy = top['DATALOADER.STRATEGY'] if len(trained) > 1 else 'turn'

    tokenizer = find_tokenizer(top)
    tasks = [translate_task(scope, tokenizer, together=strategy == 'turn') for scope in scopes]
    for index, task in enumerate(tasks):
        if any(task.name == other.name for other in tasks[:index]):
            task.scope.refuse('NAME', f'another task is called {task.name} too')
    model = network(top, tokenizer) | dict(tasks={task.name: task.settings for task in tasks})
    top.differ(describe_count(top, model))

    config = dict(model=model)
    if trained:
        config['train_data'] = _training(top, tasks, strategy)
    config |= _evaluation(top, tasks)
    if trained:
        config |= solver(top, model)
    for key, native in (('EVAL_PERIOD', 'eval_iter_period'), ('CHECKPOINT_PERIOD', 'checkpoint_config')):
        if native in config and f'SOLVER.{key}' not in top:
            top.warn(f'SOLVER.{key} is not set, and its default of 1 means after every update.')
    return copy.deepcopy(config | _start(top))


def _training(top: Scope, tasks: Sequence[Task], strategy: str) -> Section:
    for task in tasks:
        if not strategy and 'TRAIN' in task.data:
            task.data['TRAIN'] |= without_defaults(
                dict(weight=task.scope['DATALOADER.SAMPLING_WEIGHT']), weight=1
            )
    section = _section(tasks, 'TRAIN')
    if strategy and len(section.get('tasks', ())) > 1:
        section |= dict(sampling='round_robin', together=strategy == 'turn')
    if strategy.startswith('uniform'):
        top.differ(
            'Tasks are assigned to the processes round-robin. An update has the same tasks as in the '
            'original if their number divides that of the processes.'
        )
    section['num_workers'] = top['DATALOADER.NUM_WORKERS']
    top.differ('Samples come in the order that the seed gives in imoe, and annotations are never cached.')
    return without_defaults(section, num_workers=0, together=False)


def _evaluation(top: Scope, tasks: Sequence[Task]) -> dict[str, Any]:
    if not any(task.data.keys() - {'TRAIN'} for task in tasks):
        return {}
    config: dict[str, Any] = dict(val_data=_section(tasks, 'VAL', 'TEST'))
    if any({'VAL', 'TEST'} <= task.data.keys() for task in tasks):
        config['test_data'] = _section(tasks, 'TEST', 'VAL')
        top.differ('Of a task with both, training evaluates VAL, and `imoe test` evaluates TEST.')
    if any('TRAIN' in task.data for task in tasks):
        config['eval_iter_period'] = top['SOLVER.EVAL_PERIOD'] or None
    return without_defaults(config)


def _section(tasks: Sequence[Task], *splits: Split) -> Section:
    """A data section, with the first of ``splits`` that each task has."""
    found: dict[str, Section] = {}
    for split in reversed(splits):
        found |= {task.name: task.data[split] for task in tasks if split in task.data}
    return dict(tasks=found) if len(tasks) > 1 else dict(*found.values())


def _start(top: Scope) -> dict[str, Any]:
    weights = top['MODEL.WEIGHTS']
    seed = top['SEED']
    folder = 'OUTPUT_DIR' in top and top['OUTPUT_DIR']  # Its default would put all runs into one folder.
    if weights:
        top.differ('Dense weights are copied into experts.')
    else:
        top.assume(
            'The file names no weights, so they start at random. Give them by --set MODEL.WEIGHTS=PATH.',
            unless=('load_from', 'resume_from'),
        )
    path = top.locate(weights) if weights else None
    return without_defaults(dict(load_from=path, work_dir=folder or None, seed=seed if seed >= 0 else None))


FORMAT = Format('Uni-Perceiver', TABLE, '_BASE_', recognizes, translate)
