"""Experts in torch's own transformer layers, whose MLP is no module but a few of their attributes."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from imoe.layers.conversion import Conversion, Shapes
from imoe.layers.upcycled import UpcycledMLP
from imoe.protocols import ignores_weights


class _WithExperts(nn.Module):
    mlp: UpcycledMLP
    self_attn: nn.MultiheadAttention

    def _ff_block(self, x: Tensor) -> Tensor:
        """The load is balanced within each sample, so the batch must come first."""
        if self.self_attn.batch_first or x.ndim == 2:
            return self.mlp(x)
        return self.mlp(x.transpose(0, 1)).transpose(0, 1)

    @ignores_weights
    def conversions(self, offered: Shapes) -> dict[str, Conversion]:
        """The dense weights are named as the layer's own."""
        return {f'mlp.{name}': recipe for name, recipe in self.mlp.conversions(offered).items()}


class UpcycledEncoderLayer(_WithExperts, nn.TransformerEncoderLayer):
    """``nn.TransformerEncoderLayer`` with the experts ``mlp``."""


class UpcycledDecoderLayer(_WithExperts, nn.TransformerDecoderLayer):
    """``nn.TransformerDecoderLayer`` with the experts ``mlp``."""


# Each with what it becomes, and the dropout after its MLP. A subclass may use the attributes otherwise.
TORCH_LAYERS: dict[type, tuple[type, str]] = {
    nn.TransformerEncoderLayer: (UpcycledEncoderLayer, 'dropout2'),
    nn.TransformerDecoderLayer: (UpcycledDecoderLayer, 'dropout3'),
}


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def mlp_of(layer: Any) -> nn.Module:
    """The layer's MLP as one module, whose weights have the names that they have in the layer."""
    parts = OrderedDict((name, getattr(layer, name)) for name in _part_names(layer))
    parts['activation'] = _Function(layer.activation)
    mlp = nn.Sequential(parts)
    mlp.training = layer.training
    return mlp


def install_experts(model: nn.Module, layer: Any, experts: UpcycledMLP) -> None:
    """Put ``experts`` in the place of the MLP of ``layer``, which is part of ``model``."""
    for name in _part_names(layer):
        delattr(layer, name)
    layer.__class__ = TORCH_LAYERS[type(layer)][0]
    layer.mlp = experts
    # These two switch off torch's fused inference, which reads linear1 and linear2 itself.
    layer.activation_relu_or_gelu = 0
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and layer in encoder.layers:
            encoder.use_nested_tensor = False


def _part_names(layer: nn.Module) -> tuple[str, ...]:
    return 'linear1', 'activation', 'dropout', 'linear2', TORCH_LAYERS[type(layer)][1]
