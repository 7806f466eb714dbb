"""The convolutional decoder, which predicts the hidden positions from the visible ones around them."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imoe.arguments import Fraction, LayerCount, NonNegativeFactor, PositiveFactor, PositiveInt, Width
from imoe.errors import ConfigError
from imoe.models.data2vec2.masking import take


class ConvDecoder(nn.Module):
    """Convolutions along the sequence, each with a norm and a GELU, then a projection.

    Args:
        input_size: The encoder's width, which is also that of the predictions.
        hidden_size: The channels of each convolution.
        num_layers: How many convolutions there are.
        kernel_size: The positions that one of them reads.
        groups: Their groups of channels.
        residual: Whether a layer's input is added to its output, where the widths agree.
        projection_layers: The linear layers at the end, with a GELU between each two.
        projection_ratio: The width between them, over ``hidden_size``.
        input_dropout: Dropout on the encoder's output.
        noise_std: The standard deviation of the noise that stands at the hidden positions in training.
    """

    def __init__(
        self,
        input_size: Width,
        hidden_size: Width = 768,
        num_layers: LayerCount = 5,
        kernel_size: Width = 9,
        groups: PositiveInt = 1,
        residual: bool = False,
        projection_layers: LayerCount = 2,
        projection_ratio: PositiveFactor = 2.0,
        input_dropout: Fraction = 0.1,
        noise_std: NonNegativeFactor = 0.01,
    ) -> None:
        super().__init__()
        if input_size % groups or hidden_size % groups:
            raise ConfigError(
                'groups', f'found {groups}, expected a divisor of {input_size} and {hidden_size}.'
            )
        self.residual = residual
        self.input_dropout = input_dropout
        self.noise_std = noise_std
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, hidden_size, kernel_size, padding=kernel_size // 2, groups=groups)
            for width in [input_size] + [hidden_size] * (num_layers - 1)
        )
        between = [max(1, int(hidden_size * projection_ratio))] * (projection_layers - 1)
        self.projections = nn.ModuleList(
            nn.Linear(*widths) for widths in itertools.pairwise([hidden_size, *between, input_size])
        )

    def forward(self, encoded: Tensor, kept: Tensor, hidden: Tensor) -> Tensor:
        """The predictions at the ``hidden`` positions, from the vectors ``encoded`` at the ``kept`` ones."""
        x = self.fill(encoded, kept, kept.shape[1] + hidden.shape[1])
        for convolution in self.convolutions:
            y = convolution(x.transpose(1, 2)).transpose(1, 2)[:, : x.shape[1]]  # An even kernel adds one.
            y = F.gelu(F.layer_norm(y, y.shape[-1:]))
            x = x + y if self.residual and x.shape == y.shape else y
        x = take(x, hidden)  # The rest works by position, so it is spared the others.
        for index, projection in enumerate(self.projections):
            x = projection(F.gelu(x) if index else x)
        return x

    def fill(self, encoded: Tensor, kept: Tensor, length: int) -> Tensor:
        """``[copies, length, input_size]``: each vector back in its place, and noise in between."""
        encoded = F.dropout(encoded, self.input_dropout, self.training)
        noise = encoded.new_zeros(len(encoded), length, encoded.shape[-1])
        if self.training and self.noise_std:  # Evaluation then gives the same in any layout.
            noise.normal_(std=self.noise_std)
        return torch.scatter(noise, 1, kept[..., None].expand_as(encoded), encoded)
