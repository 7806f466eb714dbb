"""Gradient norms that do not depend on where the parameters live."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor

from imoe.parallel.world import World
from imoe.tensors import download, local


def total_norm(
    gradients: Sequence[Tensor],
    order: float,
    world: World,
    read: Callable[[Sequence[Tensor]], list[float]] = download,
) -> float:
    """The norm of all ranks' gradients as one vector, each entry counted once. A collective.

    Args:
        read: Turns tensors into numbers. Every rank calls it exactly once.
    """
    held = [gradient for gradient in gradients if local(gradient).numel()]
    shards = [gradient.coalesce().values() if gradient.is_sparse else local(gradient) for gradient in held]
    if world.size == 1:
        return math.hypot(*read(_partial_norms(shards, order)))
    by_copies = defaultdict(list)
    for gradient, shard in zip(held, shards, strict=True):
        by_copies[_copies(gradient, world)].append(shard)
    partial = {copies: _partial_norms(group, order) for copies, group in by_copies.items()}
    numbers = iter(read([norm for group in partial.values() for norm in group]))
    norms = {copies: math.hypot(*islice(numbers, len(group))) for copies, group in partial.items()}
    parts = [part for norms_of_rank in world.gather(norms) for part in norms_of_rank.items()]
    if not all(math.isfinite(norm) for _, norm in parts):
        return sum(norm for _, norm in parts)
    if order == math.inf:
        return max((norm for _, norm in parts), default=0.0)
    return sum(norm**order / copies for copies, norm in parts) ** (1 / order)


def _partial_norms(tensors: list[Tensor], order: float) -> Sequence[Tensor]:
    """Scalars whose Euclidean norm is the norm of ``tensors``."""
    norms = torch._foreach_norm(tensors, order) if tensors else ()
    if not norms or (order == 2 and norms[0].is_cpu):  # Reading them is quicker than two more operators.
        return norms
    return [torch.linalg.vector_norm(torch.stack(norms), order)]


def _copies(gradient: Tensor, world: World) -> int:
    """How many ranks hold each entry of ``gradient``."""
    holders = world.size // world.layout.pipeline
    for dim, placement in enumerate(getattr(gradient, 'placements', ())):
        if not placement.is_replicate():
            holders //= gradient.device_mesh.size(dim)  # type: ignore[attr-defined]
    return holders
