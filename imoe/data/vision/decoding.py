"""From the bytes of an image file to upright 8-bit RGB."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from imoe.data.vision.display import blend, guess_range, srgb_transform, to_8_bits
from imoe.data.vision.header import Header, read_header
from imoe.data.vision.media import Notice, Unreadable, Warn
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.sizes import check_size
from imoe.storage.reading import match_signature

_CONVERT = 'which OpenCV cannot decode. Convert it to PNG or JPEG'
_OTHER_FORMATS = {
    rb'....ftypavi[fs]': f'an AVIF image, {_CONVERT}',
    rb'....ftyp(he[iv][cxms]|m[is]f1)': f'a HEIC image, {_CONVERT}',
    rb'\xff\x0a|....JXL ': f'a JPEG XL image, {_CONVERT}',
    rb'v/1\x01': f'an OpenEXR image, {_CONVERT}',
    rb'.{128}DICM': f'a DICOM image, {_CONVERT}',
    rb'%PDF': f'a PDF document, {_CONVERT}',
    rb'(?i)\s*<(!doctype )?html': 'a web page, not an image. Download it again',
    rb'\s*(<.*)?<svg': f'an SVG drawing, {_CONVERT}',
    rb'....ftyp|\x1aE\xdf\xa3|RIFF....AVI ': 'a video, but an image is expected',
    rb'version https://git-lfs': 'a Git LFS pointer. Fetch the image with git lfs pull',
}
_OPENCV_FORMATS = {'AVIF', 'BMP', 'GIF', 'JPEG', 'JPEG2000', 'MPO', 'PNG', 'PPM', 'SUN', 'TIFF', 'WEBP'}
_FULL_RANGE = 2**14  # A 16-bit image that reaches this is taken to use all its bits.
_OUT_OF_MEMORY = -4  # OpenCV's StsNoMem.


@dataclass(frozen=True)
class ImageDecoder:
    """Decodes with OpenCV. ``Images`` describes the arguments."""

    background: Sequence[int] | None = None
    pixel_range: Sequence[float] | None = None
    to_srgb: bool = False

    def __call__(self, data: bytes, name: str, warn: Warn) -> np.ndarray:
        """Uint8 ``[H, W, 3]``. ``warn`` is called where a viewer would show something else."""
        header = read_header(data)
        check_size('it has', header.height, header.width)
        file = _EncodedImage(data, name, header)
        colours, alpha = self._decode_as_rgb8(file, warn), None
        if colours is None:
            colours, alpha = self._decode_with_alpha(file, warn)
        if header.animated:
            warn(Notice.ANIMATION, 'has several frames or pages, and only the first is read.')
        colours = self._apply_profile(colours, file, warn)
        if alpha is None or alpha.min() == 255:
            return colours
        return self._flatten(colours, alpha, warn)

    def _decode_as_rgb8(self, file: '_EncodedImage', warn: Warn) -> np.ndarray | None:
        """OpenCV's own conversion to 8-bit RGB, or None where that would lose something."""
        header = file.header
        if not header.own_range:
            return None if header.transparent else file.decode('color')
        if header.garbled:
            return None
        needs_alpha = header.transparent and (self.background is not None or not header.top_bytes_only)
        if not header.is_uint16 or needs_alpha or header.inverted or self.pixel_range is not None:
            return None
        top_bytes = file.decode('color')
        if top_bytes.max() < _FULL_RANGE >> 8:
            return None
        if header.transparent:
            warn(Notice.ALPHA, 'has an alpha channel, which is dropped.')
        return top_bytes

    def _decode_with_alpha(self, file: '_EncodedImage', warn: Warn) -> tuple[np.ndarray, np.ndarray | None]:
        if file.header.top_bytes_only:
            raise Unreadable(
                f'Cannot read {file.name}: OpenCV garbles a TIFF of more than 8 bits with separate planes, '
                'or of grey and alpha. Save it as grey, or as interleaved RGB or RGBA.'
            )
        values = _apply_exif_orientation(file.decode('unchanged'), file.header.orientation)
        colours, alpha = _split_alpha(values)
        if file.header.own_range or colours.dtype != np.uint8:
            colours = self._scale(colours, file, warn)
        if colours.ndim == 2:
            colours = np.repeat(colours[..., None], 3, axis=2)
        if not file.header.transparent and file.header.format == 'TIFF':
            return colours, None
        if alpha is None:  # OpenCV loses it in a grey TIFF, and where one grey level is transparent.
            if file.header.transparent:
                alpha = np.asarray(file.with_pillow().convert('RGBA').getchannel('A'))
            return colours, alpha
        if alpha.dtype != np.uint8:
            alpha = to_8_bits(alpha, *guess_range(alpha))
        if file.header.format == 'TIFF' and values.dtype == np.uint8 and self.background is not None:
            colours = np.array(file.with_pillow().convert('RGB'))  # OpenCV has blended them with black.
        return colours, alpha

    def _scale(self, values: np.ndarray, file: '_EncodedImage', warn: Warn) -> np.ndarray:
        """Values of any type to uint8."""
        if self.pixel_range is not None and values.dtype != np.uint8:
            black, white = self.pixel_range
        elif file.header.white:
            black, white = 0, file.header.white
        else:
            black, white = guess_range(values)
            _warn_of_guess(values, black, white, warn)
        is_full_range = values.dtype == np.uint16 and (black, white) == (0, 65535)
        if file.header.format == 'TIFF' and is_full_range and self.background is None:
            return file.decode('color')  # libtiff rounds in a way of its own, and blends alpha with black.
        levels = to_8_bits(values, black, white)
        return 255 - levels if file.header.inverted else levels

    def _apply_profile(self, colours: np.ndarray, file: '_EncodedImage', warn: Warn) -> np.ndarray:
        profile = file.header.profile
        transform = srgb_transform(profile) if isinstance(profile, bytes) else None
        if transform is None:
            return colours
        is_cmyk = file.header.is_cmyk
        if is_cmyk != (transform.input_mode == 'CMYK'):  # It was left over from a conversion.
            return colours
        if transform.input_mode == 'L' and (colours != colours[..., :1]).any():
            return colours
        if not self.to_srgb:
            warn(Notice.PROFILE, 'has a colour profile other than sRGB, which is ignored.')
            return colours
        image = file.with_pillow() if is_cmyk else Image.fromarray(colours).convert(transform.input_mode)
        return np.array(transform.apply(image))

    def _flatten(self, colours: np.ndarray, alpha: np.ndarray, warn: Warn) -> np.ndarray:
        if self.background is not None:
            return blend(colours, alpha, self.background)
        if alpha.min() == alpha.max() or not _is_one_colour(colours):
            warn(Notice.ALPHA, 'has transparency, which is dropped, so hidden colours show.')
            return colours
        name, level = ('white', 255) if colours[0, 0].mean() < 128 else ('black', 0)
        warn(Notice.ALPHA, f'would be blank without its transparency, so it is laid over {name}.')
        return blend(colours, alpha, [level] * 3)


