"""Mixup (Zhang et al., 2018) and cutmix (Yun et al., 2019), on a whole batch of images or clips."""

import math
import random
from typing import Literal

import torch
from torch import Tensor

from imoe.arguments import Fraction, NonNegativeFloat
from imoe.errors import ConfigError


class Mixup:
    """Mixes sample i of B with sample B - 1 - i, and their labels in the same proportion.

    Args:
        alpha: Mixup blends the two, with a weight drawn from Beta(alpha, alpha). 0 turns it off.
        cutmix_alpha: The same for cutmix, which pastes a box of the partner.
        prob: The probability of mixing at all.
        switch_prob: The probability of cutmix rather than mixup, when both are on.
        mode: Whether these are drawn once for the batch, for each pair or for each sample.
    """

    def __init__(
        self,
        alpha: NonNegativeFloat = 0.0,
        cutmix_alpha: NonNegativeFloat = 0.0,
        prob: Fraction = 1.0,
        switch_prob: Fraction = 0.5,
        mode: Literal['batch', 'pair', 'sample'] = 'batch',
    ) -> None:
        if not (alpha or cutmix_alpha):
            raise ConfigError('alpha', 'this or cutmix_alpha must be above 0. For no mixing, set mixup=None.')
        self.alpha, self.cutmix_alpha, self.prob, self.mode = alpha, cutmix_alpha, prob, mode
        self._cutmix_prob = switch_prob if alpha and cutmix_alpha else float(not alpha)

    def __call__(self, pixels: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Mix ``pixels`` [B, ..., H, W] in place, and return them with soft labels [B, classes]."""
        size = len(pixels)
        partners, kept = pixels.flip(0), torch.ones(size, 1)
        groups = {
            'batch': [slice(None)],
            'pair': [slice(i, size - i, size - 1 - 2 * i) for i in range(size // 2)],
            'sample': [slice(i, i + 1) for i in range(size)],
        }
        for rows in groups[self.mode]:
            kept[rows] = self._mix(pixels[rows], partners[rows])
        own = torch.zeros(size, classes).scatter_(1, labels[:, None], 1.0)
        return pixels, own * kept + own.flip(0) * (1 - kept)

    def _mix(self, own: Tensor, partner: Tensor) -> float:
        """Change ``own``, and return its weight in the mix (lambda)."""
        if random.random() >= self.prob:
            return 1.0
        if random.random() >= self._cutmix_prob:
            share = random.betavariate(self.alpha, self.alpha)
            own.lerp_(partner, 1 - share)
            return share
        side = math.sqrt(1 - random.betavariate(self.cutmix_alpha, self.cutmix_alpha))
        rows, columns = (_span(length, side) for length in own.shape[-2:])
        own[..., rows, columns] = partner[..., rows, columns]
        return 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / own.shape[-2:].numel()


def _span(length: int, share: float) -> slice:
    centre, half = random.randrange(length), int(length * share) // 2
    return slice(max(0, centre - half), min(length, centre + half))
