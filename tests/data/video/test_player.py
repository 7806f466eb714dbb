"""A clip is what a player shows, or the log says why not. Its size is limited."""

import tarfile
from contextlib import ExitStack
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from imoe.data import CaptionedVideos, LabelledVideos
from imoe.data.video import decoders, reader
from imoe.data.vision import Unreadable
from imoe.errors import ConfigError
from imoe.registry import DATASETS
from tests.data.video.clips import backends, decode_all, number_on, picture, write

RAW = dict(mean=[0, 0, 0], std=[1, 1, 1])
SLOWING = [*range(30), *range(30, 240, 15)]  # In thirtieths of a second.


def read(path, frames=4, stride=1, **settings):
    pixels = LabelledVideos(None, frames=frames, stride=stride, **RAW, **settings).prepare(path)
    return (255 * pixels).round().movedim(-3, -1).numpy().astype(int)


def numbers(clip):
    return [number_on(frame) for frame in clip]


def on_screen(times, ticks):
    return [sum(time - times[0] <= tick for time in times) - 1 for tick in ticks]


def write_frames(container, stream, frames):
    for frame in frames:
        kind = 'rgba' if frame.shape[-1] == 4 else 'rgb24'
        container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format=kind)))
    container.mux(stream.encode())


def add_video(container, codec, pix_fmt, size=(48, 64), **options):
    stream = container.add_stream(codec, 30, options=options)
    stream.height, stream.width = size
    stream.pix_fmt, stream.codec_context.thread_count = pix_fmt, 1
    return stream


@backends
@pytest.mark.parametrize(
    ('name', 'settings'),
    [
        ('a.mp4', {}),
        ('a.mkv', {}),
        ('a.ts', {}),
        ('a.flv', {}),
        ('a.avi', dict(codec='mpeg4')),
        ('a.gif', dict(codec='gif', pix_fmt='rgb8')),
    ],
)
def test_a_variable_frame_rate_is_sampled_by_time(tmp_path, backend, name, settings):
    path = write(tmp_path / name, len(SLOWING), times=SLOWING, **settings)
    assert numbers(read(path, 8, 30, backend=backend)) == on_screen(SLOWING, range(0, 240, 30))
    assert numbers(read(path, 8, 7, backend=backend)) == on_screen(SLOWING, range(0, 56, 7))


@pytest.mark.parametrize('start', [-5, 90], ids=['edit list', 'late start'])
def test_time_counts_from_the_first_frame_shown(tmp_path, start):
    times = [start + time for time in SLOWING]
    hidden = sum(time < 0 for time in times)
    clip = read(write(tmp_path / 'a.mp4', len(times), times=times), 6, 20)
    assert numbers(clip) == [hidden + number for number in on_screen(times[hidden:], range(0, 120, 20))]


def test_training_clips_start_evenly_in_time(tmp_path):
    path = write(tmp_path / 'a.mkv', len(SLOWING), times=SLOWING)
    torch.manual_seed(0)
    clips = np.array([numbers(read(path, 2, 30, training=True)) for _ in range(30)])
    times = np.array(SLOWING)[clips]
    assert (abs(times[:, 1] - times[:, 0] - 30) < 15).all()
    assert (times[:, 0] < 30).mean() < 0.4  # That second holds two thirds of the frames.


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv', 'a.avi', 'a.ts', 'a.flv'])
@pytest.mark.parametrize('rate', [2, 25, Fraction(30000, 1001), 120], ids=str)
def test_a_constant_frame_rate_keeps_the_frames_of_its_formula(tmp_path, caplog, name, rate):
    path = write(tmp_path / name, 30, rate=rate, options={'preset': 'veryfast'})
    expected = (np.arange(12) * (11 * float(rate) / 30)).astype(int) % 30
    assert numbers(read(path, 12, 11)) == expected.tolist() and not caplog.text


def test_joined_transport_streams_play_on(tmp_path):
    parts = [write(tmp_path / f'{start}.ts', 16, times=range(start, start + 16)) for start in (0, 9000)]
    with ExitStack() as files, av.open(str(tmp_path / 'a.ts'), 'w') as joined:
        sources = [files.enter_context(av.open(str(part))) for part in parts]
        stream = joined.add_stream_from_template(sources[0].streams.video[0])
        for source in sources:
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    joined.mux(packet)
    assert numbers(read(tmp_path / 'a.ts', 4, 8)) == [0, 8, 0, 8]


