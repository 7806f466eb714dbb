"""The features of all ranks, with the gradient that one process would find.

The model can only be replicated or sharded over ranks, so all of them are data-parallel.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from imoe.tensors import upload


class AllGather(torch.autograd.Function):
    """All ranks' rows in order. The gradient of this rank's rows is the sum of what every rank found."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def gather_uneven(rows: Tensor, real: bool) -> tuple[Tensor, slice]:
    """All ranks' ``[count, width]`` rows, where the counts may differ, and this rank's place among them.

    Rows that are not ``real`` are left out, unless no rank has any others.
    """
    rank = dist.get_rank()
    sizes = torch.zeros(2, dist.get_world_size(), dtype=torch.long, device='cpu')
    sizes[0, rank], sizes[1, rank] = len(rows), len(rows) * real
    sizes = upload(sizes, rows.device)
    dist.all_reduce(sizes)
    given, counted = sizes.tolist()
    counts = counted if any(counted) else given
    most = max(given)
    parts = AllGather.apply(F.pad(rows, (0, 0, 0, most - len(rows)))).split(most)
    start = sum(counts[:rank])
    gathered = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
    return gathered, slice(start, start + counts[rank])
