"""Which positions each copy of a row keeps, and which it must predict."""

import torch
from torch import Tensor

from imoe.errors import UserError


def draw_masks(seed: Tensor, length: int, copies: int, mask_ratio: float) -> Tensor:
    """``[rows * copies, length]``, True where hidden. A row's masks depend on its ``seed`` alone.

    Each copy keeps a uniformly drawn ``floor(length * (1 - mask_ratio))`` positions, and at least one.
    """
    generator = torch.Generator()
    orders = []
    for value in seed.tolist():
        generator.manual_seed(value)
        orders.append(torch.rand(copies, length, generator=generator, dtype=torch.float64).argsort(1))
    return torch.cat(orders) >= max(1, int(length * (1 - mask_ratio)))


def split_positions(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The kept and the hidden positions of each copy, in ascending order."""
    counts = (~mask).sum(1).unique().tolist()
    if len(counts) > 1 or not counts[0]:
        raise UserError(f'mask keeps {counts} positions in its rows, expected one number above 0 for all.')
    order = mask.byte().argsort(dim=1, stable=True)
    return order[:, : counts[0]], order[:, counts[0] :]


def rotate_inner_tokens(input_ids: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Each row with the two halves of its text exchanged, and a mask of the positions that take part.

    The first and the last real token, which mark the start and the end, stay in place. So does the padding.
    """
    positions = torch.arange(input_ids.shape[1], device=input_ids.device)
    count = real.sum(1, keepdim=True) - 2
    inner = (positions >= 1) & (positions <= count)
    sources = 1 + (positions - 1 + count // 2) % count.clamp(min=1)
    return input_ids.gather(1, sources.where(inner, positions)), inner


def take(rows: Tensor, positions: Tensor) -> Tensor:
    """The entries of ``[rows, length, ...]`` at ``[copies, count]`` positions, as ``[copies, count, ...]``.

    The copies of a row lie side by side. They read it in place, so it is never repeated in full.
    """
    starts = torch.arange(len(rows), device=rows.device) * rows.shape[1]
    flat = positions.reshape(len(rows), positions.numel() // len(rows)) + starts[:, None]
    return rows.flatten(0, 1).index_select(0, flat.flatten()).unflatten(0, positions.shape)
