"""The router's two differentiable ops: its logits, and scores, top-k and statistics in one kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.ops import reference
from imoe.ops.backends import kernels_for
from imoe.ops.permute import check_devices, check_shape

_HALF = (torch.bfloat16, torch.float16)


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T`` in fp32 or wider: in half precision, near ties fall at random.

    On a GPU in half or mixed precision, the backward pass is that of a linear layer in half precision.
    """
    dtype = matmul_dtype(x)
    if dtype in _HALF and not x.is_cpu:
        return _router_logits(x.reshape(-1, x.shape[-1]), weight, dtype).view(*x.shape[:-1], len(weight))
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.to(wide), weight.to(wide))


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a linear layer would multiply ``x`` in."""
    device = x.device.type
    if device != 'meta' and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype


@torch.library.custom_op('imoe::router_logits', mutates_args=())
def _router_logits(x: Tensor, weight: Tensor, backward_dtype: torch.dtype) -> Tensor:
    check_shape('weight', weight, E=None, D=x.shape[1])  # A Triton kernel would read whatever lies there.
    check_devices(x=x, weight=weight)
    return kernels_for(x).router_logits(x, weight)


@_router_logits.register_fake
def _(x: Tensor, weight: Tensor, backward_dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.dtype = inputs
    ctx.save_for_backward(x, weight)


def _router_logits_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    grad = grad.to(ctx.dtype)
    grad_x = torch.mm(grad, weight.to(ctx.dtype)) if ctx.needs_input_grad[0] else None
    grad_weight = torch.mm(grad.T, x.to(ctx.dtype)) if ctx.needs_input_grad[1] else None
    return grad_x, grad_weight, None


_router_logits.register_autograd(_router_logits_backward, setup_context=_save_operands)


@torch.library.custom_op('imoe::route', mutates_args=())
def route(
    logits: Tensor,
    real: Tensor | None,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Scores the experts, picks each token's best, and sums what describes the choice over each sequence.

    Args:
        logits: ``[B, L, E]``, in fp32 or wider.
        real: ``[B, L]``, False for padding, which is routed but counts in no sum.
        bias: ``[E]``, added to the scores for the choice alone.
        top_k: k.
        sigmoid: Whether the scores are sigmoids of the logits rather than their softmax.
        normalize: Whether the weights are the chosen scores divided by their sum.
        scale: A factor on the weights.

    Returns:
        The ids, scores and weights ``[B, L, k]``, best first; the probabilities ``[B, L, E]``; the counts and
        the summed probabilities ``[B, E]``; and the summed entropy ``[B]``, which has no gradient.
    """
    return kernels_for(logits).route(logits, real, bias, top_k, sigmoid, normalize, scale)


@torch.library.custom_op('imoe::route_backward', mutates_args=())
def _route_backward(
    logits: Tensor,
    real: Tensor | None,
    ids: Tensor,
    grad_scores: Tensor | None,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    grad_probability_sums: Tensor | None,
    sigmoid: bool,
    normalize: bool,
    scale: float,
) -> Tensor:
    grads = grad_scores, grad_weights, grad_probabilities, grad_probability_sums
    return (
        kernels_for(logits).route_backward(logits, real, ids, *grads, sigmoid, normalize, scale).contiguous()
    )


@route.register_fake
def _(logits: Tensor, real: Tensor | None, bias: Tensor | None, top_k: int, *_: Any) -> tuple[Tensor, ...]:
    batch, length, experts = logits.shape
    empty = logits.new_empty
    return (
        empty(batch, length, top_k, dtype=torch.int64),
        empty(batch, length, top_k),
        empty(batch, length, top_k),
        empty(batch, length, experts),
        empty(batch, experts, dtype=torch.int64),
        empty(batch, experts),
        empty(batch),
    )


@_route_backward.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save_choice(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, real, _, _, *ctx.settings = inputs
    ids, *_, entropy = output
    ctx.mark_non_differentiable(entropy)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, real, ids)


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    _, scores, weights, probabilities, _, probability_sums, _ = grads
    # Grad mode is on here when a second derivative is wanted, which only plain PyTorch can give.
    backward = reference.route_backward if torch.is_grad_enabled() else _route_backward
    logits, real, ids = ctx.saved_tensors
    grad = backward(logits, real, ids, scores, weights, probabilities, probability_sums, *ctx.settings)
    return grad, None, None, None, None, None, None


route.register_autograd(_backward, setup_context=_save_choice)
