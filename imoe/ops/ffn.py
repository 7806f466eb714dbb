"""The feed-forward of token-routed experts, as one differentiable op."""

from typing import Any, Literal

import torch
from torch import Tensor

from imoe.ops.backends import kernels_for
from imoe.ops.permute import Grouping, check_devices, check_floating, check_shape, prepare_weights

_PROJECTIONS = {'swiglu': 2, 'gelu': 1, 'gelu_tanh': 1}


def expert_ffn(
    x: Tensor,
    weights: Tensor,
    grouping: Grouping,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Literal['swiglu', 'gelu', 'gelu_tanh'] = 'swiglu',
) -> Tensor:
    """Sends each token through its experts and sums their outputs, weighted.

    The only activations kept for backward are ``x`` and the up projection. Under autocast the op runs in
    the autocast dtype, as a linear layer would. It can be differentiated once.

    Args:
        x: ``[T, D]`` tokens.
        weights: ``[T, k]`` routing weights.
        grouping: From ``group_by_expert``.
        up_weight: ``[E, G, F, D]``. G is 2 for SwiGLU, the gate and then the linear branch, and 1 otherwise.
        down_weight: ``[E, D, F]``.
        up_bias: ``[E, G, F]``.
        down_bias: ``[E, D]``.
        activation: ``gelu`` is the exact form, and ``gelu_tanh`` the approximation.

    Returns:
        ``[T, D]``. A token whose assignments were all dropped gets zeros.
    """
    if activation not in _PROJECTIONS:
        raise ValueError(f'activation must be one of {", ".join(_PROJECTIONS)}, not {activation!r}')
    experts, projections = grouping.offsets.shape[0] - 1, _PROJECTIONS[activation]
    check_shape('x', x, T=grouping.slots.shape[0], D=None)
    check_floating('x', x)
    check_shape('up_weight', up_weight, E=experts, G=projections, F=None, D=x.shape[1])
    check_shape('down_weight', down_weight, E=experts, D=x.shape[1], F=up_weight.shape[2])
    if up_bias is not None:
        check_shape('up_bias', up_bias, E=experts, G=projections, F=up_weight.shape[2])
    if down_bias is not None:
        check_shape('down_bias', down_bias, E=experts, D=x.shape[1])
    named = {'up_weight': up_weight, 'down_weight': down_weight, 'up_bias': up_bias, 'down_bias': down_bias}
    check_devices(x=x, weights=weights, grouping=grouping.slots, **named)

    x = _autocast(x)
    parameters = [None if parameter is None else _autocast(parameter) for parameter in named.values()]
    for name, parameter in zip(named, parameters, strict=True):
        if parameter is not None and parameter.dtype != x.dtype:
            raise ValueError(f'{name} is {parameter.dtype}, but x is {x.dtype}')
    inputs = (x, prepare_weights(weights, grouping, x.dtype), *parameters)
    save_up = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    return _ffn(*inputs, *grouping, activation, save_up)[0]


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device != 'meta' and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


@torch.library.custom_op('imoe::ffn', mutates_args=())
def _ffn(
    x: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    offsets: Tensor,
    assignments: Tensor,
    slots: Tensor,
    activation: str,
    save_up: bool,
) -> tuple[Tensor, Tensor]:
    parameters = up_weight, down_weight, up_bias, down_bias
    return kernels_for(x).ffn(x, weights, *parameters, offsets, assignments, slots, activation, save_up)


@torch.library.custom_op('imoe::ffn_backward', mutates_args=())
def _ffn_backward(
    grad: Tensor,
    up: Tensor,
    x: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    down_bias: Tensor | None,
    offsets: Tensor,
    assignments: Tensor,
    slots: Tensor,
    activation: str,
    needs: list[bool],
) -> list[Tensor]:
    inputs = x, weights, up_weight, down_weight, down_bias
    return kernels_for(x).ffn_backward(grad, up, *inputs, offsets, assignments, slots, activation, needs)


@_ffn.register_fake
def _(x: Tensor, weights: Tensor, up_weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows = weights.numel() if others[-1] else 0
    return x.new_empty(x.shape), x.new_empty(rows, up_weight.shape[1] * up_weight.shape[2])


@_ffn_backward.register_fake
def _(grad: Tensor, up: Tensor, x: Tensor, weights: Tensor, *others: Any) -> list[Tensor]:
    up_weight, down_weight, *_, needs = others
    like = x, weights, up_weight, down_weight, up_weight[..., 0], down_weight[..., 0]
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(like, needs, strict=True) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weights, up_weight, down_weight, _, down_bias, *grouping, ctx.activation, _ = inputs
    up = output[1]
    ctx.mark_non_differentiable(up)
    ctx.set_materialize_grads(False)  # Otherwise autograd fills a gradient for ``up`` with zeros.
    ctx.save_for_backward(up, x, weights, up_weight, down_weight, down_bias, *grouping)


def _backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    needs = [needed and grad is not None for needed in ctx.needs_input_grad]
    found = iter(_ffn_backward(grad, *ctx.saved_tensors, ctx.activation, needs[:6]) if any(needs) else ())
    return tuple(next(found) if needed else None for needed in needs)


_ffn.register_autograd(_backward, setup_context=_save)
