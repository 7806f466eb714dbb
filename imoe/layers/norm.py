"""RMSNorm (Zhang and Sennrich, 2019), with quicker kernels on the CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from imoe.ops.backends import fits_cpu_kernels

_SMALLEST_DIVISOR = 1e-12


class RMSNorm(nn.RMSNorm):
    """torch fuses this norm only on a GPU. On the CPU its backward makes a dozen passes over the stream."""

    def forward(self, x: Tensor) -> Tensor:
        plain = (
            x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and not torch.compiler.is_compiling()
        )
        if not plain or torch.is_autocast_enabled('cpu'):
            return super().forward(x)
        if not torch.is_grad_enabled():  # In decoding, an autograd function costs more than its arithmetic.
            return _normalize(x, self.weight, self.eps)[0]
        if not self.weight.requires_grad and self.weight.abs().min() > _SMALLEST_DIVISOR:
            return _NormalizeFrozen.apply(x, self.weight, self.eps)[0]
        return _Normalize.apply(x, self.weight, self.eps)


def _normalize(x: Tensor, weight: Tensor, eps: Any) -> tuple[Tensor, Tensor]:
    """The result, and the factor of each row."""
    if fits_cpu_kernels(x, weight):
        return torch.ops.imoe_cpu.rms_norm(x, weight, eps)
    return _normalize_in_torch(x, weight, eps)


def _normalize_in_torch(x: Tensor, weight: Tensor, eps: Any) -> tuple[Tensor, Tensor]:
    squares = x.square()
    scale = squares.mean(-1, keepdim=True).add_(eps).rsqrt_()
    return torch.mul(x, scale, out=squares).mul_(weight), scale


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, scale = _normalize(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # For a second derivative, to which the saved scale would be a constant.
            scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
            normed, weighted = x * scale, grad * weight
            x_grad = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
            return x_grad, (grad * normed).sum_to_size(weight.shape), None
        if fits_cpu_kernels(grad, x, weight):
            x_grad, weight_grad = torch.ops.imoe_cpu.rms_norm_backward(grad, x, weight, scale)
            return x_grad, weight_grad, None
        # LayerNorm's fused backward around a mean of zero, plus the term that it takes off for the mean.
        wanted = [True, ctx.needs_input_grad[1], False]
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return x_grad.addcmul_((grad @ weight)[..., None], scale, value=1 / len(weight)), weight_grad, None


class _NormalizeFrozen(torch.autograd.Function):
    """Saves its output in place of its input. The adapters that follow a frozen norm save that anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        # The C++ op would keep the output's memory after backward has freed it, which raises LoRA's peak.
        output, scale = _normalize_in_torch(x, weight, eps)
        ctx.save_for_backward(output, weight, scale)
        return output, scale  # A second derivative reaches the input through both.

    @staticmethod
    def backward(ctx: Any, grad: Tensor, scale_grad: Tensor) -> tuple[Tensor, None, None]:
        output, weight, scale = ctx.saved_tensors
        radial = (grad * output).sum(-1, keepdim=True) + scale_grad * scale
        return (
            scale * torch.addcmul(grad * weight, output / weight, radial, value=-1 / len(weight)),
            None,
            None,
        )
