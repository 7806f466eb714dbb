"""The output projection, with a cross-entropy that holds the logits of only a few tokens at a time."""

from typing import Any

import torch
from torch import Tensor, nn

IGNORE_INDEX = -100


class LMHead(nn.Linear):
    """Maps hidden states to logits or, given targets, straight to the loss.

    Attributes:
        chunk_size: The most tokens whose logits exist at once while the loss is computed.
    """

    def __init__(self, hidden_size: int, vocab_size: int, chunk_size: int = 1024) -> None:
        super().__init__(hidden_size, vocab_size, bias=False)
        self.chunk_size = chunk_size

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or the cross-entropy summed over the ``targets`` that are not ``IGNORE_INDEX``."""
        if targets is None:
            return super().forward(hidden)
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        weight = self.weight if torch.is_grad_enabled() else self.weight.detach()
        return _CrossEntropy.apply(hidden.flatten(0, -2), weight, targets.flatten(), dtype, self.chunk_size)


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, so backward only has to scale them.

    fp16 is the exception. Its gradients underflow without the loss scale, which only backward knows, so the
    logits are computed a second time there.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, chunk_size: int
    ) -> Tensor:
        ctx.dtype, ctx.chunk_size, ctx.late = dtype, chunk_size, dtype == torch.float16
        wanted = (False, False) if ctx.late else ctx.needs_input_grad[:2]
        loss, *grads = _by_chunks(hidden, weight, targets, dtype, chunk_size, wanted)
        ctx.save_for_backward(*((hidden, weight, targets) if ctx.late else grads))
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.late:
            hidden, weight, targets = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:2]
            _, *grads = _by_chunks(hidden, weight, targets, ctx.dtype, ctx.chunk_size, wanted, scale)
        else:
            grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads, None, None, None


def _by_chunks(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    wanted: tuple[bool, bool],
    scale: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The summed loss, and ``scale`` times its ``wanted`` gradients by ``hidden`` and by ``weight``.

    Products run in ``dtype``; the softmax and all sums over chunks run in fp32 or wider.
    """
    wide = torch.promote_types(dtype, torch.float32)
    loss = hidden.new_zeros((), dtype=wide)
    hidden_grad = torch.empty_like(hidden) if wanted[0] else None
    weight_grad = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
    weight = weight.to(dtype)
    counted = (targets != IGNORE_INDEX)[:, None]
    targets = targets[:, None].long() * counted
    # One buffer serves all chunks: on the CPU, each fresh one of this size would be faulted in page by page.
    buffer = weight.new_empty(min(chunk_size, len(hidden)), len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            x = hidden[rows].to(dtype)
            logits = torch.mm(x, weight.T, out=buffer[: len(x)])
            in_place = logits.is_cpu and dtype == wide and not torch.compiler.is_compiling()
            log_p = (
                torch.log_softmax(logits, 1, out=logits) if in_place else logits.log_softmax(1, dtype=wide)
            )
            loss -= torch.where(counted[rows], log_p.gather(1, targets[rows]), 0).sum()
            if not any(wanted):
                continue
            p = log_p.exp_()
            p.scatter_(1, targets[rows], p.gather(1, targets[rows]) - 1)
            logits_grad = p.mul_(counted[rows] * scale).to(dtype)
            if hidden_grad is not None:
                hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None and dtype == wide:
                weight_grad.addmm_(logits_grad.T, x)
            elif weight_grad is not None:
                weight_grad += logits_grad.T @ x
    return loss, hidden_grad, weight_grad
