"""What an image file says about itself. Pillow reads that without decoding, which OpenCV cannot."""

import io
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

from PIL import ExifTags, Image, TiffImagePlugin

from imoe.data.vision.sizes import MAX_FRAME_PIXELS, TooLarge

_Tag = ExifTags.Base
_TIFF_STARTS = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')
_NETPBM = re.compile(rb'P([2356])(?:(?:\s|#.*\n)+(\d{1,9})){3}')  # The third number is the value of white.


@dataclass
class Header:
    """The defaults describe a file that Pillow does not know, which OpenCV may still decode.

    Attributes:
        format: Pillow's name for it.
        own_range: Whether its values run over another range than 0 to 255.
        white: The value of white, if the file states it.
        inverted: Whether the lowest value is white.
        transparent: Whether it has an alpha channel or a transparent colour.
        orientation: The EXIF tag, where OpenCV leaves it to us.
        profile: Its ICC colour profile.
    """

    format: str = ''
    mode: str = ''
    height: int = 0
    width: int = 0
    own_range: bool = False
    white: int | None = None
    inverted: bool = False
    transparent: bool = False
    animated: bool = False
    orientation: int = 1
    profile: bytes | None = None


def read_header(data: bytes) -> Header:
    header = Header()
    # Damage is for the decoder to judge. It reads some files whose metadata Pillow refuses.
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        try:
            _read_with_pillow(data, header)
        except Image.DecompressionBombError:
            raise TooLarge(f'it has more pixels than the limit of {MAX_FRAME_PIXELS:,}') from None
        except Exception:
            pass
        if data.startswith(_TIFF_STARTS):
            with suppress(Exception):
                _read_tiff_tags(data, header)
    if netpbm := _NETPBM.match(data):
        white = int(netpbm[2])
        scaled_by_opencv = netpbm[1] in b'23' and white < 256
        if white not in (0, 255) and not scaled_by_opencv:
            header.own_range, header.white = True, white
    if data.startswith((b'PF', b'Pf')):  # Netpbm's floats.
        header.own_range = True
    return header


def _read_with_pillow(data: bytes, header: Header) -> None:
    image = Image.open(io.BytesIO(data))
    header.format, header.mode = image.format or '', image.mode
    header.width, header.height = image.size
    header.profile = image.info.get('icc_profile')
    header.transparent = image.mode in ('RGBA', 'LA', 'PA') or 'transparency' in image.info
    if image.format == 'PNG':
        header.own_range = data[24] == 16  # The bit depth, which Pillow hides for colour.
    if image.format in ('GIF', 'PNG', 'TIFF', 'WEBP'):  # The further pictures of a JPEG are previews.
        header.animated = getattr(image, 'is_animated', False)
    if image.format == 'TIFF' or not (header.transparent or header.own_range):
        return
    # Pillow decodes a whole PNG to look for EXIF behind its pixels.
    affordable = header.height * header.width <= MAX_FRAME_PIXELS
    if 'exif' in image.info or (affordable and b'eXIf' in data):
        header.orientation = image.getexif().get(_Tag.Orientation, 1)


def _read_tiff_tags(data: bytes, header: Header) -> None:
    """Pillow opens no TIFF of float or 32-bit colour, but it parses the tags of any."""
    is_big = b'+' in data[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if is_big else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    header.format = 'TIFF'
    header.height, header.width = int(tags[_Tag.ImageLength]), int(tags[_Tag.ImageWidth])
    header.own_range = max(tags.get(_Tag.BitsPerSample, (1,))) > 8
    header.inverted = tags.get(_Tag.PhotometricInterpretation) == 0
