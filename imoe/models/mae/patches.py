"""Cut images into patches, shuffle those, and put them together again."""

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


def to_patches(pixels: Tensor, size: int) -> Tensor:
    """From ``[batch, channels, H, W]`` to ``[batch, patches, values]``, as (row, column, channel) in each."""
    cells = pixels.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def to_pixels(patches: Tensor, size: int) -> Tensor:
    """The inverse of ``to_patches``, for square images."""
    grid = round(patches.shape[1] ** 0.5)
    cells = patches.reshape(len(patches), grid, grid, size, size, -1)
    return cells.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def pick(rows: Tensor, indices: Tensor) -> Tensor:
    """Those of ``[batch, length, width]`` that ``[batch, count]`` names."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], indices]


def seeded_noise(seed: Tensor, count: int) -> Tensor:
    """``[batch, count]`` distinct random integers, each row a function of its ``seed`` alone.

    A hash needs no generator per row and no host sync, and gives the same on every device.
    """
    x = (seed[:, None] & _LOW_BITS) + torch.arange(count, device=seed.device) * 0x9E3779B9 & _LOW_BITS
    for _ in range(3):  # Each step is one-to-one on 32 bits, and no product overflows.
        x = (x ^ x >> 16) * 0x45D9F3B & _LOW_BITS
    return x ^ x >> 16
