"""The model, and all that the config says about how it runs."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from imoe.arguments import check_arguments, construct, under_key
from imoe.builder.world import read_layout
from imoe.checkpoint import load_weights
from imoe.config.settings import PathLike, Settings
from imoe.engine.executor import Executor
from imoe.errors import ConfigError
from imoe.layers import recompute
from imoe.parallel import World
from imoe.parallel.initialization import Initializer, blocks_of, can_initialize_by_part, move_to_meta
from imoe.parallel.parallelize import StagedReplica, parallelize
from imoe.registry import MODELS
from imoe.seeding import seed_all

logger = logging.getLogger('imoe')


@dataclass(frozen=True)
class _LoadFrom:
    path: PathLike
    allow_missing: Sequence[str] = ()
    strict: bool = False


def check_model(settings: Settings) -> None:
    MODELS.check(settings.model, 'model')
    read_layout(settings)
    if isinstance(settings.load_from, dict):
        check_arguments(_LoadFrom, settings.load_from, 'load_from')
    if isinstance(settings.compile, dict):
        check_arguments(torch.compile, settings.compile, 'compile', supplied=['model'])


def construct_model(settings: Settings, seed: int, meta: bool = False) -> nn.Module:
    """The whole model: on the meta device if asked, or if its parts can be initialised one by one."""
    model = None
    if meta or can_initialize_by_part(MODELS.lookup(settings.model, 'model')[0]):
        seed_all(seed, 'model')
        try:
            with torch.device('meta'):
                model = MODELS.build(settings.model, 'model')
        except (RuntimeError, TypeError) as error:  # A constructor that reads its tensors needs real ones.
            logger.warning(
                f'The model is built whole, since its constructor fails on the meta device: {error}'
            )
    if model is None:
        seed_all(seed, 'model')
        model = MODELS.build(settings.model, 'model')
        model = move_to_meta(model) if meta else model
    if not isinstance(model, nn.Module):
        raise ConfigError('model.type', f'built a {type(model).__name__}, expected a torch.nn.Module.')
    return model


def place_model(model: nn.Module, settings: Settings, seed: int, world: World) -> Executor:
    """Give the result of ``construct_model`` its weights, and cut it down to this rank's part."""
    real, dtype = world.device.type != 'meta', autocast_dtype(settings)
    unset = any(parameter.is_meta for parameter in model.parameters())
    initializer = Initializer(model, seed) if real and unset and can_initialize_by_part(model) else None
    has_blocks = bool(blocks_of(model))

    def prepare(part: str) -> None:
        module = model.get_submodule(part)
        if initializer:
            initializer.fill(model, part, world.device)
        else:
            module.to(world.device)
        if settings.recompute and (part or not has_blocks):
            recompute(module)
        if settings.compile is not False and (part or not has_blocks):
            module.compile(**settings.compile if isinstance(settings.compile, dict) else {})

    replica = parallelize(model, world, prepare, dtype, settings.find_unused_parameters)
    if not isinstance(replica, StagedReplica):
        return Executor(replica, dtype)
    from imoe.engine.staged_executor import StagedExecutor  # torch's pipelining is slow to import.

    return StagedExecutor(replica, dtype)


def autocast_dtype(settings: Settings) -> torch.dtype | None:
    return torch.float16 if settings.fp16 is not None else torch.bfloat16 if settings.bf16 else None


def load_initial_weights(model: nn.Module, settings: Settings) -> list[str]:
    """Read ``load_from``, and return the names that it filled."""
    section = settings.load_from if isinstance(settings.load_from, dict) else {'path': settings.load_from}
    source = construct(_LoadFrom, section, 'load_from')
    with under_key('load_from'):
        return load_weights(model, source.path, source.allow_missing, strict=source.strict).loaded


def warn_if_slow(dtype: torch.dtype | None, device: torch.device) -> None:
    """Most CPUs emulate half precision. Timing one product finds that out on any of them."""
    if dtype is None or device.type != 'cpu':
        return

    def seconds(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        return time.perf_counter() - started

    half, full = (
        min(seconds(torch.ones(256, 256, dtype=d)) for _ in range(3)) for d in (dtype, torch.float32)
    )
    if half > 1.5 * full:
        off = 'fp16=None' if dtype == torch.float16 else 'bf16=False'
        logger.warning(
            f'On this CPU {dtype} products are {half / full:.0f} times slower than fp32. Try {off}.'
        )
