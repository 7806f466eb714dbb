"""Small videos whose frames show their own number, and the plain way to decode them."""

import importlib.util
from fractions import Fraction

import av
import numpy as np
import pytest

BITS = 8

needs_decord = pytest.mark.skipif(not importlib.util.find_spec('decord'), reason='decord is not installed')
backends = pytest.mark.parametrize('backend', ['pyav', pytest.param('decord', marks=needs_decord)])


def picture(number, height=48, width=64):
    """The number as bars in the top half, over a moving coloured texture."""
    texture = np.random.default_rng(0).integers(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    pixels = np.roll(texture.repeat(4, 0).repeat(4, 1)[:height, :width], number, 1)
    pixels[: height // 2] = 255 * (number >> (np.arange(width) * BITS // width) & 1)[:, None]
    return pixels


def number_on(pixels):
    """Reads the bars of a frame [H, W, 3] with values from 0 to 255."""
    height, width = pixels.shape[:2]
    return sum(
        int(pixels[height // 4, (2 * bit + 1) * width // (2 * BITS), 1] > 127) << bit for bit in range(BITS)
    )


def write(path, count=60, codec='libx264', options=None, *, rate=30, times=None, size=(48, 64), **settings):
    """``settings`` are attributes of the encoder, or ``rotation``, ``mirror`` and ``muxer``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = dict(options or {})
    if codec == 'libx264':  # With AVX-512, x264 encodes the same small frames differently from run to run.
        options['x264-params'] = ':'.join(filter(None, [options.get('x264-params'), 'cpu-independent=1']))
    with av.open(str(path), 'w', options=settings.pop('muxer', {})) as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.height, stream.width = size
        if 'rotation' in settings:
            pytest.importorskip('av', '18', reason='older releases cannot write the tag')
            stream.set_display_rotation(settings.pop('rotation'), hflip=settings.pop('mirror', False))
        for name, value in ({'pix_fmt': 'yuv420p', 'gop_size': 12, 'thread_count': 1} | settings).items():
            setattr(stream.codec_context, name, value)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(picture(number, *size), format='rgb24')
            frame.pts, frame.time_base = times[number] if times else number, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_all(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format='rgb24') for frame in container.decode(video=0)])
