"""Differentiable forms of torch's collectives. Each one's backward is another of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def exchange(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    """All-to-all: the next ``sent[r]`` rows go to rank r, and ``received[r]`` rows come from it."""
    return _Exchange.apply(rows, sent, received, group)


def sum_parts(part: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of the ranks' parts, which all of them then use alike."""
    return _Sum.apply(part, group, True)


def share(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Marks a tensor that all ranks have, and that each uses for its own part: its gradient is their sum."""
    return _Sum.apply(whole, group, False)


def summed(part: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the ranks, without a gradient."""
    total = part.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.back = (received, sent, group)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return exchange(gradient, *ctx.back), None, None, None


class _Sum(torch.autograd.Function):
    """Sums over the ranks in one direction, and does nothing in the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, now: bool) -> Tensor:
        ctx.back = (group, not now)
        return summed(tensor, group) if now else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(gradient, *ctx.back), None, None
