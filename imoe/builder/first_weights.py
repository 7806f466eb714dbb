"""Leave undrawn the weights that a checkpoint is about to replace, without changing any result.

Each part of a model is drawn from a seed of its own, so one can be left out, or drawn later. Code that
runs before the load may read the weights, though, so all are drawn unless it ``ignores_weights``.
"""

from collections.abc import Callable, Collection

import torch
from torch import nn

from imoe.builder.hooks import optimizer_hook_class
from imoe.builder.ready import class_of, share_weights
from imoe.builder.settings import RunSettings
from imoe.checkpoint.shards import fill
from imoe.layers.modules import blocks_of
from imoe.parallel import World
from imoe.parallel.initialization import Initializer
from imoe.pretrained.source import source_of
from imoe.protocols import ConvertsWeights, ReadsWeights, RenamesWeights, may_read_weights, offers
from imoe.registry import OPTIMIZERS
from imoe.seeding import preserving_random_state


def skipped_for_loading(model: nn.Module) -> list[str]:
    """The blocks. The rest is drawn last, and what follows goes on from the random state that it leaves.

    A model that was built from a folder skips the rest too.
    """
    if any(map(may_read_weights, _weight_readers(model))):
        return []
    return [*blocks_of(model), ''] if source_of(model) else list(blocks_of(model))


def skipped_parts(model: nn.Module, settings: RunSettings, resuming: bool) -> list[str]:
    """Those of a run. A resume skips all parts, since the run seeds whatever follows."""
    if not resuming:
        loads = settings.load_from is not None or settings.starts_from_folder
        return skipped_for_loading(model) if loads else []
    readers = [*_weight_readers(model), *(hook.cls.prepare for hook in settings.hooks)]
    readers.append(class_of(optimizer_hook_class(settings)).prepare)
    optimizer = class_of(OPTIMIZERS.lookup(settings.optimizer, 'optimizer')[0])
    if optimizer not in vars(torch.optim).values():  # torch's read no values, and carry no mark.
        readers.append(optimizer)
    return [] if any(map(may_read_weights, readers)) else [*blocks_of(model), '']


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


def _weight_readers(model: nn.Module) -> list[Callable]:
    """The methods by which a model takes part in reading weights."""
    readers: list[Callable] = [part.conversions for part in model.modules() if offers(part, ConvertsWeights)]
    if offers(model, ReadsWeights):
        readers.append(model.foreign_weights)
    if offers(model, RenamesWeights):
        readers.append(model.rename_weights)
    return readers
