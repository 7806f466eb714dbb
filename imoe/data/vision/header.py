"""What an image file says about itself, read before it is decoded. OpenCV has no call for that."""

import io
import re
import struct
import warnings
from dataclasses import dataclass

from PIL import ExifTags, Image, TiffImagePlugin

from imoe.data.vision.sizes import MAX_FRAME_PIXELS, TooLarge

_Tag = ExifTags.Base
_TIFF_STARTS = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # The markers SOF0 to SOF15.
_JPEG_SCAN = 0xDA
_PNG = re.compile(rb'\x89PNG.{8}IHDR(.{10})', re.DOTALL)
_NETPBM = re.compile(rb'P([2356])(?:(?:\s|#.*\n)+(\d{1,9})){3}')  # The third number is the value of white.


@dataclass
class Header:
    """The defaults describe a file that Pillow does not know, which OpenCV may still decode.

    Attributes:
        format: Pillow's name for it.
        own_range: Whether its values run over another range than 0 to 255.
        top_bytes_only: Whether OpenCV garbles its full values: it is a TIFF of more than 8 bits, with
            separate planes or of grey and alpha.
        garbled: Whether OpenCV garbles even its top bytes: it has both separate planes and grey and alpha.
        white: The value of white, if the file states it.
        inverted: Whether the lowest value is white.
        transparent: Whether it has an alpha channel or a transparent colour.
        orientation: The EXIF tag, where OpenCV leaves it to us.
        profile: Its ICC colour profile.
    """

    format: str = ''
    height: int = 0
    width: int = 0
    own_range: bool = False
    is_uint16: bool = False
    is_cmyk: bool = False
    top_bytes_only: bool = False
    garbled: bool = False
    white: int | None = None
    inverted: bool = False
    transparent: bool = False
    animated: bool = False
    orientation: int = 1
    profile: bytes | None = None


def read_header(data: bytes) -> Header:
    header = Header()
    # Pillow takes longer to open a small image than OpenCV to decode it, so it is spared the usual ones.
    if _read_jpeg(data, header) or _read_png(data, header):
        return header
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        try:
            if data.startswith(_TIFF_STARTS):
                _read_tiff_tags(data, header)
            else:
                _read_with_pillow(data, header)
        except Image.DecompressionBombError:
            raise TooLarge(f'it has more pixels than the limit of {MAX_FRAME_PIXELS:,}') from None
        except Exception:  # Damage is for OpenCV to judge. It reads some files whose metadata Pillow refuses.
            pass
    _read_netpbm(data, header)
    return header


def _read_jpeg(data: bytes, header: Header) -> bool:
    """Find the size of a JPEG. Returns whether it is one, and has no colour profile."""
    if not data.startswith(b'\xff\xd8'):
        return False
    at, has_profile = 2, False
    while at + 9 <= len(data) and data[at] == 0xFF and data[at + 1] != _JPEG_SCAN:
        marker, length = struct.unpack_from('>BH', data, at + 1)
        if marker in _JPEG_FRAMES and not header.format:
            header.format = 'JPEG'
            header.height, header.width = struct.unpack_from('>HH', data, at + 5)
        has_profile |= data.startswith(b'ICC_PROFILE', at + 4)
        at += 2 + length
    return bool(header.format) and not has_profile


def _read_png(data: bytes, header: Header) -> bool:
    """Find the size and depth of a PNG. Returns whether it is one, and there is no more to know."""
    png = _PNG.match(data)
    if png is None:
        return False
    header.format = 'PNG'
    header.width, header.height, depth, colour_type = struct.unpack('>IIBB', png[1])
    header.own_range = header.is_uint16 = depth == 16
    header.transparent = colour_type in (4, 6)
    at, kinds = 8, set[bytes]()
    while at + 8 <= len(data) and b'IDAT' not in kinds:
        length, kind = struct.unpack_from('>I4s', data, at)
        kinds.add(kind)
        at += 12 + length
    return not (header.own_range or header.transparent or kinds & {b'tRNS', b'iCCP', b'acTL'})


def _read_netpbm(data: bytes, header: Header) -> None:
    if data.startswith((b'PF', b'Pf')):  # Floats.
        header.own_range = True
    elif netpbm := _NETPBM.match(data):
        white = int(netpbm[2])
        scaled_by_opencv = netpbm[1] in b'23' and white < 256
        if white not in (0, 255) and not scaled_by_opencv:
            header.own_range, header.white = True, white


def _read_with_pillow(data: bytes, header: Header) -> None:
    image = Image.open(io.BytesIO(data))
    header.format, header.is_cmyk = image.format or '', image.mode == 'CMYK'
    header.width, header.height = image.size
    header.own_range |= image.mode == 'I;16'
    header.profile = image.info.get('icc_profile')
    header.transparent = image.mode in ('RGBA', 'LA', 'PA') or 'transparency' in image.info
    if image.format in ('GIF', 'PNG', 'WEBP'):  # The further pictures of a JPEG are previews.
        header.animated = getattr(image, 'is_animated', False)
    if not (header.transparent or header.own_range):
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
    bits = max(tags.get(_Tag.BitsPerSample, (1,)))
    is_unsigned = max(tags.get(_Tag.SampleFormat, (1,))) == 1
    header.own_range, header.is_uint16 = bits > 8, bits == 16 and is_unsigned
    photometric = tags.get(_Tag.PhotometricInterpretation)
    header.inverted, header.is_cmyk = photometric == 0, photometric == 5
    channels = tags.get(_Tag.SamplesPerPixel, 1)
    is_planar = channels > 1 and tags.get(_Tag.PlanarConfiguration) == 2
    header.top_bytes_only = bits > 8 and (is_planar or channels == 2)
    header.garbled = bits > 8 and is_planar and channels == 2
    # Alpha is a second or fourth channel, unless the file calls that unspecified.
    header.transparent = channels in (2, 4) and not header.is_cmyk and tags.get(_Tag.ExtraSamples) != (0,)
    header.profile = tags.get(_Tag.InterColorProfile)
    header.animated = bool(tags.next)