def write_with_cover(path, attached, frames):
    """Sound, after a cover that is the default stream, and a video if it has ``frames``."""
    with av.open(str(path), 'w') as container:
        cover = add_video(container, 'mjpeg', 'yuvj420p', (96, 128))
        cover.disposition = av.stream.Disposition.attached_pic if attached else av.stream.Disposition.default
        video = add_video(container, 'libx264', 'yuv420p') if frames else None
        sound = container.add_stream('aac', 8000, layout='mono')
        write_frames(container, cover, [picture(99, 96, 128)])
        if video:
            write_frames(container, video, map(picture, range(frames)))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), 'fltp', 'mono')
        silence.sample_rate = 8000
        container.mux(sound.encode(silence) + sound.encode())
    return path


@backends
@pytest.mark.parametrize(('name', 'attached'), [('a.mp4', True), ('a.mp4', False), ('a.mkv', False)])
def test_a_cover_picture_is_never_the_clip(tmp_path, backend, name, attached):
    with pytest.raises(Unreadable, match=f'{name}: it has a cover picture, but no video'):
        read(write_with_cover(tmp_path / name, attached, 0), backend=backend)
    assert numbers(read(write_with_cover(tmp_path / name, attached, 6), backend=backend)) == [0, 1, 2, 3]


@backends
@pytest.mark.parametrize(
    ('aspect', 'rotation', 'shape'), [('3/2', 0, (48, 96)), ('1/2', 0, (96, 64)), ('3/2', 90, (96, 48))]
)
def test_non_square_pixels_are_stretched_on_request(tmp_path, caplog, backend, aspect, rotation, shape):
    turn = dict(rotation=rotation) if rotation else {}
    path = write(tmp_path / 'a.mp4', 4, sample_aspect_ratio=Fraction(aspect), **turn)
    clip = read(path, square_pixels=True, backend=backend)
    assert clip.shape[1:3] == shape and not caplog.text
    assert numbers(np.rot90(clip, -rotation // 90, (1, 2))) == [0, 1, 2, 3]
    assert np.array_equal(read(path, backend=backend), np.rot90(decode_all(path), rotation // 90, (1, 2)))
    assert 'a.mp4 has pixels' in caplog.text and 'square_pixels=True' in caplog.text


@backends
@pytest.mark.parametrize(
    ('name', 'codec', 'pix_fmt'),
    [('a.mov', 'qtrle', 'argb'), ('a.mkv', 'ffv1', 'yuva420p'), ('a.webm', 'libvpx-vp9', 'yuva420p')],
)
def test_alpha_is_laid_over_the_background_on_request(tmp_path, caplog, backend, name, codec, pix_fmt):
    rgba = np.full((48, 64, 4), (200, 0, 0, 255), np.uint8)
    rgba[:, 32:, 3] = 0
    with av.open(str(tmp_path / name), 'w') as container:
        write_frames(container, add_video(container, codec, pix_fmt), [rgba] * 4)
    clip = read(tmp_path / name, background=[0, 0, 200], backend=backend)
    np.testing.assert_allclose(clip[:, 24, [8, 56]], [[(200, 0, 0), (0, 0, 200)]] * 4, atol=4)
    assert not caplog.text
    assert np.array_equal(read(tmp_path / name, backend=backend), decode_all(tmp_path / name))
    assert f'{name} has transparency' in caplog.text


@backends
@pytest.mark.parametrize('pix_fmt', ['yuv420p', 'yuv420p10le'])
@pytest.mark.parametrize('full', [False, True])
@pytest.mark.parametrize(
    ('matrix', 'red', 'blue'), [(6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)]
)
def test_colours_follow_the_range_and_matrix_of_the_file(tmp_path, backend, pix_fmt, full, matrix, red, blue):
    r, g, b = colour = np.array([220, 60, 30])
    y = red * r + (1 - red - blue) * g + blue * b
    cb, cr = (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)
    planes = (
        (y, 128 + cb, 128 + cr) if full else (16 + y * 219 / 255, 128 + cb * 224 / 255, 128 + cr * 224 / 255)
    )
    scale, kind = (1, np.uint8) if pix_fmt == 'yuv420p' else (4, np.uint16)
    frame = av.VideoFrame(64, 48, pix_fmt)
    frame.colorspace, frame.color_range = matrix, 1 + full
    for plane, value in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, kind)[:] = round(scale * value)
    with av.open(str(tmp_path / 'a.mp4'), 'w') as container:
        stream = add_video(container, 'libx264', pix_fmt, qp='1')
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full
        container.mux(stream.encode(frame) + stream.encode())
    np.testing.assert_allclose(read(tmp_path / 'a.mp4', 1, backend=backend)[0, 9, 9], colour, atol=3)


def test_hdr_is_named_once_also_from_a_shard(tmp_path, caplog):
    write(tmp_path / 'a.mp4', 2, pix_fmt='yuv420p10le', color_trc=18, colorspace=9, color_primaries=9)
    (tmp_path / 'a.txt').write_text('bars')
    with tarfile.open(tmp_path / 'shard.tar', 'w') as shard:
        for name in 'a.mp4', 'a.txt':
            shard.add(tmp_path / name, name)
    data = CaptionedVideos(tmp_path / 'shard.tar')
    assert data[0]['readable'] and data[0]['readable']
    assert caplog.text.count('shard.tar/a.mp4 is an HDR video') == 1


@backends
@pytest.mark.parametrize(
    ('name', 'codec'), [('a.mkv', 'libx264'), ('a.mp4', 'libx264'), ('a.webm', 'libvpx-vp9')]
)
@pytest.mark.parametrize('later', [(24, 32), (96, 128)], ids=['smaller', 'larger'])
def test_a_change_of_resolution_keeps_the_whole_picture(tmp_path, backend, name, codec, later):
    with av.open(str(tmp_path / name), 'w') as container:
        stream = add_video(container, codec, 'yuv420p')
        for start, size in (0, (48, 64)), (6, later):
            encoder = av.CodecContext.create(codec, 'w')  # It repeats its headers in the stream.
            encoder.height, encoder.width = size
            encoder.pix_fmt, encoder.time_base, encoder.thread_count = 'yuv420p', Fraction(1, 30), 1
            frames = [av.VideoFrame.from_ndarray(picture(start + n, *size), format='rgb24') for n in range(6)]
            for number, frame in enumerate(frames):
                frame.pts = start + number
            for frame in [*frames, None]:
                for packet in encoder.encode(frame):
                    packet.stream = stream
                    container.mux(packet)
    clip = read(tmp_path / name, 4, 3, backend=backend)
    assert clip.shape == (4, 48, 64, 3) and numbers(clip) == [0, 3, 6, 9]


@backends
@pytest.mark.parametrize(('limit', 'value'), [('MAX_FRAME_PIXELS', 3000), ('MAX_CLIP_PIXELS', 12000)])
def test_huge_frames_are_unreadable_by_name(tmp_path, monkeypatch, backend, limit, value):
    monkeypatch.setattr(reader, limit, value)
    with pytest.raises(Unreadable, match=rf'a\.mp4: .*limit (of|is) {value:,}'):
        read(write(tmp_path / 'a.mp4', 4), backend=backend)


def test_the_number_of_frames_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, 'MAX_FRAMES', 4)
    with ExitStack() as files:
        assert decoders.Video(str(write(tmp_path / 'a.mp4', 4)), files).length == 4
        with pytest.raises(decoders.DamagedVideo, match='more frames than the limit of 4'):
            decoders.Video(str(write(tmp_path / 'b.mp4', 5)), files)


def test_a_clip_that_would_outgrow_memory_is_unreadable_by_name(tmp_path):
    path = write(tmp_path / 'a.mp4', 2, size=(256, 340))
    with pytest.raises(Unreadable, match=r'a\.mp4: its clip would have 256 x 340 pixels in each of 8,000'):
        read(path, 8000)
    with pytest.raises(Unreadable, match=r'a\.mp4: its views would have'):
        read(path, 8, views=dict(starts=1000))


@pytest.mark.parametrize(
    ('settings', 'key'),
    [
        (dict(frames=10**5), 'frames'),
        (dict(stride=10**20), 'stride'),
        (dict(views=dict(starts=2000)), 'views'),
    ],
)
def test_a_huge_setting_names_its_key(settings, key):
    with pytest.raises(ConfigError, match=f'dataset.{key}: .*limit'):
        DATASETS.build(dict(type='LabelledVideos', files=None, **settings), 'dataset')
