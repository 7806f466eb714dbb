"""Columns of a batch that are images or clips, as pictures in true colours."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from imoe.report.pictures import data_url

_SMALLEST = 4  # A tensor with a shorter side is no picture.
_SIDE, _FRAME_SIDE = 384, 160  # To which larger images and frames are shrunk.
_LOSSLESS_SIDE = 96
_SHOWN_VIEWS, _SHOWN_FRAMES = 4, 16


class Picture(NamedTuple):
    """One sample's image, or a strip of frames for each view of its clip.

    Attributes:
        is_small: Whether it is enlarged, and should keep its pixels sharp.
        note: What was left out.
    """

    strips: list[list[str]]
    is_small: bool
    note: str


def as_frames(sample: Tensor) -> Tensor | None:
    """``[views, frames, 1 or 3, H, W]``, if it is an image or a clip with its channels in a usual place."""
    if sample.ndim == 2 and sample.dtype == torch.uint8:
        sample = sample[None]
    if not 3 <= sample.ndim <= 5 or sample.is_complex():
        return None
    for axis, sizes in ((-3, (3,)), (-1, (3,)), (-4, (3,)), (-3, (1,)), (-1, (1,))):
        if -axis <= sample.ndim and sample.shape[axis] in sizes:
            frames = sample.movedim(axis, -3)
            if min(frames.shape[-2:]) >= _SMALLEST and frames.numel():
                return frames[(None,) * (5 - frames.ndim)]
    return None


def guess_colours(samples: list[Tensor]) -> tuple[Callable[[Tensor], Tensor], str]:
    """What brings frames of an unknown normalization to 0 to 255, and a note if that is only a guess."""
    channels = max(frames.shape[-3] for frames in samples)
    values = [frames.float().nan_to_num(0, 0, 0).expand(-1, -1, channels, -1, -1) for frames in samples]
    low = torch.stack([frames.amin((0, 1, 3, 4)) for frames in values]).amin(0)[:, None, None]
    high = torch.stack([frames.amax((0, 1, 3, 4)) for frames in values]).amax(0)[:, None, None]
    if samples[0].dtype == torch.uint8 or (low.min() >= 0 and 32 < high.max() <= 255):
        return lambda frames: frames, ''
    if low.min() >= 0 and high.max() <= 1:
        return lambda frames: 255 * frames, ''
    note = 'The normalization is unknown, so each channel is stretched over its range in the batch.'
    return lambda frames: 255 * (frames - low) / (high - low), note


def draw(frames: Tensor, colours: Callable[[Tensor], Tensor]) -> Picture:
    """``frames`` come from ``as_frames``. Of many views or frames, some are shown, evenly spread."""
    views, length = frames.shape[:2]
    frames = frames[_spread(views, _SHOWN_VIEWS)][:, _spread(length, _SHOWN_FRAMES)]
    counts = zip(frames.shape, (views, length), ('views', 'frames'), strict=False)
    note = ', '.join(f'{shown} of {count} {name}' for shown, count, name in counts if shown < count)
    pixels = colours(frames.float()).nan_to_num().round().clamp(0, 255).byte().expand(-1, -1, 3, -1, -1)
    is_small = max(pixels.shape[-2:]) <= _LOSSLESS_SIDE
    side = _SIDE if length == 1 else _FRAME_SIDE
    return Picture([[_url(frame, side, is_small) for frame in view] for view in pixels], is_small, note)


def _spread(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def _url(frame: Tensor, side: int, lossless: bool) -> str:
    image = Image.fromarray(frame.permute(1, 2, 0).contiguous().numpy())
    image.thumbnail((side, side))
    return data_url(image, 'png' if lossless else 'jpeg')
