"""Leave undrawn the weights that a checkpoint is about to replace, without changing any result.

Each part of a model is drawn from a seed of its own, so one can be left out, or drawn later. Code of the
user's that runs before the load may read the weights, though, and then everything is drawn.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from imoe.builder.ready import class_of, share_weights
from imoe.builder.settings import RunSettings
from imoe.checkpoint.shards import fill
from imoe.layers.modules import blocks_of
from imoe.parallel import World
from imoe.parallel.initialization import Initializer
from imoe.registry import OPTIMIZERS
from imoe.seeding import preserving_random_state


def skipped_for_loading(model: nn.Module) -> list[str]:
    """The blocks. The rest is drawn last, and what follows goes on from the random state that it leaves."""
    return [] if any(map(_is_users, _readers_in(model))) else list(blocks_of(model))


def skipped_parts(model: nn.Module, settings: RunSettings, resuming: bool) -> list[str]:
    """Those of a run. A resume skips all parts, since the run seeds whatever follows."""
    if not resuming:
        return [] if settings.load_from is None else skipped_for_loading(model)
    optimizer = class_of(OPTIMIZERS.lookup(settings.optimizer, 'optimizer')[0])
    readers = [*_readers_in(model), optimizer, *(hook.cls.prepare for hook in settings.hooks)]
    return [] if any(map(_is_users, readers)) else [*blocks_of(model), '']


@torch.no_grad()
def draw_the_rest(
    model: nn.Module, initializer: Initializer, world: World, loaded: Collection[str] | None = None
) -> None:
    """Draw the skipped tensors of a placed model that a checkpoint does not fill.

    Args:
        loaded: The names that were filled. Before the load, None stands for the whole state dict, which
            lacks non-persistent buffers and whatever its hooks replace with a copy.
    """
    state = model.state_dict(keep_vars=True)
    kept = {id(state[name]) for name in (state if loaded is None else state.keys() & loaded)}
    has_drawn = False
    with preserving_random_state(world.device):
        for tensor, whole in initializer.draw_skipped(model, lambda tensor: id(tensor) not in kept):
            fill(tensor, whole)
            has_drawn = True
    if has_drawn and not world.layout.is_sharded:
        share_weights(model, world)  # As DDP did when it began, since CPUs differ in the last bit.


def _readers_in(model: nn.Module) -> list[Any]:
    """The methods by which a model takes part in reading weights."""
    names = 'conversions', 'foreign_weights', 'rename_weights'
    return [getattr(module, name) for module in model.modules() for name in names if hasattr(module, name)]


def _is_users(code: Any) -> bool:
    return str(getattr(code, '__module__', None)).partition('.')[0] not in ('imoe', 'torch')
