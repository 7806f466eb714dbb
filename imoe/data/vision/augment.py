"""RandAugment and random erasing, in the forms that timm made usual for vision transformers."""

import random
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from imoe.arguments import Fraction, NonNegativeFloat, Repeats, satisfies
from imoe.data.vision.display import Colour
from imoe.data.vision.transforms import AreaRange, Range, random_box
from imoe.registry import TRANSFORMS


def _affine(matrix: Callable[[float, int, int], tuple]) -> Callable[..., Image.Image]:
    return lambda image, level, **how: image.transform(
        image.size, Image.Transform.AFFINE, matrix(level, *image.size), **how
    )


def _enhance(kind: Any) -> Callable[..., Image.Image]:
    return lambda image, level, **_: kind(image).enhance(1 + 0.9 * level)


def _posterize(image: Image.Image, level: float, **_: Any) -> Image.Image:
    """At full strength no bit is left, which Pillow's own function refuses."""
    dropped = 4 + int(4 * abs(level))
    return image.point([value >> dropped << dropped for value in range(256)] * 3)


def _brighten_shadows(image: Image.Image, level: float, **_: Any) -> Image.Image:
    return image.point([value + int(110 * abs(level)) * (value < 128) for value in range(256)] * 3)


# Each takes a picture and a level from -1 to 1. Those without a direction ignore the sign.
OPERATIONS: dict[str, Callable[..., Image.Image]] = {
    'auto_contrast': lambda image, level, **_: ImageOps.autocontrast(image),
    'equalize': lambda image, level, **_: ImageOps.equalize(image),
    'invert': lambda image, level, **_: ImageOps.invert(image),
    'rotate': lambda image, level, **how: image.rotate(30 * level, **how),
    'posterize': _posterize,
    'solarize': lambda image, level, **_: ImageOps.solarize(image, 256 - int(256 * abs(level))),
    'solarize_add': _brighten_shadows,
    'color': _enhance(ImageEnhance.Color),
    'contrast': _enhance(ImageEnhance.Contrast),
    'brightness': _enhance(ImageEnhance.Brightness),
    'sharpness': _enhance(ImageEnhance.Sharpness),
    'shear_x': _affine(lambda level, width, height: (1, 0.3 * level, 0, 0, 1, 0)),
    'shear_y': _affine(lambda level, width, height: (1, 0, 0, 0.3 * level, 1, 0)),
    'shift_x': _affine(lambda level, width, height: (1, 0, 0.45 * level * width, 0, 1, 0)),
    'shift_y': _affine(lambda level, width, height: (1, 0, 0, 0, 1, 0.45 * level * height)),
}


@TRANSFORMS.register_module()
class RandAugment:
    """RandAugment (Cubuk et al., 2020). The defaults are timm's ``rand-m9-mstd0.5-inc1``.

    Args:
        num_ops: How many of the 15 operations are drawn, with replacement.
        magnitude: With ``magnitude_std``, the normal distribution of their strength, clipped to 0..10.
        prob: The probability that an operation drawn is applied.
        fill: The colour of what a rotation, shear or shift exposes.
    """

    needs_uint8 = True

    def __init__(
        self,
        num_ops: Repeats = 2,
        magnitude: Annotated[float, satisfies(lambda m: 0 <= m <= 10, 'a number from 0 to 10')] = 9,
        magnitude_std: NonNegativeFloat = 0.5,
        prob: Fraction = 0.5,
        fill: Colour = (124, 116, 104),
        interpolation: Literal['nearest', 'bilinear', 'bicubic'] = 'bicubic',
    ) -> None:
        self.num_ops, self.magnitude, self.magnitude_std, self.prob = num_ops, magnitude, magnitude_std, prob
        self._how = {'resample': Image.Resampling[interpolation.upper()], 'fillcolor': tuple(fill)}

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        drawn = random.choices(list(OPERATIONS.values()), k=self.num_ops)
        steps = [(operation, self._level()) for operation in drawn if random.random() < self.prob]
        if not steps:
            return frames
        images = [Image.fromarray(frame) for frame in frames]
        for operation, level in steps:
            images = [operation(image, level, **self._how) for image in images]
        return np.stack([np.asarray(image) for image in images])

    def _level(self) -> float:
        magnitude = random.normalvariate(self.magnitude, self.magnitude_std)
        return random.choice((-1, 1)) * min(10, max(0, magnitude)) / 10


@TRANSFORMS.register_module()
class RandomErasing:
    """Fill a random box with standard normal noise (Zhong et al., 2020).

    No uint8 could hold that noise, so this acts on the normalised pixels and ends the list.

    Args:
        scale: The range of the box's fraction of the area.
        ratio: The range of its aspect ratio, width over height.
    """

    after_normalization = True

    def __init__(
        self, prob: Fraction = 0.25, scale: AreaRange = (0.02, 1 / 3), ratio: Range = (0.3, 1 / 0.3)
    ) -> None:
        self.prob, self.scale, self.ratio = prob, scale, ratio

    def __call__(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[-2:]
        if random.random() < self.prob and (box := random_box(height, width, self.scale, self.ratio)):
            erased = pixels[..., box[0], box[1]]
            erased.copy_(torch.randn(erased.shape[-3:]))
        return pixels