@dataclass(frozen=True)
class _EncodedImage:
    data: bytes
    name: str
    header: Header

    def decode(self, flag: str) -> np.ndarray:
        """With ``'color'`` upright 8-bit RGB, and with ``'unchanged'`` the stored grey, BGR or BGRA."""
        mmcv = import_mmcv()
        try:
            values = mmcv.imfrombytes(self.data, flag, channel_order='rgb', backend='cv2')
        except Exception as error:  # Each decoder fails in ways of its own.
            if getattr(error, 'code', None) == _OUT_OF_MEMORY:
                raise MemoryError from None
            values = None
        if values is None:
            raise self._unreadable()
        check_size('it has', *values.shape[:2])
        return values

    def with_pillow(self) -> Image.Image:
        try:
            image = Image.open(io.BytesIO(self.data))
            image.load()
            return ImageOps.exif_transpose(image)
        except (OSError, SyntaxError, ValueError):  # Pillow calls a broken PNG a syntax error.
            raise self._unreadable() from None

    def _unreadable(self) -> Unreadable:
        return Unreadable(f'Cannot read {self.name}: it is {self._diagnose()}.')

    def _diagnose(self) -> str:
        kind = self.header.format
        if not self.data:
            return 'empty'
        if description := match_signature(self.data, _OTHER_FORMATS, length=1024):
            return description
        if kind == 'TIFF':
            return f'damaged, or has a compression or a number of channels {_CONVERT}'
        if kind and kind not in _OPENCV_FORMATS:
            return f'in the {kind} format, {_CONVERT}'
        return 'damaged, or not an image'


def _apply_exif_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and mirror as the EXIF tag asks."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def _split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """OpenCV's channels as grey or RGB, and alpha."""
    if values.ndim == 2:
        return values, None
    if values.shape[2] == 2:
        return values[..., 0], values[..., 1]
    alpha = values[..., 3] if values.shape[2] == 4 else None
    if values.dtype in (np.uint8, np.uint16):  # OpenCV is ten times as fast as NumPy at this.
        return import_mmcv().bgr2rgb(values), alpha
    return values[..., 2::-1], alpha


def _is_one_colour(colours: np.ndarray) -> bool:
    """Whether all pixels are of one colour."""
    return bool((colours[0] == colours[0, 0]).all() and (colours == colours[0]).all())


def _warn_of_guess(values: np.ndarray, black: float, white: float, warn: Warn) -> None:
    if (black, white) == (0, 1):
        return
    highest = np.nanmax(values)
    fills_16_bits = values.dtype == np.uint16 and highest >= _FULL_RANGE
    if fills_16_bits or highest == black == 0:
        return
    warn(
        Notice.RANGE,
        f'holds {values.dtype} values up to {highest:g}, so {black:g} is read as black and {white:g} as '
        'white. Other files may get another range.',
    )
