"""Check and build what the sections ``train_data``, ``val_data`` and ``test_data`` describe."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from torch import nn

from imoe.arguments import PositiveInt, at_most, check_arguments, check_value, parameters_of, under_key
from imoe.builder.ready import class_of, object_in
from imoe.builder.settings import Data, DataSection, RunSettings, TrainData, TrainTask, TrainTasks, ValData
from imoe.builder.tokenizers import with_placeholder_tokenizer, with_tokenizer
from imoe.config.settings import Section
from imoe.data.checks import check_dataset, needs_separation
from imoe.data.loader import BatchSource, Loader
from imoe.data.mixture import Mixture, TaskData
from imoe.engine.evaluator import Evaluator, ValidationSet
from imoe.errors import ConfigError
from imoe.evaluation.unreadable import UnreadableCount
from imoe.limits import MOST_BATCH_SIZE, MOST_UPDATE_SAMPLES
from imoe.logs import logger
from imoe.memory import explaining_memory
from imoe.parallel import World
from imoe.pretrained.source import Source, source_of
from imoe.protocols import (
    BindsDataset,
    BindsDatasets,
    ChecksClasses,
    HasClassCount,
    HasClassNames,
    HasVocabulary,
    SeparatesDocuments,
    SkipsUnreadable,
    Stream,
    StreamsTokens,
    Unpacks,
    offers,
)
from imoe.registry import COLLATE_FUNCTIONS, DATASETS, METRICS
from imoe.seeding import seed_all

# For batches that are always full. Any other ends with its epoch, so a huge size means the whole dataset.
_FullBatchSize = Annotated[PositiveInt, at_most(MOST_BATCH_SIZE)]


def check_data(settings: RunSettings) -> None:
    for section in settings.data_sections:
        for task, part in section.parts.items():
            key = section.key_of(task)
            if section is settings.train and settings.by_iter:
                check_value(part.batch_size, _FullBatchSize, f'{key}.batch_size')
            _check_dataset(part.dataset, key, settings)
            if part.collate_fn is not None:
                _collate_function(part.collate_fn, key)
            if isinstance(part, ValData):
                for index, metric in enumerate(part.metrics):
                    METRICS.check(metric, f'{key}.metrics[{index}]')
            if isinstance(part, TrainTask) and part.weight != 1 and section.options.sampling == 'round_robin':
                raise ConfigError(f'{key}.weight', "has no effect with sampling='round_robin'. Use 1.")
            if isinstance(part, TrainData) and part.drop_last and settings.by_iter:
                raise ConfigError(
                    f'{key}.drop_last', 'has no effect with by_iter, where every update is full.'
                )
    for key in ('eval_iter_period', 'eval_epoch_period', 'eval_begin'):
        if getattr(settings, key) and not settings.validation:
            raise ConfigError(key, 'has no effect without val_data. Set it to None.')
    if settings.eval_epoch_period and settings.by_iter:
        raise ConfigError('eval_epoch_period', 'has no effect with by_iter. Use eval_iter_period.')


def _check_dataset(dataset: Section, key: str, settings: RunSettings) -> None:
    if settings.starts_from_folder or _tokenizer_source(object_in(settings.model)):
        dataset = with_placeholder_tokenizer(dataset)
    DATASETS.check(dataset, f'{key}.dataset', _supplied(dataset, key))
    cls = class_of(DATASETS.lookup(dataset, f'{key}.dataset')[0])
    if not offers(cls, Stream):
        return
    name = cls.__name__  # type: ignore[attr-defined]
    if key != 'train_data':
        problem = f"found {name!r}, which serves only as train_data.dataset. Use 'PackedText'."
        raise ConfigError(f'{key}.dataset.type', problem)
    reason = f'since the length of {name} is not known beforehand'
    if not settings.by_iter:
        raise ConfigError('by_iter', f'found False, expected True, {reason}.')
    if (settings.scheduler or {}).get('warmup_epochs'):
        raise ConfigError('lr_config.warmup_epochs', f'must be given in updates, {reason}.')
    if (settings.scheduler or {}).get('by_epoch'):
        raise ConfigError('lr_config.by_epoch', f'found True, expected False, {reason}.')


def accumulation_steps(settings: RunSettings, data_ranks: int) -> int:
    """The gradient accumulation: micro-batches per rank and update."""
    assert settings.train
    options = settings.train.options
    factors = f'{data_ranks} data-parallel ranks'
    if isinstance(options, TrainTasks):
        name, total = 'global_micro_batches', options.global_micro_batches
        at_once = data_ranks
    else:
        name, total = 'global_batch_size', options.global_batch_size
        at_once = options.batch_size * data_ranks
        factors = f'batch_size {options.batch_size} x {factors}'

    given = settings.gradient_accumulation_steps
    key = 'gradient_accumulation_steps'
    steps = given or 1
    if total is not None:
        key = f'train_data.{name}'
        steps, rest = divmod(total, at_once)
        if rest:
            fitting = ' or '.join(str(n * at_once) for n in (steps, steps + 1) if n)
            raise ConfigError(key, f'found {total}, expected a multiple of {factors}, such as {fitting}.')
        if given not in (None, steps):
            problem = f'found {given}, but {name} {total} over {factors} makes {steps}.'
            raise ConfigError('gradient_accumulation_steps', f'{problem} Set one of the two to None.')

    # A rank reads all its micro-batches of an update before it runs the first.
    samples = steps * min(part.batch_size for part in settings.train.parts.values())
    if settings.by_iter and samples > MOST_UPDATE_SAMPLES:
        problem = (
            f'gives each rank {samples:,} samples in an update, expected at most {MOST_UPDATE_SAMPLES:,}'
        )
        raise ConfigError(key, f'{problem}, which is the limit.')
    return steps


def build_train_loader(model: nn.Module, settings: RunSettings, seed: int, world: World) -> BatchSource:
    assert settings.train
    key, options = settings.train.key, settings.train.options
    shared = _reading_options(options, key, world)
    shared.update(accumulation=accumulation_steps(settings, world.data_ranks), seed=seed)
    if isinstance(options, TrainData):
        seed_all(seed, 'data')
        dataset = _build_dataset(options, key, model)
        shared.update(by_epoch=not settings.by_iter, shuffle=options.shuffle, drop_last=options.drop_last)
        with under_key(key):
            return Loader(dataset, options.batch_size, key=key, **shared)
    sources = {}
    for task, part in settings.train.parts.items():
        assert task and isinstance(part, TrainTask)
        seed_all(seed, 'data', task)
        dataset = _build_dataset(part, settings.train.key_of(task), model)
        sources[task] = TaskData(dataset, part.batch_size, part.weight, part.shuffle)
    return Mixture(sources, sampling=options.sampling, together=options.together, **shared)


def build_evaluator(model: nn.Module, section: DataSection[Any, ValData], world: World) -> Evaluator:
    """Random masks and crops of validation data ignore the run's seed, so that runs can be compared."""
    sets = {}
    for task, part in section.parts.items():
        seed_all('val')
        key = section.key_of(task)
        metrics = [METRICS.build(metric, f'{key}.metrics[{i}]') for i, metric in enumerate(part.metrics)]
        dataset = _build_dataset(part, key, model)
        for index, metric in enumerate(metrics):
            if offers(metric, BindsDataset):
                with under_key(f'{key}.metrics[{index}]'):
                    metric.bind_dataset(dataset)
        options = _reading_options(part, key, world)
        loader = Loader(dataset, part.batch_size, by_epoch=True, shuffle=False, key=key, **options)
        if offers(type(dataset), SkipsUnreadable):
            metrics.append(UnreadableCount())
        sets[task] = ValidationSet(loader, metrics)
    return Evaluator(sets)


