"""What a player does beyond decoding: it keeps time, blends transparency and stretches non-square pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from imoe.data.video.sampling import TICKS_PER_SECOND
from imoe.data.vision.display import blend
from imoe.data.vision.media import Notice, Warn
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.sizes import check_size

FrameSampler = Callable[[int, float], np.ndarray]

_ROUNDING_SECONDS = 0.004  # GIF stores hundredths of a second, and Matroska thousandths.


@dataclass(frozen=True)
class Player:
    """``warn`` is called where a player would show something else. ``Videos`` describes the rest."""

    warn: Warn
    background: Sequence[int] | None = None
    square_pixels: bool = False

    def choose_by_time(self, choose: FrameSampler, seconds: Sequence[float]) -> np.ndarray:
        """Choose as if the video had a constant frame rate, and take the frames on screen at those times.

        Args:
            seconds: When each frame appears, and then when the last one ends.
        """
        *starts, end = np.subtract(seconds, seconds[0])
        length = max(1, math.ceil((end - _ROUNDING_SECONDS) * TICKS_PER_SECOND))
        times = choose(length, TICKS_PER_SECOND) / TICKS_PER_SECOND
        return np.searchsorted(starts, times + _ROUNDING_SECONDS, 'right') - 1

    def show(self, frames: np.ndarray, pixel_aspect: float, hdr: bool) -> np.ndarray:
        """RGB from RGB or RGBA frames, whose pixels are ``pixel_aspect`` times as wide as they are high."""
        if hdr:
            self.warn(Notice.HDR, 'is an HDR video, and is not tone-mapped, so its colours are washed out.')
        if frames.shape[-1] == 4:
            frames = self._flatten(frames[..., :3], frames[..., 3])
        if self.square_pixels:
            return _stretch(frames, pixel_aspect)
        if abs(pixel_aspect - 1) > 0.02:
            self.warn(
                Notice.PIXEL_SHAPE,
                f'has pixels {pixel_aspect:.2f} times as wide as they are high, which are read as squares.',
            )
        return frames

    def _flatten(self, colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        if alpha.min() == 255:
            return np.ascontiguousarray(colours)
        if self.background is None:
            self.warn(Notice.ALPHA, 'has transparency, which is dropped, so hidden colours show.')
            return np.ascontiguousarray(colours)
        return np.stack([blend(*frame, self.background) for frame in zip(colours, alpha, strict=True)])


def _stretch(frames: np.ndarray, pixel_aspect: float) -> np.ndarray:
    """Lengthen one side, so that no detail is lost."""
    height = round(frames.shape[1] * max(1, 1 / pixel_aspect))
    width = round(frames.shape[2] * max(1, pixel_aspect))
    if (height, width) == frames.shape[1:3]:
        return frames
    check_size('with square pixels it has', height, width, len(frames))
    return np.stack([import_mmcv().imresize(frame, (width, height), backend='cv2') for frame in frames])
