"""Getting at a tensor's data: this rank's shard, in enough precision, or on another device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

__all__ = ['local', 'upload']

_originals = WeakTensorKeyDictionary()  # For each uploaded tensor, what it is a copy of.


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, sharing its memory, or a plain tensor itself."""
    return getattr(tensor, '_local_tensor', tensor)


def spaced_entries(tensor: Tensor) -> Tensor:
    """A copy of a few evenly spaced entries of this rank's shard, by which a change can be seen cheaply."""
    flat = local(tensor).detach().flatten()
    return flat[:: len(flat) // 64 | 1].clone()


def widen(tensor: Tensor) -> Tensor:
    """``tensor`` in the dtype that sums are made in: fp32, or fp64 for fp64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``. A plain ``to`` would first wait for all work that is queued there."""
    if not (tensor.is_cpu and device.type == 'cuda'):
        return tensor.to(device, non_blocking=tensor.is_cpu)
    copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    if not (tensor.is_inference() or copy.is_inference()):  # torch counts no changes to those.
        # Detached, or the original and a copy that is kept for its sake would keep each other alive.
        _originals[copy] = tensor.detach(), (tensor._version, copy._version)
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """``tensor`` on the CPU, to be read. For an unchanged result of ``upload``, that needs no host sync.

    The executors upload every batch, so a model can look at its inputs and still run ahead of the device.
    """
    if tensor.is_cpu:
        return tensor
    original, versions = _originals.get(tensor, (None, None))
    if original is not None and versions == (original._version, tensor._version):
        return original
    return tensor.cpu()


def true_places(mask: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    """Indices on ``device`` that select what ``mask`` does. A mask there would make a host sync to count."""
    return upload(on_host(mask).nonzero(), device).unbind(1)


def download(values: Sequence[Any]) -> list[Any]:
    """``values``, with a number for each scalar tensor and an fp64 array for any other tensor.

    All that lie on one device come in a single transfer.
    """
    results = list(values)
    places: dict[torch.device, dict[torch.dtype, list[int]]] = {}
    for index, value in enumerate(values):
        if type(value) is Tensor and not value.is_cpu:
            places.setdefault(value.device, {}).setdefault(value.dtype, []).append(index)
        elif isinstance(value, Tensor):
            results[index] = value.to('cpu', torch.float64).numpy() if value.ndim else value.item()
    for by_dtype in places.values():
        # Tensors of one dtype are joined by one kernel, and mixed ones by one each.
        parts = [torch.cat([values[i].reshape(-1) for i in group]).double() for group in by_dtype.values()]
        flat = torch.cat(parts).cpu().numpy()
        start = 0
        for index in (index for group in by_dtype.values() for index in group):
            like = values[index]
            results[index] = _unpacked(flat[start : start + like.numel()], like)
            start += like.numel()
    return results


def _unpacked(numbers: np.ndarray, like: Tensor) -> Any:
    if like.ndim:
        return numbers.reshape(like.shape)
    return float(numbers[0]) if like.is_floating_point() else int(numbers[0])
