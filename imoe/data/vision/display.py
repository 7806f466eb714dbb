"""From stored values to the 8-bit RGB that a viewer shows: their range, transparency and colour profile."""

import functools
import io
import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from PIL import Image

from imoe.arguments import satisfies

Colour = Annotated[
    Sequence[int],
    satisfies(lambda rgb: len(rgb) == 3 and all(0 <= v <= 255 for v in rgb), 'three integers from 0 to 255'),
]


def guess_range(values: np.ndarray) -> tuple[float, float]:
    """The values of black and white in an image that does not state them."""
    is_float = values.dtype.kind == 'f'
    finite = values[np.isfinite(values)] if is_float else values
    if not finite.size:
        return 0, 1
    low, high = finite.min().item(), finite.max().item()
    if low < 0:
        return low, high if high > low else 0
    if is_float and high < 16:  # On a scale of 255 these would be black.
        return 0, max(1, high)
    # Sensors of 8, 10 and 12 bits store their counts unscaled.
    return 0, next((white for white in (255, 1023, 4095, 65535) if high <= white), high)


def to_8_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map ``black`` to 0 and ``white`` to 255. Values beyond them are clipped, and NaN is black."""
    if values.dtype == np.uint16 and (black, white) == (0, 65535):
        return (values >> 8).astype(np.uint8)  # As OpenCV does.
    if values.dtype == np.uint16:
        return _table_of_levels(black, white)[values]
    result = np.empty(values.shape, np.uint8)
    rows = max(1, 2**20 // values.shape[1])  # A float copy of a whole large image may not fit in memory.
    for top in range(0, len(values), rows):
        result[top : top + rows] = _levels(values[top : top + rows], black, white)
    return result


@functools.lru_cache(maxsize=8)
def _table_of_levels(black: float, white: float) -> np.ndarray:
    return _levels(np.arange(2**16), black, white)


def _levels(values: np.ndarray, black: float, white: float) -> np.ndarray:
    shares = (values.astype(np.float64) - black) / (white - black)
    return np.rint(255 * np.nan_to_num(shares.clip(0, 1))).astype(np.uint8)


def blend(colours: np.ndarray, alpha: np.ndarray, background: Sequence[int]) -> np.ndarray:
    """Lay uint8 ``[H, W, 3]`` with its opacity ``[H, W]`` over a plain colour."""
    canvas = Image.new('RGB', alpha.shape[::-1], tuple(background))
    canvas.paste(Image.fromarray(colours), mask=Image.fromarray(alpha))
    return np.array(canvas)


@functools.lru_cache(maxsize=16)
def srgb_transform(profile: bytes) -> Any:
    """Pillow's transform from an ICC profile to sRGB. None if it is sRGB already, or is invalid."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {'RGB ': 'RGB', 'GRAY': 'L', 'CMYK': 'CMYK'}[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile('sRGB'), mode, 'RGB')
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):  # Viewers ignore such a profile too.
        return None
    # Profiles of sRGB go by many names, so they are told by their effect.
    colours = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert('RGB'))
    return transform if np.abs(change).max() > 5 else None