def bind_datasets(model: nn.Module, loader: BatchSource | None, evaluator: Evaluator | None) -> None:
    """Show the datasets to a model that asks for them, task by task."""
    if not offers(model, BindsDatasets):
        return
    training = loader.datasets if loader else {}
    evaluation = evaluator.datasets if evaluator else {}
    for task in {**training, **evaluation}:
        named = {} if task is None else {'task': task}
        model.bind_datasets(training.get(task), evaluation.get(task), **named)


def _check_vocabulary(model: nn.Module, dataset: Any, key: str) -> None:
    """Refuse data whose token ids or classes are not the model's."""
    if offers(type(dataset), ChecksClasses):
        names = model.class_names if offers(model, HasClassNames) else None
        count = model.num_classes if offers(model, HasClassCount) else None
        with under_key(f'{key}.dataset'):
            dataset.check_classes(names, count)
    size = model.vocab_size if offers(model, HasVocabulary) else None
    if size and offers(dataset, HasVocabulary) and size < dataset.vocab_size:
        problem = f'found {size}, but the tokenizer of {key} has {dataset.vocab_size} tokens.'
        raise ConfigError('model.vocab_size', problem)


def _supplied(dataset: Section, key: str) -> dict[str, bool]:
    """Images and videos are read differently for training, and the section already says which it is."""
    target, _ = DATASETS.lookup(dataset, f'{key}.dataset')
    return {'training': key.startswith('train_data')} if offers(target, SkipsUnreadable) else {}


