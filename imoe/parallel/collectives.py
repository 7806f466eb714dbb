"""Differentiable forms of torch's collectives. Each one's backward is another of them."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class LinearOp(torch.autograd.Function):
    """Applies a linear ``function`` to a tensor, and so its ``transpose`` to the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Callable, transpose: Callable) -> Tensor:
        ctx.back = (transpose, function)
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return LinearOp.apply(gradient, *ctx.back), None, None


def all_to_all(parts: Tensor, group: ProcessGroup) -> Tensor:
    """Send ``parts[r]`` to rank r. Entry r of the result comes from rank r."""

    def send(tensor: Tensor) -> Tensor:
        result = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(result, tensor.contiguous(), group=group)
        return result

    return LinearOp.apply(parts, send, send)


def reduce_from_tp_region(part: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of the ranks' parts, which all of them then use alike."""
    return LinearOp.apply(part, partial(all_reduce, group=group), _identity)


def copy_to_tp_region(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Marks a tensor that all ranks have, and that each uses for its own part: its gradient is their sum."""
    return LinearOp.apply(whole, _identity, partial(all_reduce, group=group))


def all_reduce(part: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the ranks, without a gradient."""
    total = part.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _identity(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


class AsyncAllToAll:
    """One all-to-all of the rows of several matrices, which runs between construction and ``wait``.

    Autograd runs its nodes in reverse order of creation. So whatever is computed between the two calls has
    its backward pass overlapped too, with the all-to-all of the gradients.

    Args:
        matrices: They have the same number of rows, and any dtypes. Integer ones take no gradient.
        sent: The next ``sent[r]`` rows go to rank r.
        received: ``received[r]`` rows come from rank r.
    """

    def __init__(
        self, matrices: Sequence[Tensor], sent: list[int], received: list[int], group: ProcessGroup
    ) -> None:
        self._transfers = _Transfer(sent, received, group), _Transfer(received, sent, group)
        self._link = _Start.apply(*self._transfers, *matrices)

    def wait(self) -> tuple[Tensor, ...]:
        """The rows that this rank received of each matrix."""
        return _Wait.apply(*self._transfers, self._link)


class _Transfer:
    """Packs matrices side by side, bit for bit, to send them in one collective."""

    def __init__(self, sent: list[int], received: list[int], group: ProcessGroup) -> None:
        self._sent, self._received, self._group = sent, received, group

    def start(self, matrices: Sequence[Tensor]) -> None:
        self._dtypes = [matrix.dtype for matrix in matrices]
        narrowest = min(self._dtypes, key=lambda dtype: dtype.itemsize)
        columns = [_reinterpret(matrix.contiguous(), narrowest) for matrix in matrices]
        self._widths = [part.shape[1] for part in columns]
        outgoing = torch.cat(columns, 1) if len(columns) > 1 else columns[0]
        incoming = outgoing.new_empty(sum(self._received), outgoing.shape[1])
        work: Any = dist.all_to_all_single(
            incoming, outgoing, self._received, self._sent, group=self._group, async_op=True
        )
        self._pending = work, incoming

    def finish(self) -> list[Tensor]:
        work, incoming = self._pending
        del self._pending  # The autograd graph keeps this object, and must not keep the buffers.
        work.wait()  # Under NCCL only the current stream waits, not the host.
        if len(self._widths) == 1:
            return [incoming]
        columns = [
            part.clone(memory_format=torch.contiguous_format) for part in incoming.split(self._widths, 1)
        ]
        return [_reinterpret(part, dtype) for part, dtype in zip(columns, self._dtypes, strict=True)]


def _reinterpret(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of a contiguous matrix as another dtype. ``view`` alone refuses the strides of some."""
    width = matrix.shape[1] * matrix.itemsize // dtype.itemsize
    flat = matrix.as_strided([matrix.numel()], [1])
    return flat.view(dtype).view(len(matrix), width)


class _Start(torch.autograd.Function):
    """Its output is empty, and only links it to ``_Wait``: autograd never sees a buffer that is in flight."""

    @staticmethod
    def forward(ctx: Any, there: _Transfer, back: _Transfer, *matrices: Tensor) -> Tensor:
        ctx.back, ctx.floating = back, [matrix.is_floating_point() for matrix in matrices]
        there.start([matrix.detach() for matrix in matrices])
        return matrices[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        gradients = iter(ctx.back.finish())
        return None, None, *(next(gradients) if floating else None for floating in ctx.floating)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, there: _Transfer, back: _Transfer, link: Tensor) -> tuple[Tensor, ...]:
        matrices = there.finish()
        ctx.back, ctx.floating = back, [matrix.is_floating_point() for matrix in matrices]
        return tuple(matrices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.back.start(list(itertools.compress(gradients, ctx.floating)))
        return None, None, gradients[0].new_empty(0, dtype=torch.float32)
