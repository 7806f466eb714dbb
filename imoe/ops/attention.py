"""Causal self-attention on the C++ kernel of the ``cpu`` backend."""

from typing import Any

import torch
from torch import Tensor


class CausalAttention(torch.autograd.Function):
    """Over ``[batch, length, heads, head_size]`` tensors in fp32. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output, log_sums = torch.ops.imoe_cpu.attention(q, k, v)
        ctx.save_for_backward(q, k, v, log_sums)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, log_sums = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.ops.imoe_cpu.attention_backward(grad, q, k, v, log_sums)
        if k.shape == q.shape:
            return grad_q, grad_k, grad_v
        groups = k.shape[2], q.shape[2] // k.shape[2]
        return grad_q, grad_k.unflatten(2, groups).sum(3), grad_v.unflatten(2, groups).sum(3)
