"""The sections ``train_data``, ``val_data`` and ``test_data``."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from imoe.arguments import NonNegativeInt, PositiveInt, at_most, check_value, construct, satisfies, under_key
from imoe.builder.ready import class_of
from imoe.config.settings import Section, Settings, refuse_replaced
from imoe.data import Loader, StreamedText
from imoe.data.loader import BatchSource, check_dataset
from imoe.data.mixture import Mixture, Sampling, Source
from imoe.data.vision import LabelledMedia, Media
from imoe.engine.evaluator import Evaluator, ValidationSet
from imoe.errors import ConfigError
from imoe.evaluation.unreadable import UnreadableCount
from imoe.limits import MOST_BATCH_SIZE, MOST_PROCESSES, MOST_UPDATE_SAMPLES
from imoe.logs import logger
from imoe.memory import explaining_memory
from imoe.parallel import World
from imoe.registry import DATASETS, METRICS
from imoe.seeding import seed_all

Datasets = Mapping[str | None, Any]  # By task. A section without tasks has its one dataset under None.
_Workers = Annotated[NonNegativeInt, at_most(MOST_PROCESSES)]
# For batches that are always full. Any other ends with its epoch, so a huge size means the whole dataset.
_FullBatchSize = Annotated[PositiveInt, at_most(MOST_BATCH_SIZE)]


@dataclass(frozen=True)
class _Data:
    dataset: Section
    batch_size: PositiveInt
    num_workers: _Workers = 0
    pin_memory: bool | None = None


@dataclass(frozen=True)
class _TrainData(_Data):
    global_batch_size: PositiveInt | None = None
    shuffle: bool = True
    drop_last: bool = False


@dataclass(frozen=True)
class _ValData(_Data):
    metrics: Sequence[Section] = ()


@dataclass(frozen=True)
class _TestData(_ValData):
    is_run_eval: bool = True


@dataclass(frozen=True)
class _TrainTask:
    dataset: Section
    batch_size: PositiveInt
    weight: Annotated[float, satisfies(lambda x: 0 < x < math.inf, 'a number above 0')] = 1.0
    shuffle: bool = True


@dataclass(frozen=True)
class _Tasks:
    tasks: dict[str, Section | None]  # None takes out a task that a base config has.


@dataclass(frozen=True)
class _TrainTasks(_Tasks):
    sampling: Sampling = 'weighted'
    together: bool = False
    global_micro_batches: PositiveInt | None = None
    num_workers: _Workers = 0
    pin_memory: bool | None = None


@dataclass(frozen=True)
class _TestTasks(_Tasks):
    is_run_eval: bool = True


# The schemas of a section with one dataset, of a section with tasks, and of each of those tasks.
SECTIONS = {
    'train_data': (_TrainData, _TrainTasks, _TrainTask),
    'val_data': (_ValData, _Tasks, _ValData),
    'test_data': (_TestData, _TestTasks, _ValData),
}
_REPLACED = {
    'samples_per_gpu': 'Use batch_size.',
    'workers_per_gpu': 'Use num_workers.',
    'data': 'Use dataset.',
    'sampler': 'The order follows from seed and shuffle.',
}


def check_data(settings: Settings) -> None:
    for key in SECTIONS:
        for task, data in read_parts(settings, key).items() if getattr(settings, key) is not None else ():
            where = _where(key, task)
            if key == 'train_data' and settings.by_iter:
                check_value(data.batch_size, _FullBatchSize, f'{where}.batch_size')
            DATASETS.check(data.dataset, f'{where}.dataset', _supplied(data, where))
            if class_of(DATASETS.lookup(data.dataset, f'{where}.dataset')[0]) is StreamedText:
                _check_streaming(settings, where)
            for index, metric in enumerate(getattr(data, 'metrics', ())):
                METRICS.check(metric, f'{where}.metrics[{index}]')
            if getattr(data, 'weight', 1) != 1 and read_section(settings, key).sampling == 'round_robin':
                raise ConfigError(f'{where}.weight', "has no effect with sampling='round_robin'. Use 1.")
    if settings.by_iter and (settings.train_data or {}).get('drop_last'):
        raise ConfigError('train_data.drop_last', 'has no effect with by_iter, where every update is full.')
    if settings.eval_iter_period and not validation_key(settings):
        raise ConfigError('eval_iter_period', 'has no effect without val_data. Set it to None.')


def _check_streaming(settings: Settings, where: str) -> None:
    reason = 'since the length of StreamedText is not known beforehand'
    if where != 'train_data':
        problem = "found 'StreamedText', which serves only as train_data.dataset. Use 'PackedText'."
        raise ConfigError(f'{where}.dataset.type', problem)
    if not settings.by_iter:
        raise ConfigError('by_iter', f'found False, expected True, {reason}.')
    if (settings.lr_config or {}).get('warmup_epochs'):
        raise ConfigError('lr_config.warmup_epochs', f'must be given in updates, {reason}.')


def read_section(settings: Settings, key: str) -> Any:
    section = getattr(settings, key)
    refuse_replaced(section, key, _REPLACED)
    if 'tasks' not in section:
        return construct(SECTIONS[key][0], section, key)
    for name in sorted(section.keys() & {'dataset', 'batch_size', 'metrics', 'shuffle'}):
        problem = 'cannot stand beside tasks: give each task its own. _delete_=True drops what a base has.'
        raise ConfigError(f'{key}.{name}', problem)
    if key == 'train_data' and 'global_batch_size' in section:
        raise ConfigError(f'{key}.global_batch_size', 'varies with the tasks. Use global_micro_batches.')
    return construct(SECTIONS[key][1], section, key)


def read_parts(settings: Settings, key: str) -> dict[Any, Any]:
    """What describes each dataset of a section, by task, or under None."""
    data = read_section(settings, key)
    if not isinstance(data, _Tasks):
        return {None: data}
    tasks = {name: section for name, section in data.tasks.items() if section is not None}
    if not tasks:
        raise ConfigError(
            f'{key}.tasks', 'found none, expected dict(NAME=dict(dataset=..., batch_size=...)).'
        )
    for name, section in tasks.items():
        if not (isinstance(name, str) and name) or '/' in name:
            raise ConfigError(f'{key}.tasks', f'found the name {name!r}, expected a string without a slash.')
        refuse_replaced(section, _where(key, name), _REPLACED)
    return {name: construct(SECTIONS[key][2], section, _where(key, name)) for name, section in tasks.items()}


def task_names(settings: Settings, key: str) -> list[str]:
    """Empty for a section with one dataset, or none."""
    return list(read_parts(settings, key)) if 'tasks' in (getattr(settings, key) or {}) else []


def validation_key(settings: Settings) -> str | None:
    """The section evaluated during training. As in iMIX, ``test_data`` serves if it is the only one."""
    if settings.val_data is not None:
        return 'val_data'
    return 'test_data' if settings.test_data and settings.test_data.get('is_run_eval', True) else None


def accumulation_steps(settings: Settings, data_ranks: int) -> int:
    """Micro-batches per rank and update."""
    data, given = read_section(settings, 'train_data'), settings.gradient_accumulation_steps
    name, at_once, product = 'global_micro_batches', data_ranks, f'{data_ranks} data-parallel ranks'
    if not isinstance(data, _Tasks):
        name, at_once = 'global_batch_size', data.batch_size * data_ranks
        product = f'batch_size {data.batch_size} x {product}'
    if (total := getattr(data, name)) is None:
        _check_update(settings, given or 1, 'gradient_accumulation_steps')
        return given or 1
    steps, rest = divmod(total, at_once)
    if rest:
        fitting = ' or '.join(str(n * at_once) for n in (steps, steps + 1) if n)
        problem = f'found {total}, expected a multiple of {product}, such as {fitting}.'
        raise ConfigError(f'train_data.{name}', problem)
    if given not in (None, steps):
        problem = f'found {given}, but {name} {total} over {product} makes {steps}.'
        raise ConfigError('gradient_accumulation_steps', f'{problem} Set one of the two to None.')
    _check_update(settings, steps, f'train_data.{name}')
    return steps


def _check_update(settings: Settings, steps: int, key: str) -> None:
    """A rank reads all its micro-batches of an update before it runs the first."""
    batch_size = min(part.batch_size for part in read_parts(settings, 'train_data').values())
    if settings.by_iter and steps * batch_size > MOST_UPDATE_SAMPLES:
        raise ConfigError(
            key,
            f'gives each rank {steps * batch_size:,} samples in an update, expected at most '
            f'{MOST_UPDATE_SAMPLES:,}, which is the limit.',
        )


def build_train_loader(settings: Settings, seed: int, world: World) -> BatchSource:
    key = 'train_data'
    data = read_section(settings, key)
    options = dict(
        accumulation=accumulation_steps(settings, world.data_ranks), seed=seed, **_reading(data, key, world)
    )
    if not isinstance(data, _TrainTasks):
        options |= dict(by_epoch=not settings.by_iter, shuffle=data.shuffle, drop_last=data.drop_last)
        dataset = _build_dataset(data, key)
        with under_key(key):
            return Loader(dataset, data.batch_size, key=key, **options)
    sources = {}
    for task, part in read_parts(settings, key).items():
        seed_all(seed, 'data', task)
        dataset = _build_dataset(part, _where(key, task))
        sources[task] = Source(dataset, part.batch_size, part.weight, part.shuffle)
    return Mixture(sources, sampling=data.sampling, together=data.together, **options)


def build_evaluator(settings: Settings, key: str, world: World) -> Evaluator:
    """Random masks and crops of validation data ignore the run's seed, so that runs can be compared."""
    sets = {}
    for task, data in read_parts(settings, key).items():
        seed_all('val')
        where = _where(key, task)
        metrics = [METRICS.build(metric, f'{where}.metrics[{i}]') for i, metric in enumerate(data.metrics)]
        dataset = _build_dataset(data, where)
        loader = Loader(
            dataset, data.batch_size, by_epoch=True, shuffle=False, key=where, **_reading(data, where, world)
        )
        if isinstance(dataset, Media):
            metrics.append(UnreadableCount())
        sets[task] = ValidationSet(loader, metrics)
    return Evaluator(sets)


