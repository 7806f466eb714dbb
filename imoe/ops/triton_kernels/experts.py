"""The experts' feed-forward in three kernels, and its gradients in five. No gathered copy is ever made.

The arguments and the arithmetic are those of ``Staged``. With adapters it runs that on these grouped GEMMs.
Frozen weights in another format are expanded for the length of a call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imoe.ops.blocks import expand
from imoe.ops.staged import Staged
from imoe.ops.triton_kernels import gemm, launching, permute
from imoe.ops.triton_kernels.launching import ceil_div, dense
from imoe.ops.triton_kernels.permute import combine, dots
from imoe.ops.triton_kernels.tiles import tile_options


def ffn(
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
    adapters: Sequence[Tensor | None],
    lora_scale: float,
    limit: float | None,
    alpha: float,
) -> tuple[Tensor, Tensor]:
    if any(adapter is not None for adapter in adapters):
        inputs = x, weights, up_weight, down_weight, up_bias, down_bias, offsets, assignments, slots
        return _STAGED.ffn(*inputs, activation, save_up, adapters, lora_scale, limit, alpha)
    (_, branches, width, _), hidden_size = up_weight.shape, x.shape[1]
    up_weight, down_weight = expand(up_weight, hidden_size, x.dtype), expand(down_weight, width, x.dtype)
    rows = _Rows(offsets, assignments, slots)
    up, hidden = x.new_empty(rows.count if save_up else 0, branches * width), x.new_empty(rows.count, width)
    tile = tile_options('gated_up' if branches == 2 else 'up', x, branches * width, width)
    operands = x, up_weight, up_bias, weights, up if save_up else None, hidden
    sizes = dict(K=hidden_size, N=width, TOP_K=rows.top_k, BRANCHES=branches)
    gate = dict(ACTIVATION=activation, LIMIT=limit, ALPHA=alpha)
    rows.launch(gemm.up, ceil_div(width, tile['COLUMNS'] // branches), operands, sizes | gate | tile)
    return combine(rows.project(hidden, down_weight, True, down_bias, weights), None, slots), up


def ffn_backward(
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
    adapters: Sequence[Tensor | None],
    lora_scale: float,
    limit: float | None,
    alpha: float,
) -> list[Tensor]:
    if any(adapter is not None for adapter in adapters):
        inputs = grad, up, x, weights, up_weight, down_weight, down_bias, offsets, assignments, slots
        return _STAGED.ffn_backward(*inputs, activation, needs, adapters, lora_scale, limit, alpha)
    (_, branches, width, _), hidden_size = up_weight.shape, x.shape[1]
    rows, grad = _Rows(offsets, assignments, slots), dense(grad)
    tile = tile_options('down_backward', x, width)
    blocks = ceil_div(width, tile['COLUMNS'])
    hidden = x.new_empty(rows.count, width) if needs[3] else None
    grad_up = up.new_empty(up.shape)
    partial = weights.new_zeros(*weights.shape, blocks)  # Dropped assignments are not written.
    operands = grad, expand(down_weight, width, x.dtype), up, weights, hidden, grad_up, partial
    sizes = dict(K=hidden_size, N=width, TOP_K=rows.top_k, BRANCHES=branches)
    gate = dict(ACTIVATION=activation, LIMIT=limit, ALPHA=alpha)
    rows.launch(gemm.down_backward, blocks, operands, sizes | gate | tile)

    def of_weights() -> Tensor:
        if down_bias is None:
            return partial.sum(2)
        experts = torch.searchsorted(offsets[1:], dense(slots), right=True).masked_fill_(slots < 0, -1)
        return partial.sum(2) + dots(down_bias, grad, experts)

    gradients = (
        lambda: combine(rows.backward(grad_up, up_weight.flatten(1, 2), hidden_size), None, slots),
        of_weights,
        lambda: rows.outer(grad_up, x, gathered='right').view(up_weight.shape),
        lambda: rows.outer(grad, hidden, gathered='left'),
        # The biases' gradients are sums over an expert's rows, which a matmul takes without atomics.
        lambda: rows.outer(grad_up, x.new_ones(rows.count, 1)).view(up_weight.shape[:3]),
        lambda: rows.outer(grad, weights.flatten()[assignments, None].to(x.dtype), gathered='left').squeeze(
            2
        ),
    )
    return [gradients[index]() for index, needed in enumerate(needs) if needed]


class _Rows:
    """Launches the grouped GEMMs over the rows of one grouping."""

    def __init__(self, offsets: Tensor, assignments: Tensor, slots: Tensor) -> None:
        self.grouping = dense(offsets), dense(assignments)
        self.experts = len(offsets) - 1
        self.count = len(assignments)
        self.top_k = slots.shape[1]

    def launch(self, kernel: Any, blocks: int, operands: tuple[Tensor | None, ...], options: dict) -> None:
        """Covers all rows with tiles, in ``blocks`` of columns."""
        tiles = self.count // options['ROWS'] + self.experts if self.count else 0
        launching.launch(
            kernel, tiles * blocks, *map(dense, operands), *self.grouping, EXPERTS=self.experts, **options
        )

    def forward(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return self.project(rows, expand(matrices, rows.shape[1], rows.dtype), True)

    def backward(self, rows: Tensor, matrices: Tensor, in_features: int) -> Tensor:
        return self.project(rows, expand(matrices, in_features, rows.dtype), False)

    def project(
        self,
        rows: Tensor,
        matrices: Tensor,
        transposed: bool,
        bias: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        columns = matrices.shape[1 if transposed else 2]
        out, tile = rows.new_empty(self.count, columns), tile_options('project', rows, columns)
        sizes = dict(K=rows.shape[1], N=columns, TRANSPOSED=transposed)
        operands = rows, matrices, bias, weights, out
        self.launch(gemm.project, ceil_div(columns, tile['COLUMNS']), operands, sizes | tile)
        return out

    def outer(self, left: Tensor, right: Any, gathered: str = 'neither') -> Tensor:
        height, width = left.shape[1], right.shape[1]
        out, tile = left.new_empty(self.experts, height, width), tile_options('outer', left, width)
        programs = self.experts * ceil_div(height, tile['ROWS']) * ceil_div(width, tile['COLUMNS'])
        sizes = dict(M=height, N=width, TOP_K=self.top_k, GATHERED=gathered)
        launching.launch(
            gemm.outer, programs, dense(left), dense(right), out, *self.grouping, **sizes, **tile
        )
        return out


class _Staged(Staged):
    def matmuls(
        self, x: Tensor, up_weight: Tensor, offsets: Tensor, assignments: Tensor, slots: Tensor
    ) -> _Rows:
        return _Rows(offsets, assignments, slots)


_STAGED = _Staged(permute)
