"""Resizing, cropping and flipping.

A transform takes and returns RGB frames, uint8 ``[T, H, W, 3]``; an image is a clip of one frame. All frames
share the random choices, which come from the global generators, since the loader seeds those per sample.
"""

import math
import random
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image

from imoe.arguments import Fraction, PositiveFloat, PositiveInt, at_most, satisfies
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.sizes import MAX_CONFIGURED_SIDE, check_size
from imoe.errors import UserError
from imoe.registry import TRANSFORMS

_is_range = satisfies(lambda pair: len(pair) == 2 and pair[0] <= pair[1], '[lowest, highest]')
OutputSide = Annotated[PositiveInt, at_most(MAX_CONFIGURED_SIDE)]
Size = OutputSide | Annotated[Sequence[OutputSide], satisfies(lambda s: len(s) == 2, '[height, width]')]
Range = Annotated[Sequence[PositiveFloat], _is_range]
AreaRange = Annotated[Range, satisfies(lambda pair: pair[1] <= 1, 'shares of at most 1')]


class CropError(UserError):
    """Frames are smaller than the crop."""


class _Resampling:
    """How frames are resized.

    Args:
        antialias: Average over the pixels that shrink into one, with Pillow, as the image recipes do.
            Otherwise OpenCV samples between the nearest pixels, as the video recipes do.
        rounded: With False the result is float32, still from 0 to 255, which reproduces a recipe that
            resizes floats to the last digits. Only crops and flips may follow.
    """

    def __init__(
        self,
        interpolation: Literal['nearest', 'bilinear', 'bicubic'] = 'bicubic',
        antialias: bool = True,
        rounded: bool = True,
    ) -> None:
        self.interpolation, self.antialias, self.rounded = interpolation, antialias, rounded

    def _resize(self, frames: np.ndarray, height: int, width: int) -> np.ndarray:
        if frames.shape[1:3] == (height, width):
            return frames
        stored = f'{frames.shape[1]:,} x {frames.shape[2]:,}'
        check_size(f'{type(self).__name__} would turn its {stored} into', height, width, len(frames))
        result = np.empty((len(frames), height, width, 3), frames.dtype if self.rounded else np.float32)
        for frame, out in zip(frames, result, strict=True):
            self._resize_into(frame.astype(out.dtype, copy=False), out)
        return result

    def _resize_into(self, frame: np.ndarray, out: np.ndarray) -> None:
        size = (out.shape[1], out.shape[0])
        if not self.antialias:
            import_mmcv().imresize(frame, size, interpolation=self.interpolation, out=out, backend='cv2')
            return
        method = Image.Resampling[self.interpolation.upper()]
        if frame.dtype == np.uint8:
            out[:] = Image.fromarray(frame).resize(size, method)
        else:  # Pillow has floats only in single channels.
            for channel in range(3):
                out[..., channel] = Image.fromarray(frame[..., channel]).resize(size, method)

    def _resize_short_side(self, frames: np.ndarray, side: int) -> np.ndarray:
        height, width = frames.shape[1:3]
        short = min(height, width)
        return self._resize(frames, height * side // short, width * side // short)


@TRANSFORMS.register_module()
class Resize(_Resampling):
    """Resize the short side to ``size``, rounding the long one down, or both sides to ``[height, width]``."""

    def __init__(self, size: Size, **resampling: Any) -> None:
        super().__init__(**resampling)
        self.size = size

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        if isinstance(self.size, Sequence):
            return self._resize(frames, *self.size)
        return self._resize_short_side(frames, self.size)


@TRANSFORMS.register_module()
class RandomResize(_Resampling):
    """Resize the short side to a length drawn uniformly from ``sizes=[lowest, highest]``, and rounded."""

    def __init__(self, sizes: Annotated[Sequence[OutputSide], _is_range], **resampling: Any) -> None:
        super().__init__(**resampling)
        self.sizes = sizes

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        return self._resize_short_side(frames, round(random.uniform(*self.sizes)))


@TRANSFORMS.register_module()
class RandomResizedCrop(_Resampling):
    """Cut out a random box and resize it to ``size`` (Szegedy et al., 2015).

    Args:
        scale: The range of the box's fraction of the area.
        ratio: The range of its aspect ratio, width over height. If ten boxes do not fit, the centre is taken.
    """

    def __init__(
        self, size: Size, scale: AreaRange = (0.08, 1.0), ratio: Range = (3 / 4, 4 / 3), **resampling: Any
    ) -> None:
        super().__init__(**resampling)
        self.size, self.scale, self.ratio = _both_sides(size), scale, ratio

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        height, width = frames.shape[1:3]
        box = random_box(height, width, self.scale, self.ratio)
        if box is None:
            rows = max(1, min(height, round(width / self.ratio[0])))
            columns = max(1, min(width, round(height * self.ratio[1])))
            box = _box((height - rows) // 2, (width - columns) // 2, rows, columns)
        return self._resize(frames[:, box[0], box[1]], *self.size)


class _Crop:
    def __init__(self, size: Size) -> None:
        self.size = _both_sides(size)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        (height, width), (rows, columns) = frames.shape[1:3], self.size
        if height < rows or width < columns:
            raise CropError(
                f'{type(self).__name__} cannot cut {rows} x {columns} pixels from {height} x {width}. '
                'Put a Resize before it.'
            )
        box = _box(self._start(height - rows), self._start(width - columns), rows, columns)
        return frames[:, box[0], box[1]]

    def _start(self, room: int) -> int:
        raise NotImplementedError


@TRANSFORMS.register_module()
class CenterCrop(_Crop):
    """Cut ``size`` or ``[height, width]`` from the centre."""

    def _start(self, room: int) -> int:
        return round(room / 2)


@TRANSFORMS.register_module()
class RandomCrop(_Crop):
    """Cut ``size`` or ``[height, width]`` from anywhere."""

    def _start(self, room: int) -> int:
        return random.randint(0, room)


@TRANSFORMS.register_module()
class RandomFlip:
    """Flip horizontally, with probability ``prob``."""

    def __init__(self, prob: Fraction = 0.5) -> None:
        self.prob = prob

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        return frames[:, :, ::-1] if random.random() < self.prob else frames


def random_box(
    height: int, width: int, scale: Sequence[float], ratio: Sequence[float]
) -> tuple[slice, slice] | None:
    """Rows and columns of a box with uniform area and log-uniform aspect ratio, or None after ten tries."""
    for _ in range(10):
        area = height * width * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return _box(random.randint(0, height - rows), random.randint(0, width - columns), rows, columns)
    return None


def _box(top: int, left: int, rows: int, columns: int) -> tuple[slice, slice]:
    return slice(top, top + rows), slice(left, left + columns)


def _both_sides(size: Size) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)