def bind_datasets(model: Any, training: Datasets, evaluation: Datasets) -> None:
    """Show the datasets to a model that has ``bind_datasets(training, evaluation)``, task by task."""
    for task in {**training, **evaluation} if hasattr(model, 'bind_datasets') else ():
        named = {} if task is None else {'task': task}
        model.bind_datasets(training.get(task), evaluation.get(task), **named)


def check_vocabulary(model: Any, datasets: Datasets, key: str) -> None:
    """Refuse data whose token ids or classes are not the model's."""
    for task, dataset in datasets.items():
        where = _where(key, task)
        if isinstance(dataset, LabelledMedia):
            with under_key(f'{where}.dataset'):
                dataset.check_classes(
                    getattr(model, 'class_names', None), getattr(model, 'num_classes', None)
                )
        own, needed = getattr(model, 'vocab_size', None), getattr(dataset, 'vocab_size', None)
        if own and needed and own < needed:
            problem = f'found {own}, but the tokenizer of {where} has {needed} tokens.'
            raise ConfigError('model.vocab_size', problem)


def _where(key: str, task: str | None) -> str:
    return key if task is None else f'{key}.tasks.{task}'


def _supplied(data: Any, where: str) -> dict[str, bool]:
    """Images and videos are read differently for training, and the section already says which it is."""
    target, _ = DATASETS.lookup(data.dataset, f'{where}.dataset')
    is_media = isinstance(target, type) and issubclass(target, Media)
    return {'training': where.startswith('train_data')} if is_media else {}


def _build_dataset(data: Any, where: str) -> Any:
    try:
        with explaining_memory(f'{where}.dataset', 'while it was built', 'Check its sizes and its files.'):
            dataset = DATASETS.build(data.dataset, f'{where}.dataset', **_supplied(data, where))
    except OSError as error:
        raise ConfigError(f'{where}.dataset', str(error)) from error
    with under_key(where):
        check_dataset(dataset)
    if isinstance(dataset, Media) and dataset.training != (training := where.startswith('train_data')):
        logger.warning(f'{where}.dataset reads its files with training={not training}. Give it {training}.')
    return dataset


def _reading(data: Any, where: str, world: World) -> dict[str, Any]:
    if data.pin_memory and not data.num_workers:
        logger.warning(f'{where}.pin_memory has no effect without num_workers.')
    pin_memory = world.device.type == 'cuda' if data.pin_memory is None else data.pin_memory
    return dict(
        num_workers=data.num_workers, pin_memory=pin_memory, rank=world.data_rank, ranks=world.data_ranks
    )
