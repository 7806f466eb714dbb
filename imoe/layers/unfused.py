"""Experts that the fused op cannot compute: with any other activation, or with dropout after it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imoe.layers.experts import Experts
from imoe.ops import combine, gather, group_by_expert
from imoe.ops.blocks import expand


class UnfusedFeedForward(nn.Module):
    """Does the work of ``expert_ffn`` with a matmul for each expert. Finding their rows is a host sync.

    Args:
        activation: An elementwise module. With two up projections it acts on the first, the gate.
        dropout: On the input of the down projection.
    """

    def __init__(self, activation: nn.Module, dropout: float) -> None:
        super().__init__()
        self.activation = activation
        self.dropout = nn.Dropout(dropout)

    def take_over(self, experts: Experts) -> None:
        """Become the child ``unfused`` of ``experts``, which keeps its class for sharding and LoRA."""
        experts.unfused = self
        experts.compute = functools.partial(self, experts)  # type: ignore[method-assign]

    def forward(
        self,
        experts: Experts,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        keep: Tensor | None,
        tensors: Mapping[str, Any],
    ) -> Tensor:
        """As ``Experts.compute``."""
        grouping = group_by_expert(ids, len(tensors['up_weight']), keep)
        sizes = grouping.offsets.diff().tolist()

        def project(side: str, rows: Tensor) -> Tensor:
            output = _linear(rows, sizes, tensors[f'{side}_weight'], tensors.get(f'{side}_bias'))
            if tensors.get(f'{side}_lora_a') is None:
                return output
            low_rank = _linear(rows, sizes, tensors[f'{side}_lora_a']) * experts.lora_scale
            return output + _linear(low_rank, sizes, tensors[f'{side}_lora_b'])

        up = project('up', gather(x, grouping)[: sum(sizes)])  # The rows of dropped assignments come last.
        if tensors['up_weight'].shape[1] == 1:
            hidden = self.activation(up)
        else:
            gate, linear = up.chunk(2, 1)
            hidden = self.activation(gate.clone()) * linear  # The activation may work in place.
        rows = project('down', self.dropout(hidden))
        return combine(F.pad(rows, (0, 0, 0, ids.numel() - len(rows))), weights, grouping)


def _linear(rows: Tensor, sizes: list[int], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each expert's linear layer on its own rows. One without rows still gets a gradient, of zeros."""
    outputs = []
    biases = [None] * len(sizes) if bias is None else bias.flatten(1).unbind()
    for own, matrix, own_bias in zip(rows.split(sizes), weight.flatten(1, -2), biases, strict=True):
        if not matrix.requires_grad:  # It may be quantized.
            matrix = expand(matrix, rows.shape[1], rows.dtype)
        outputs.append(F.linear(own, matrix, own_bias))
    return torch.cat(outputs)
