"""The model, and all that the config says about how it runs."""

import contextlib
import functools
from collections.abc import Collection

import torch
from torch import nn

from imoe.arguments import check_arguments, under_key
from imoe.builder.first_weights import draw_the_rest, skipped_for_loading
from imoe.builder.precision import warn_without_tf32
from imoe.builder.settings import RunSettings
from imoe.builder.tasks import check_tasks
from imoe.builder.tuning import tune
from imoe.checkpoint import Checkpoint, LoadReport, load_weights
from imoe.checkpoint.frozen import Base
from imoe.config.settings import Settings
from imoe.engine.executor import Executor
from imoe.errors import ConfigError
from imoe.layers import recompute, upcycle
from imoe.layers.modules import blocks_of
from imoe.layers.replacing import check_upcycle
from imoe.layers.tuning import is_tuned, untuned
from imoe.layers.upcycled import upcycled_layers
from imoe.logs import logger
from imoe.memory import explaining_memory, is_failed_allocation, require_memory
from imoe.parallel import World
from imoe.parallel.checks import check_layout
from imoe.parallel.initialization import Initializer, move_to_meta
from imoe.parallel.parallelize import parallelize
from imoe.parallel.replica import ShardedReplica
from imoe.pretrained.source import source_of
from imoe.protocols import InitializesByBlock, InitializesForTraining, StartsFromFolder, offers
from imoe.registry import MODEL_TRANSFORMS, MODELS
from imoe.seeding import seed_all

_SMALLER = "Check the model's sizes. `imoe train CONFIG --dry-run` shows what each rank needs."


def check_model_settings(settings: RunSettings) -> None:
    MODELS.check(settings.model, 'model')
    for index, entry in enumerate(settings.model_transforms or ()):
        MODEL_TRANSFORMS.check(entry, f'model_transforms[{index}]', supplied=['model'])
    if settings.upcycle is not None:
        check_upcycle(settings.upcycle, 'upcycle')
    if isinstance(settings.compile, dict):
        check_arguments(torch.compile, settings.compile, 'compile', supplied=['model'])


def build_model(settings: RunSettings, seed: int, world_size: int = 1, meta: bool = False) -> nn.Module:
    """The whole model, transformed and then checked against the layout and the tasks.

    It is on the meta device if asked, or if its blocks can be initialized one by one.
    """
    model = _construct(settings, seed, meta)
    if settings.train and not _is_meta(model) and offers(model, InitializesForTraining):
        with under_key('model'):
            model.initialize_for_training()
    with torch.device('meta') if _is_meta(model) else contextlib.nullcontext():
        _transform(model, settings)
    tune(model, settings, seed)
    if settings.layout.model_ranks > 1 and upcycled_layers(model):
        problem = 'works with fsdp and expert, but not with tensor, context or pipeline parallelism.'
        raise ConfigError('upcycle', f'{problem} A built-in model takes all of them with model.moe.')
    check_layout(model, settings.layout)
    check_tasks(model, settings, world_size)
    return model


@explaining_memory('model', 'while it was built', _SMALLER)
def _construct(settings: Settings, seed: int, meta: bool) -> nn.Module:
    model = None
    target = MODELS.lookup(settings.model, 'model')[0]
    if meta or offers(target, InitializesByBlock) or offers(target, StartsFromFolder):
        seed_all(seed, 'model')
        try:
            with torch.device('meta'):
                model = MODELS.build(settings.model, 'model')
        except (RuntimeError, TypeError) as error:  # A constructor that reads its tensors needs real ones.
            if is_failed_allocation(error):
                raise
            logger.warning(
                f'The model is built whole, since its constructor fails on the meta device: {error}'
            )
    if model is None:
        model = _construct_whole(settings, seed)
        model = move_to_meta(model) if meta else model
    if not isinstance(model, nn.Module):
        raise ConfigError('model.type', f'built a {type(model).__name__}, expected a torch.nn.Module.')
    return model


def _construct_whole(settings: Settings, seed: int) -> nn.Module:
    seed_all(seed, 'model')
    return MODELS.build(settings.model, 'model')


def _transform(model: nn.Module, settings: Settings) -> None:
    for index, entry in enumerate(settings.model_transforms or ()):
        key = f'model_transforms[{index}]'
        result = MODEL_TRANSFORMS.build(entry, key, model=model)
        if result is not None and result is not model:
            raise ConfigError(key, f'returned a {type(result).__name__}, but must change the model in place.')
    if settings.upcycle is not None:
        with under_key('upcycle'):
            upcycle(model, **settings.upcycle)


