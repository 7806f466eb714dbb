"""The sections ``train_data``, ``val_data`` and ``test_data``."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from imoe.arguments import NonNegativeInt, PositiveInt, construct, under_key
from imoe.config.settings import Section, Settings, refuse_replaced
from imoe.data import Loader
from imoe.data.vision import LabelledMedia
from imoe.engine.evaluator import Evaluator
from imoe.errors import ConfigError
from imoe.evaluation.unreadable import UnreadableCount
from imoe.parallel import World
from imoe.registry import DATASETS, METRICS

logger = logging.getLogger('imoe')


@dataclass(frozen=True)
class _Data:
    dataset: Section
    batch_size: PositiveInt
    num_workers: NonNegativeInt = 0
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


_SCHEMAS = {'train_data': _TrainData, 'val_data': _ValData, 'test_data': _TestData}
_REPLACED = {
    'samples_per_gpu': 'Use batch_size.',
    'workers_per_gpu': 'Use num_workers.',
    'data': 'Use dataset.',
    'sampler': 'The order follows from seed and shuffle.',
}


def check_data(settings: Settings) -> None:
    for key in _SCHEMAS:
        if getattr(settings, key) is not None:
            data = _read(settings, key)
            DATASETS.check(data.dataset, f'{key}.dataset', _supplied(data, key))
            for index, metric in enumerate(getattr(data, 'metrics', ())):
                METRICS.check(metric, f'{key}.metrics[{index}]')
    if settings.by_iter and (settings.train_data or {}).get('drop_last'):
        raise ConfigError('train_data.drop_last', 'has no effect with by_iter, where every update is full.')
    if settings.eval_iter_period and not validation_key(settings):
        raise ConfigError('eval_iter_period', 'has no effect without val_data. Set it to None.')


def validation_key(settings: Settings) -> str | None:
    """The section evaluated during training. As in iMIX, ``test_data`` serves if it is the only one."""
    if settings.val_data is not None:
        return 'val_data'
    return 'test_data' if settings.test_data and settings.test_data.get('is_run_eval', True) else None


def accumulation_steps(settings: Settings, data_ranks: int) -> int:
    """Micro-batches per rank and update."""
    data, given = _read(settings, 'train_data'), settings.gradient_accumulation_steps
    if data.global_batch_size is None:
        return given or 1
    at_once = data.batch_size * data_ranks
    steps, rest = divmod(data.global_batch_size, at_once)
    product = f'batch_size {data.batch_size} x {data_ranks} data-parallel ranks'
    if rest:
        fitting = ' or '.join(str(n * at_once) for n in (steps, steps + 1) if n)
        problem = f'found {data.global_batch_size}, expected a multiple of {product}, such as {fitting}.'
        raise ConfigError('train_data.global_batch_size', problem)
    if given not in (None, steps):
        problem = (
            f'found {given}, but global_batch_size {data.global_batch_size} over {product} makes {steps}.'
        )
        raise ConfigError('gradient_accumulation_steps', f'{problem} Set one of the two to None.')
    return steps


def build_train_loader(settings: Settings, seed: int, world: World) -> Loader:
    data = _read(settings, 'train_data')
    options = dict(
        accumulation=accumulation_steps(settings, world.data_ranks),
        by_epoch=not settings.by_iter,
        shuffle=data.shuffle,
        drop_last=data.drop_last,
        seed=seed,
    )
    return _build_loader(data, 'train_data', world, options)


def build_evaluator(settings: Settings, key: str, world: World) -> Evaluator:
    """Random masks and crops of validation data ignore the run's seed, so that runs can be compared."""
    data = _read(settings, key)
    metrics = [METRICS.build(metric, f'{key}.metrics[{index}]') for index, metric in enumerate(data.metrics)]
    loader = _build_loader(data, key, world, dict(by_epoch=True, shuffle=False))
    if isinstance(loader.dataset, LabelledMedia):
        metrics.append(UnreadableCount())
    return Evaluator(loader, metrics)


def bind_datasets(model: Any, training: Loader | None, evaluation: Loader | None) -> None:
    """Show the data sets to a model that has ``bind_datasets(training, evaluation)``. Either may be None."""
    if hasattr(model, 'bind_datasets'):
        model.bind_datasets(
            *(None if loader is None else loader.dataset for loader in (training, evaluation))
        )


def check_vocabulary(model: Any, loader: Loader, key: str) -> None:
    """Refuse data whose token ids or classes are not the model's."""
    if isinstance(loader.dataset, LabelledMedia):
        with under_key(f'{key}.dataset'):
            loader.dataset.check_classes(
                getattr(model, 'class_names', None), getattr(model, 'num_classes', None)
            )
    own, needed = getattr(model, 'vocab_size', None), getattr(loader.dataset, 'vocab_size', None)
    if own and needed and own < needed:
        raise ConfigError('model.vocab_size', f'found {own}, but the tokenizer of {key} has {needed} tokens.')


def _read(settings: Settings, key: str) -> Any:
    refuse_replaced(getattr(settings, key), key, _REPLACED)
    return construct(_SCHEMAS[key], getattr(settings, key), key)


def _supplied(data: _Data, key: str) -> dict[str, bool]:
    """Images and videos are read differently for training, and the section already says which it is."""
    target, _ = DATASETS.lookup(data.dataset, f'{key}.dataset')
    is_media = isinstance(target, type) and issubclass(target, LabelledMedia)
    return {'training': key == 'train_data'} if is_media else {}


def _build_loader(data: _Data, key: str, world: World, options: dict[str, Any]) -> Loader:
    try:
        dataset = DATASETS.build(data.dataset, f'{key}.dataset', **_supplied(data, key))
    except OSError as error:
        raise ConfigError(f'{key}.dataset', str(error)) from error
    if data.pin_memory and not data.num_workers:
        logger.warning(f'{key}.pin_memory has no effect without num_workers.')
    pin_memory = world.device.type == 'cuda' if data.pin_memory is None else data.pin_memory
    with under_key(key):
        return Loader(
            dataset,
            data.batch_size,
            num_workers=data.num_workers,
            pin_memory=pin_memory,
            rank=world.data_rank,
            ranks=world.data_ranks,
            **options,
        )
