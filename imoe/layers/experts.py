"""Feed-forward networks: one that is dense, and a stack of experts that compute the same function."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imoe.arguments import check_value
from imoe.ops import expert_ffn, group_by_expert

Activation = Literal['swiglu', 'gelu', 'gelu_tanh']


class FeedForward(nn.Module):
    """``down(silu(gate(x)) * up(x))`` for SwiGLU (Shazeer, 2020), or ``down(gelu(up(x)))``.

    ``dropout`` acts on the input of ``down``.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        activation: Activation = 'swiglu',
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_value(activation, Activation, 'activation')
        self.activation = activation
        self.dropout = dropout
        self.gate = nn.Linear(hidden_size, ffn_hidden_size, bias) if activation == 'swiglu' else None
        self.up = nn.Linear(hidden_size, ffn_hidden_size, bias)
        self.down = nn.Linear(ffn_hidden_size, hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is not None:
            x = F.silu(self.gate(x)) * self.up(x)
        else:
            x = F.gelu(self.up(x), approximate='tanh' if self.activation == 'gelu_tanh' else 'none')
        return self.down(F.dropout(x, self.dropout) if self.training and self.dropout else x)


class Experts(nn.Module):
    """``num_experts`` copies of ``FeedForward``, stored stacked.

    Attributes:
        up_weight: ``[experts, 2, ffn_hidden_size, hidden_size]`` for SwiGLU: the gate, then the up
            projection. GELU has 1 in place of 2. Either width can thus be split without mixing the two.
        down_weight: ``[experts, hidden_size, ffn_hidden_size]``.
        up_bias: ``[experts, 2 or 1, ffn_hidden_size]``, or None.
        down_bias: ``[experts, hidden_size]``, or None.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        activation: Activation = 'swiglu',
        bias: bool = False,
    ) -> None:
        super().__init__()
        check_value(activation, Activation, 'activation')
        self.activation = activation
        up_shape = (num_experts, 2 if activation == 'swiglu' else 1, ffn_hidden_size)
        self.up_weight = nn.Parameter(torch.empty(*up_shape, hidden_size))
        self.down_weight = nn.Parameter(torch.empty(num_experts, hidden_size, ffn_hidden_size))
        self.up_bias = nn.Parameter(torch.empty(up_shape)) if bias else None
        self.down_bias = nn.Parameter(torch.empty(num_experts, hidden_size)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each expert as ``nn.Linear`` starts."""
        for weight, bias in ((self.up_weight, self.up_bias), (self.down_weight, self.down_bias)):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, keep: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's experts.

        Args:
            x: ``[tokens, hidden_size]``.
            ids: ``[tokens, top_k]``, the experts of each token.
            weights: ``[tokens, top_k]``.
            keep: ``[tokens, top_k]``, False for the assignments that are dropped.
        """
        grouping = group_by_expert(ids, len(self.up_weight), keep)
        parameters = (self.up_weight, self.down_weight, self.up_bias, self.down_bias)
        return expert_ffn(x, weights, grouping, *parameters, activation=self.activation)

    def extra_repr(self) -> str:
        experts, hidden_size, ffn_hidden_size = self.down_weight.shape
        return f'{experts} x ({hidden_size} -> {ffn_hidden_size} -> {hidden_size}), {self.activation}'