def _is_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def initializer_for(
    model: nn.Module, settings: Settings, seed: int, skipped: Collection[str] = ()
) -> Initializer | None:
    """What gives the result of ``build_model`` its weights, unless it has them."""
    is_by_block = offers(model, InitializesByBlock)
    if not (is_by_block and _is_meta(model)):
        return None
    construct = None if source_of(model) else functools.partial(_construct_whole, settings, seed)
    if not settings.transforms_model:
        with untuned(model):
            return Initializer(model, seed, skipped, construct=construct)
    original = _construct(settings, seed, meta=True)
    return Initializer(original, seed, skipped, functools.partial(_transform, settings=settings), construct)


@explaining_memory('model', 'while its weights were made', _SMALLER)
def place_model(
    model: nn.Module, settings: RunSettings, seed: int, world: World, initializer: Initializer | None = None
) -> Executor:
    """Give the result of ``build_model`` its weights, and cut it down to this rank's part.

    Args:
        initializer: In place of one that draws every weight from ``seed``.
    """
    if world.device.type != 'meta' and _is_meta(model):
        weights = fair_share(sum(parameter.nbytes for parameter in model.parameters()), world)
        require_memory(weights, world.device, 'model', 'its weights', _SMALLER)
        initializer = initializer or initializer_for(model, settings, seed)
    has_blocks = bool(blocks_of(model))

    def prepare(part: str) -> None:
        module = model.get_submodule(part)
        if initializer:
            initializer.fill(model, part, world.device)
        else:
            module.to(world.device)
        if has_blocks and not part:  # Only a model without blocks is checkpointed or compiled as a whole.
            return
        if settings.recompute:
            recompute(module)
        if settings.compile is not False:
            module.compile(**settings.compile if isinstance(settings.compile, dict) else {})

    if settings.tf32 and world.device.type != 'meta':
        warn_without_tf32(world.device)
    dtype = settings.autocast_dtype
    replica = parallelize(model, world, prepare, dtype, settings.find_unused_parameters)
    if initializer and initializer.skips:
        draw_the_rest(model, initializer, world)
    if not (world.layout.has_stages and isinstance(replica, ShardedReplica)):
        return Executor(replica, dtype)
    from imoe.engine.pipeline_executor import PipelineExecutor  # torch's pipelining is slow to import.

    return PipelineExecutor(replica, dtype)


def place_for_loading(model: nn.Module, settings: RunSettings, world: World) -> Executor:
    """As ``place_model``, for a model whose whole state dict is about to be loaded."""
    initializer = initializer_for(model, settings, 0, skipped_for_loading(model))
    return place_model(model, settings, 0, world, initializer)


def fair_share(size: int, world: World) -> int:
    """The fewest bytes that the fullest rank holds, of ``size`` bytes that are sharded like the weights."""
    return size // world.layout.weight_shards(world.size)


def load_initial_weights(model: nn.Module, settings: RunSettings) -> LoadReport | None:
    """Read ``load_from``, if there is one."""
    source = settings.initial_weights
    if source is None:
        return None
    with explaining_memory('load_from', 'while it was read', _SMALLER), under_key('load_from'):
        return load_weights(model, source.path, source.allow_missing, strict=source.strict)


def base_weights(model: nn.Module, start: Checkpoint | LoadReport | None, world: World) -> Base | None:
    """What checkpoints may leave out under ``tuned_only``, in a run that began with ``start``."""
    if isinstance(start, Checkpoint):
        base = start.base()
        if base is None and not is_tuned(model):
            logger.warning(
                'The resumed checkpoint holds all weights, so later ones do too, despite tuned_only.'
            )
        return base
    if start is None and is_tuned(model):
        logger.info('Checkpoints hold the frozen weights too, since no file gave them.')
        return None
    if start is None or start.path is None:
        raise ConfigError('checkpoint_config.tuned_only', 'needs load_from, which gives the other weights.')
    # A resized table may come out otherwise on another machine, so whatever was converted is saved.
    base = Base.of(model, start.path, set(start.loaded) - set(start.converted))
    if not any(world.gather(bool(base.tensors))):
        if is_tuned(model):
            return None
        problem = 'would leave nothing out: no weight of load_from is frozen. Set optimizer.trainable.'
        raise ConfigError('checkpoint_config.tuned_only', problem)
    logger.info(f'Checkpoints leave out the frozen weights, and need {base.path} for them. Keep it.')
    return base
