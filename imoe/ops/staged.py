"""The expert feed-forward as a chain of kernels and grouped GEMMs, for the CUDA and the reference kernels.

``csrc/cpu_ffn.h`` does the same arithmetic one expert at a time. The routing weight multiplies the
activation rather than the expert's output: its gradient then follows from the up projection alone, so the
output need not be kept.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.ops import reference
from imoe.tensors import widen

_ALIGNMENT = 8  # grouped_mm wants rows that start on 16 bytes, which is 8 half-precision numbers.


class LoopedMatmuls:
    """A matmul per expert, for any device and dtype. The offsets are read on the host."""

    def __init__(self, offsets: Tensor) -> None:
        self.spans = [slice(*span) for span in pairwise(offsets.tolist())]

    def project(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """``[R, K]`` by ``[E, K, N]``: each row times its expert's matrix."""
        out = rows.new_empty(len(rows), matrices.shape[2])
        for span, matrix in zip(self.spans, matrices, strict=True):
            torch.mm(rows[span], matrix, out=out[span])
        out[self.spans[-1].stop :] = 0
        return out

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """``[R, M]`` and ``[R, N]`` to ``[E, M, N]``: each expert's sum of its rows' outer products."""
        out = left.new_empty(len(self.spans), left.shape[1], right.shape[1])
        for span, matrix in zip(self.spans, out, strict=True):
            torch.mm(left[span].T, right[span], out=matrix)
        return out


class GroupedMatmuls:
    """The same matmuls in one call each, with the offsets left on the device. Unused rows are undefined."""

    def __init__(self, offsets: Tensor) -> None:
        self.ends = offsets[1:].int()
        self.offsets = offsets

    def project(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return F.grouped_mm(rows, matrices, offs=self.ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        # grouped_mm does not promise to write the result of an empty group.
        empty = self.offsets.diff() == 0
        return F.grouped_mm(left.T, right, offs=self.ends).masked_fill_(empty[:, None, None], 0)


def can_group(x: Tensor, down_weight: Tensor) -> bool:
    """Whether ``grouped_mm`` has a device kernel for these operands. Elsewhere it is a loop itself."""
    return (
        _has_grouped_kernel(x)
        and len(x) > 0
        and len(down_weight) < 1024
        and all(size % _ALIGNMENT == 0 for size in down_weight.shape[1:])
    )


class Staged:
    """``ffn`` and ``ffn_backward`` on top of a set of kernels, which it passes on under their own names.

    Args:
        kernels: The reference kernels, or others for which they fill the gaps.
        grouped: Whether to use ``grouped_mm`` where it is faster than a loop.
    """

    def __init__(self, kernels: Any, grouped: bool = False) -> None:
        self.kernels = kernels
        self.grouped = grouped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernels if hasattr(self.kernels, name) else reference, name)

    def ffn(
        self,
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
        """The output, and the up projection ``[T * k, G * F]``, of which no rows unless ``save_up``."""
        matmuls = self._matmuls(x, down_weight, offsets)
        up = matmuls.project(self.gather(x, None, assignments, slots), _matrices(up_weight).mT)
        if up_bias is not None:
            up += _per_row(up_bias.flatten(1), offsets, len(up))
        rows = matmuls.project(self.activate(up, weights, assignments, activation), _matrices(down_weight).mT)
        if down_bias is not None:
            rows.addcmul_(_per_row(down_bias, offsets, len(up)), weights.flatten()[assignments, None])
        return self.combine(rows, None, slots), up if save_up else up.new_empty(0, up.shape[1])

    def ffn_backward(
        self,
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
        """The gradients of those of the first six arguments of ``ffn`` that ``needs`` marks."""
        matmuls = self._matmuls(x, down_weight, offsets)
        grad_rows = self.gather(grad, None, assignments, slots)
        hidden, grad_up, grad_row_weights = self.activate_backward(
            matmuls.project(grad_rows, _matrices(down_weight)), up, weights, assignments, activation
        )

        def of_weights() -> Tensor:
            total = grad_row_weights
            if down_bias is not None:
                total = total + (widen(grad_rows) * _per_row(down_bias, offsets, len(up))).sum(1)
            return total[slots].masked_fill_(slots < 0, 0)

        def expert_sums(rows: Tensor, factors: Tensor) -> Tensor:
            # As a matmul, because index_add_ would use floating-point atomics.
            columns = factors.to(rows.dtype)[:, None].repeat(1, _ALIGNMENT)
            return matmuls.outer(rows, columns)[:, :, 0].contiguous()

        gradients = (
            lambda: self.combine(matmuls.project(grad_up, _matrices(up_weight)), None, slots),
            of_weights,
            lambda: matmuls.outer(grad_up, self.gather(x, None, assignments, slots)).view(up_weight.shape),
            lambda: matmuls.outer(grad_rows, hidden),
            lambda: expert_sums(grad_up, up.new_ones(len(up))).view(up_weight.shape[:3]),
            lambda: expert_sums(grad_rows, weights.flatten()[assignments]),
        )
        return [gradient() for gradient, needed in zip(gradients, needs, strict=True) if needed]

    def _matmuls(self, x: Tensor, down_weight: Tensor, offsets: Tensor) -> GroupedMatmuls | LoopedMatmuls:
        return (GroupedMatmuls if self.grouped and can_group(x, down_weight) else LoopedMatmuls)(offsets)


def _has_grouped_kernel(x: Tensor) -> bool:
    is_bf16 = x.is_cuda and x.dtype == torch.bfloat16
    return is_bf16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _matrices(weight: Tensor) -> Tensor:
    """Stacked weights as dense ``[E, out, in]``, starting on 16 bytes even if cut from a flat buffer."""
    weight = weight.flatten(1, -2).contiguous()
    return weight.clone() if weight.data_ptr() % 16 else weight


def _per_row(bias: Tensor, offsets: Tensor, num_rows: int) -> Tensor:
    """The bias of each row's expert. Unused rows get the last one."""
    rows = torch.arange(num_rows, device=offsets.device)
    return bias[torch.searchsorted(offsets[1:-1], rows, right=True)]
