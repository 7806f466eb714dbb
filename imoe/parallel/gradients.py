"""Gradient norms that do not depend on where the parameters live."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.parallel.world import World
from imoe.tensors import download, local


def total_norm(
    gradients: Sequence[Tensor],
    order: float,
    world: World,
    read: Callable[[Sequence[Tensor]], list[Any]] | None = None,
) -> float:
    """The norm of all ranks' gradients as one vector, each entry counted once. A collective.

    Args:
        read: Turns tensors into numbers, each summed over the ranks. With it, the caller can share the
            norm's host sync and its collective. Every rank calls it exactly once.
    """
    read = read or functools.partial(_read_sums, world)
    held = [gradient for gradient in gradients if local(gradient).numel()]
    shards = [gradient.coalesce().values() if gradient.is_sparse else local(gradient) for gradient in held]
    if world.size == 1:
        return math.hypot(*read(_partial_norms(shards, order)))
    by_copies = defaultdict(list)
    for gradient, shard in zip(held, shards, strict=True):
        by_copies[_copies(gradient, world)].append(shard)
    parts = [torch.zeros((), dtype=torch.float64, device=world.device)]
    for copies, group in by_copies.items():
        parts.append(_norm(torch._foreach_norm(group, order), order).double() / copies ** (1 / order))
    # Each rank fills its own place, so that the sum gathers the norms.
    (norms,) = read([F.pad(_norm(parts, order)[None], (world.rank, world.size - 1 - world.rank))])
    return torch.linalg.vector_norm(torch.from_numpy(norms), order).item()


def _read_sums(world: World, tensors: Sequence[Tensor]) -> list[Any]:
    return list(world.sum(dict(enumerate(download(tensors)))).values())


def _norm(scalars: Sequence[Tensor], order: float) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(list(scalars)), order)


def _partial_norms(tensors: list[Tensor], order: float) -> Sequence[Tensor]:
    """Scalars whose Euclidean norm is the norm of ``tensors``."""
    norms = torch._foreach_norm(tensors, order) if tensors else ()
    if not norms or (order == 2 and norms[0].is_cpu):  # Reading them is quicker than two more operators.
        return norms
    return [_norm(norms, order)]


def _copies(gradient: Tensor, world: World) -> int:
    """How many ranks hold each entry of ``gradient``."""
    holders = world.size // world.layout.pipeline
    for dim, placement in enumerate(getattr(gradient, 'placements', ())):
        if not placement.is_replicate():
            holders //= gradient.device_mesh.size(dim)  # type: ignore[attr-defined]
    return holders
