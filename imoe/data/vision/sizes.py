"""Limits on the size of images and clips. A tiny file can describe more pixels than memory holds."""

from imoe.errors import UserError

MAX_FRAME_PIXELS = 2**27  # Admits the photos of a 108-megapixel camera.
MAX_CLIP_PIXELS = 2**29  # 64 frames of 4K.
MAX_SIDE = 1_000_000  # That of libpng.
MAX_CONFIGURED_SIDE = 2**13  # Of a resize or a crop.


class TooLarge(UserError):
    """Pixels past a limit. The message is a clause, for whoever knows the file's name."""


def check_size(what: str, height: int, width: int, frames: int = 1) -> None:
    """Raise ``TooLarge`` past a limit. ``what`` starts the message, as in ``'it has'``."""
    found = f'{what} {height:,} x {width:,} pixels'
    if height * width > MAX_FRAME_PIXELS:
        raise TooLarge(f'{found}, and the limit is {MAX_FRAME_PIXELS:,} in all')
    if max(height, width) > MAX_SIDE:
        raise TooLarge(f'{found}, and the limit is {MAX_SIDE:,} on a side')
    if frames * height * width > MAX_CLIP_PIXELS:
        raise TooLarge(f'{found} in each of {frames:,} frames, and the limit is {MAX_CLIP_PIXELS:,} in all')
