"""What a checkpoint holds: a model and an optimizer as trees, and the checks that they pass first."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from imoe.checkpoint.frozen import Base
from imoe.checkpoint.tree import describe, walk
from imoe.errors import RunError, UserError
from imoe.parallel.world import World
from imoe.tensors import local


@dataclass
class Contents:
    """Everything that a run needs to continue.

    Attributes:
        model: This rank's model, without DDP or compile wrappers. Pipeline stages hold different names.
        optimizer: Only its state per parameter is saved; hyperparameters come from the config.
        state: A tree of plain data and tensors that is the same on all ranks, except that its dicts may
            have different keys on different pipeline stages.
        rank_state: A tree that differs from rank to rank, such as the state of random generators.
        base: Where the model's frozen weights came from. Those that are unchanged are then left out.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None
    state: Any = field(default_factory=dict)
    rank_state: Any = None
    base: Base | None = None


def model_tree(model: nn.Module) -> dict[str, Any]:
    """The state dict with the live parameters and buffers in it, tied ones under each of their names."""
    tree = dict(model.state_dict(keep_vars=True))
    for name, value in tree.items():
        if isinstance(value, torch.Tensor) and local(value).is_meta:
            raise UserError(
                f"The model's {name} is on the meta device and has no data: call to_empty() first."
            )
    return tree


def all_shapes(targets: dict[str, Any], world: World) -> dict[str, tuple[int, ...] | None]:
    """The shape under each name of any rank's model. None marks a module's extra state."""
    mine = {
        name: None
        if name.endswith('_extra_state') or not isinstance(value, torch.Tensor)
        else tuple(value.shape)
        for name, value in targets.items()
    }
    return gather_dicts(mine, world)


def gather_dicts(own: dict[str, Any], world: World) -> dict[str, Any]:
    """The union of all ranks' dicts. A collective."""
    return {name: value for of_rank in world.gather(own) for name, value in of_rank.items()}


def hand_over(model: nn.Module, filled: dict[str, Any]) -> None:
    """Gives the model those entries of its state dict that were copies, made by a hook or as extra state."""
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    copies = {name: value for name, value in filled.items() if id(value) not in live}
    if copies:
        model.load_state_dict(copies, strict=False)


def optimized(
    weights: dict[str, Any], optimizer: torch.optim.Optimizer
) -> list[tuple[list[str], torch.Tensor, dict[str, Any]]]:
    """The names, the parameter and the group of each parameter of the optimizer."""
    names: dict[int, list[str]] = {}
    for name, value in weights.items():
        names.setdefault(id(value), []).append(name)
    found = []
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group['params']:
            if id(parameter) not in names:
                raise UserError(
                    f'Group {index} of the optimizer has a parameter of shape {tuple(parameter.shape)} that '
                    "is not in the model's state dict, so a checkpoint has no name for it."
                )
            found.append((names[id(parameter)], parameter, group))
    return found


def optimizer_tree(weights: dict[str, Any], optimizer: torch.optim.Optimizer | None) -> dict[str, Any] | None:
    """The optimizer's state by parameter name. That of ``inner_optimizers`` lies inside it."""
    if optimizer is None:
        return None
    inner = inner_optimizers(optimizer)
    tree: dict[str, Any] = {}
    for names, parameter, _ in optimized(weights, optimizer):
        state = dict(optimizer.state.get(parameter, {}))
        state |= {
            key: dict(held.state[parameter]) for key, held in inner.items() if held.state.get(parameter)
        }
        if state:
            tree |= dict.fromkeys(names, state)
    return tree


def inner_optimizers(optimizer: torch.optim.Optimizer) -> dict[str, torch.optim.Optimizer]:
    """The optimizers that this one wraps, as SAM does, each under a dot and the name of its attribute."""
    return {
        f'.{name}': value
        for name, value in vars(optimizer).items()
        if isinstance(value, torch.optim.Optimizer) and value.state is not optimizer.state
    }


def refuse_non_finite(weights: dict[str, Any], moments: dict[str, Any] | None) -> None:
    """Raises RunError for NaN anywhere, and for infinity anywhere but in a buffer, which may be a mask."""
    for root, tree in ('model', weights), ('optimizer', moments):
        for path, value in walk(tree):
            may_be_infinite = root == 'model' and not isinstance(value, nn.Parameter)
            for extreme in _extremes(value):
                if math.isnan(extreme) or (math.isinf(extreme) and not may_be_infinite):
                    raise RunError(
                        f'{describe(root, path)} contains {extreme}, so no checkpoint was written. '
                        'Earlier checkpoints are untouched.'
                    )


def _extremes(value: Any) -> list[float]:
    """The least and the greatest value. NaN shows in both, and no mask as large as the tensor is made."""
    if isinstance(value, float):
        return [value]
    if not isinstance(value, torch.Tensor):
        return []
    data = local(value).detach()
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    if not data.is_floating_point() or not data.numel():
        return []
    return torch.stack(torch.aminmax(data.float() if data.itemsize == 1 else data)).tolist()