def _tokenizer_source(model: Any) -> Source | None:
    """The folder that the model was built from. One that only gave it weights leaves the datasets alone."""
    source = source_of(model)
    return source if source and source.backend else None


def _keep_documents_apart(model: nn.Module, dataset: Any, key: str) -> None:
    """Unpack or refuse rows of several documents, if those would see each other in this model."""
    if not needs_separation(dataset):
        return
    if not offers(model, SeparatesDocuments) or model.separates_documents:
        return
    leak = "this model lets a row's documents see each other"
    if not offers(dataset, Unpacks):
        problem = f'this {type(dataset).__name__} needs its documents kept apart, but {leak}.'
        raise ConfigError(f'{key}.dataset', f'{problem} Switch that option off.')
    with under_key(f'{key}.dataset'):
        dataset.unpack()
    logger.warning(f'{key}.dataset runs unpacked, with one document in a row, since {leak}.')


def _within_positions(section: Section, key: str, model: nn.Module) -> Section:
    """Where rows hold whole documents, ``seq_len`` is only a bound, so one config can serve any model."""
    limit = model.max_positions if offers(model, StreamsTokens) else None
    seq_len = section.get('seq_len') if offers(DATASETS.lookup(section, key)[0], Unpacks) else None
    if not (limit and seq_len) or seq_len <= limit:
        return section
    logger.warning(f"{key}.seq_len is lowered from {seq_len} to the model's {limit} positions.")
    return {**section, 'seq_len': limit}


def _collate_function(given: Any, key: str) -> Callable[[list[Any]], Any]:
    """Of ``collate_fn``: a function, or ``dict(type=NAME, ...)`` with its further arguments."""
    key = f'{key}.collate_fn'
    function, arguments = COLLATE_FUNCTIONS.lookup({'type': given} if callable(given) else given, key)
    check_arguments(function, arguments, key, supplied=list(parameters_of(function)[0])[:1])
    return functools.partial(function, **arguments)


def _build_dataset(part: Data | TrainTask, key: str, model: nn.Module) -> Any:
    section = _within_positions(part.dataset, f'{key}.dataset', model)
    if source := _tokenizer_source(model):
        section = with_tokenizer(section, source, f'{key}.dataset')
    try:
        with explaining_memory(f'{key}.dataset', 'while it was built', 'Check its sizes and its files.'):
            dataset = DATASETS.build(section, f'{key}.dataset', **_supplied(section, key))
    except OSError as error:
        raise ConfigError(f'{key}.dataset', str(error)) from error
    if part.collate_fn is not None:
        dataset.collate = _collate_function(part.collate_fn, key)
    _keep_documents_apart(model, dataset, key)
    with under_key(key):
        check_dataset(dataset)
    training = key.startswith('train_data')
    if offers(type(dataset), SkipsUnreadable) and dataset.training != training:
        logger.warning(f'{key}.dataset reads its files with training={not training}. Give it {training}.')
    _check_vocabulary(model, dataset, key)
    return dataset


def _reading_options(data: Data | TrainTasks, key: str, world: World) -> dict[str, Any]:
    if data.pin_memory and not data.num_workers:
        logger.warning(f'{key}.pin_memory has no effect without num_workers.')
    pin_memory = world.device.type == 'cuda' if data.pin_memory is None else data.pin_memory
    return dict(
        num_workers=data.num_workers, pin_memory=pin_memory, rank=world.data_rank, ranks=world.data_ranks
    )
