"""Where the local data of a tensor lies in the whole, as rectangular blocks."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

from imoe.errors import RunError
from imoe.pretrained import LazyTensor
from imoe.tensors import local


class Block(NamedTuple):
    """A view of local data, and the index of its first element in the whole tensor."""

    offset: tuple[int, ...]
    data: torch.Tensor


def window(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index that selects a block."""
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))


def blocks(tensor: torch.Tensor) -> list[Block]:
    """The blocks of this rank: one as a rule, none of an empty shard, several of a strided one."""
    data = local(tensor).detach()
    if not isinstance(tensor, DTensor):
        return [Block((0,) * data.ndim, data)] if data.numel() else []
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for placement, count, position in zip(
        tensor.placements, tensor.device_mesh.shape, coordinate, strict=True
    ):
        dim = getattr(placement, 'dim', None)
        if dim is not None:
            cuts[dim].append((int(getattr(placement, 'split_factor', 1)), count, position))
    runs = [_runs(size, tuple(cut)) for size, cut in zip(tensor.shape, cuts, strict=True)]
    expected = tuple(sum(run.length for run in along) for along in runs)
    if expected != data.shape and (data.numel() or all(expected)):
        raise RunError(
            f'A tensor of shape {tuple(tensor.shape)} with placements {tensor.placements} should have a '
            f'shard of shape {expected} on this rank, but has {tuple(data.shape)}.'
        )
    return [
        Block(
            tuple(run.in_whole for run in box),
            data[window([run.in_shard for run in box], [run.length for run in box])],
        )
        for box in itertools.product(*runs)
    ]


def blocks_to_fill(tensor: torch.Tensor) -> list[Block]:
    """The blocks that a load must fill. Of a pending sum, one rank takes the value and the rest take zero."""
    if isinstance(tensor, DTensor):
        for placement, position in zip(
            tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False
        ):
            if placement.is_partial('sum') and position > 0:
                local(tensor).detach().zero_()
                return []
    return blocks(tensor)


def fill(target: torch.Tensor, whole: torch.Tensor | LazyTensor) -> None:
    """Copies this rank's shard of ``whole`` into ``target``, and reads no more than that."""
    for offset, data in blocks_to_fill(target):
        data.copy_(whole[window(offset, data.shape)].detach())


def reduced(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with any pending sum over ranks carried out, which is a collective."""
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        with torch.no_grad():
            return tensor.redistribute(placements=_settled(tensor))
    return tensor


def empty_like(template: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor with the device, strides and sharding of ``template``."""
    data = torch.empty_like(local(template), dtype=dtype)
    if not isinstance(template, DTensor):
        return data
    return DTensor.from_local(
        data, template.device_mesh, _settled(template), shape=template.shape, stride=template.stride()
    )


def _settled(tensor: DTensor) -> list[Any]:
    return [Replicate() if placement.is_partial() else placement for placement in tensor.placements]


class _Run(NamedTuple):
    in_whole: int
    in_shard: int
    length: int


@functools.lru_cache(maxsize=1024)
def _runs(size: int, cuts: tuple[tuple[int, int, int], ...]) -> list[_Run]:
    """The stretches of consecutive indices that remain of one dimension after each cut in turn.

    A cut ``(groups, count, position)`` splits the indices into groups, and keeps of each group the chunk at
    ``position`` out of ``count``. An ordinary shard has one group and a strided shard has several.
    """
    kept = list(range(size))
    for groups, count, position in cuts:
        kept = [i for group in range(groups) for i in _chunk(_chunk(kept, groups, group), count, position)]
    starts = [at for at, index in enumerate(kept) if at == 0 or index != kept[at - 1] + 1]
    return [
        _Run(kept[start], start, stop - start) for start, stop in itertools.pairwise([*starts, len(kept)])
    ]


def _chunk(indices: list[int], count: int, position: int) -> list[int]:
    length = -(-len(indices) // count)
    return indices[position * length : (position + 1) * length]
