"""Images as sequences of patches (Dosovitskiy et al., 2021), and tables of their positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imoe.errors import ConfigError, UserError


class PatchEmbedding(nn.Conv2d):
    """A linear map of each patch of a square image.

    Attributes:
        grid: The patches along one side.
    """

    def __init__(self, hidden_size: int, image_size: int, patch_size: int, channels: int = 3) -> None:
        if image_size % patch_size:
            raise ConfigError(
                'image_size', f'found {image_size}, expected a multiple of patch_size ({patch_size}).'
            )
        super().__init__(channels, hidden_size, patch_size, patch_size)
        self.image_size, self.grid = image_size, image_size // patch_size

    def reset_parameters(self) -> None:
        """Start as the linear map that it is, not as a convolution."""
        bound = (6 / (len(self.weight) + self.weight.shape[1:].numel())) ** 0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, pixels: Tensor) -> Tensor:
        """From ``[..., channels, size, size]`` to ``[..., patches, hidden_size]``, row by row."""
        expected = [self.in_channels, self.image_size, self.image_size]
        if list(pixels.shape[-3:]) != expected:
            raise UserError(
                f'The data gives pictures of shape {list(pixels.shape[-3:])}, but model.image_size is '
                f'{self.image_size}, so {expected} is expected.'
            )
        patches = super().forward(pixels.reshape(-1, *expected)).flatten(2).mT
        return patches.reshape(*pixels.shape[:-3], *patches.shape[1:])


def sincos_positions(grid: int, width: int, scale: float = 1.0) -> Tensor:
    """``[grid * grid, width]``: sines and cosines of the row times ``scale``, then those of the column."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64, device='cpu') / (width // 4))
    angles = scale * torch.arange(grid, device='cpu')[:, None].double() * frequencies
    line = torch.cat([angles.sin(), angles.cos()], 1).float()
    return torch.cat([line.repeat_interleave(grid, 0), line.repeat(grid, 1)], 1)


def resize_positions(table: Tensor, size: int, dims: int) -> Tensor:
    """Interpolate a ``[positions, width]`` table linearly, to ``size`` along each of its 1 or 2 ``dims``."""
    old = round(len(table) ** (1 / dims))
    planes = table.float().T.reshape(1, -1, *[old] * dims)
    return F.interpolate(planes, [size] * dims, mode='linear' if dims == 1 else 'bilinear')[0].flatten(1).T
