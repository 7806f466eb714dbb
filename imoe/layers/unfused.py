"""Experts that the fused op cannot compute: with any other activation, or with dropout after it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imoe.ops import ExpertLoRA, Grouping, combine, gather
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

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        grouping: Grouping,
        up_weight: Tensor,
        down_weight: Tensor,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        lora: ExpertLoRA,
    ) -> Tensor:
        """The arguments are those of ``expert_ffn``."""
        sizes = grouping.offsets.diff().tolist()
        rows = gather(x, grouping)
        unused = len(rows) - sum(sizes)  # The rows of dropped assignments come last.
        up = _project(rows[: sum(sizes)], sizes, up_weight, up_bias, lora.up_a, lora.up_b, lora.scale)
        if up_weight.shape[1] == 1:
            hidden = self.activation(up)
        else:
            gate, linear = up.chunk(2, 1)
            hidden = self.activation(gate.clone()) * linear  # The activation may work in place.
        hidden = self.dropout(hidden)
        rows = _project(hidden, sizes, down_weight, down_bias, lora.down_a, lora.down_b, lora.scale)
        return combine(F.pad(rows, (0, 0, 0, unused)), weights, grouping)


def _project(
    rows: Tensor,
    sizes: list[int],
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    """Each expert's linear layer on its own rows. One without rows still gets a gradient, of zeros."""
    outputs = []
    biases = [None] * len(sizes) if bias is None else bias.flatten(1).unbind()
    for own, matrix, own_bias in zip(rows.split(sizes), weight.flatten(1, -2), biases, strict=True):
        if not matrix.requires_grad:  # It may be quantized.
            matrix = expand(matrix, rows.shape[1], rows.dtype)
        outputs.append(F.linear(own, matrix, own_bias))
    output = torch.cat(outputs)
    if lora_a is None or lora_b is None:
        return output
    return output + _project(_project(rows, sizes, lora_a, None) * lora_scale, sizes, lora_b, None)
