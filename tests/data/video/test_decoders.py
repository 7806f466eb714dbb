"""A sampled frame equals that frame of a sequential decode, whatever the file and the backend."""

import importlib
from contextlib import ExitStack

import av
import numpy as np
import pytest

from imoe.data.video import decoders
from imoe.data.video.reader import read_frames
from imoe.data.vision import Unreadable
from tests.data.video.clips import backends, decode_all, needs_decord, number_on, picture, write

B_FRAMES = 'bframes=3:b-adapt=0:scenecut=0'
OPEN_GOP = {'x264-params': f'open-gop=1:{B_FRAMES}'}
KINDS = {
    'h264.mp4': dict(options={'x264-params': B_FRAMES}),
    'h264.mkv': dict(options={'x264-params': B_FRAMES}),
    'h264.avi': dict(options={'x264-params': B_FRAMES}),
    'h264.ts': dict(options=OPEN_GOP),
    'raw.h264': {},
    'fragments.mp4': dict(muxer={'movflags': 'frag_keyframe+empty_moov'}),
    'open_gop.mp4': dict(options=OPEN_GOP),
    'intra_refresh.mp4': dict(options={'x264-params': 'intra-refresh=1:bframes=0:ref=1'}),
    'edit_list.mp4': dict(times=range(-7, 53)),
    'late_start.mp4': dict(times=range(20, 80)),
    'variable_rate.mp4': dict(times=[n + n * n // 20 for n in range(60)]),
    'variable_rate.mkv': dict(times=[n + n * n // 20 for n in range(60)]),
    'one_frame.mp4': dict(count=1),
    'odd_width.mp4': dict(size=(36, 68)),
    'bt709.mp4': dict(colorspace=1, color_primaries=1, color_trc=1, color_range=1),
    'bt2020.mp4': dict(colorspace=9, color_range=1),
    'full_range.mp4': dict(color_range=2),
    'ten_bits.mp4': dict(pix_fmt='yuv420p10le'),
    'hevc.mp4': dict(codec='libx265', options={'x265-params': f'log-level=none:pools=none:{B_FRAMES}'}),
    'vp9.webm': dict(codec='libvpx-vp9', options={'cpu-used': '8'}),
    'vp9_full_range.webm': dict(codec='libvpx-vp9', options={'cpu-used': '8'}, color_range=2),
    'av1.mp4': dict(codec='libsvtav1', options={'preset': '11', 'svtav1-params': 'lp=1'}, size=(64, 64)),
    'mpeg4.avi': dict(codec='mpeg4', max_b_frames=2),
    'mjpeg.mov': dict(codec='mjpeg', pix_fmt='yuvj420p'),
}


@pytest.fixture(scope='module', params=KINDS)
def video(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp('video') / request.param, **KINDS[request.param])


def read(path, numbers, backend='pyav'):
    frames, places = read_frames(path, lambda length, rate: np.array(numbers), backend)
    return frames[places]


def read_all(path, backend='pyav'):
    return read_frames(path, lambda length, rate: np.arange(length), backend)[0]


@backends
def test_sampled_frames_equal_a_sequential_decode(video, backend):
    expected, random = decode_all(video), np.random.default_rng(0)
    hidden = 7 if video.stem == 'edit_list' else 0
    assert [number_on(frame) for frame in expected] == list(range(hidden, hidden + len(expected)))
    assert np.array_equal(read_all(video, backend), expected)
    singles = [[number % len(expected)] for number in (0, 10, 11, 12, 13, 23, 35, -1)]
    for numbers in singles + [random.integers(len(expected), size=size) for size in (2, 2, 3, 4, 8)]:
        assert np.array_equal(read(video, numbers, backend), expected[numbers]), numbers


@backends
@pytest.mark.parametrize('mirror', [False, True])
@pytest.mark.parametrize('rotation', [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, backend, rotation, mirror):
    stored = decode_all(write(tmp_path / 'plain.mp4', 6))
    expected = np.rot90(stored, rotation // 90, (1, 2))  # The tag turns anticlockwise, then mirrors.
    path = write(tmp_path / 'turned.mp4', 6, rotation=rotation, mirror=mirror)
    assert np.array_equal(read_all(path, backend), expected[:, :, ::-1] if mirror else expected)


def test_only_the_needed_packets_are_decoded(tmp_path, monkeypatch):
    path, pictures, decode = write(tmp_path / 'a.mp4', **KINDS['h264.mp4']), [], decoders.Video._decode

    def watched(self, packet):
        frames = decode(self, packet)
        pictures.extend(number_on(frame.to_ndarray(format='rgb24')) for frame in frames)
        return frames

    monkeypatch.setattr(decoders.Video, '_decode', watched)
    with ExitStack() as files:
        decoders.Video(str(path), files).read([20, 48], 'pyav')
    assert pictures == [12, 14, 16, 20, 48]  # Those that 20 may refer to, from its key frame on.


def test_a_file_too_large_to_hold_is_read_twice(video, monkeypatch):
    monkeypatch.setattr(decoders, '_KEPT_BYTES', 0)
    expected = decode_all(video)
    numbers = sorted({len(expected) // 3, len(expected) - 1})
    with ExitStack() as files:
        assert np.array_equal(decoders.Video(str(video), files).read(numbers, 'pyav'), expected[numbers])


@needs_decord
@pytest.mark.parametrize('name', ['h264.mp4', 'bt709.mp4', 'vp9.webm'])
def test_decord_itself_reads_ordinary_files(tmp_path, monkeypatch, name):
    importlib.import_module('decord')
    monkeypatch.delattr(decoders.Video, '_pixels')
    with ExitStack() as files:
        frames = decoders.Video(str(write(tmp_path / name, **KINDS[name])), files).read([5, 40], 'decord')
    assert [number_on(frame) for frame in frames] == [5, 40]


@backends
def test_a_header_that_overstates_the_frame_count_is_not_believed(tmp_path, backend):
    path = write(tmp_path / 'a.avi', 20, 'mpeg4')
    data = bytearray(path.read_bytes())
    for chunk, offset in (b'avih', 24), (b'strh', 40):
        at = data.index(chunk) + offset
        data[at : at + 4] = (5000).to_bytes(4, 'little')
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 5000
    assert [number_on(frame) for frame in read_all(path, backend)] == list(range(20))


@backends
def test_packets_without_a_picture_do_not_count(tmp_path, backend):
    """A copy that starts at an open group keeps packets whose references are gone."""
    path = tmp_path / 'cut.mkv'
    with (
        av.open(
            str(write(tmp_path / 'a.mp4', options={'x264-params': 'open-gop=1:keyint=10:' + B_FRAMES}))
        ) as source,
        av.open(str(path), 'w') as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        packets = packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]
        for packet in packets:
            packet.stream = stream
            copy.mux(packet)
    expected = decode_all(path)
    assert len(expected) < len(packets)
    assert np.array_equal(read_all(path, backend), expected)


@backends
@pytest.mark.parametrize('name', ['index_last.mp4', 'index_first.mp4', 'a.mkv', 'a.avi'])
def test_a_truncated_file_is_named(tmp_path, backend, name):
    path = write(tmp_path / name, muxer={'movflags': 'faststart'} if 'first' in name else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(Unreadable, match=name):
        read(path, [0], backend)


@backends
@pytest.mark.parametrize('content', [None, b'', b'<html>Not found</html>'])
def test_a_file_that_is_no_video_is_named(tmp_path, backend, content):
    if content is not None:
        (tmp_path / 'a.mp4').write_bytes(content)
    with pytest.raises(Unreadable, match=r'a\.mp4: (No such file|Invalid data)'):
        read(tmp_path / 'a.mp4', [0], backend)


@backends
def test_overwritten_bytes_give_frames_or_a_named_error(tmp_path, backend):
    whole, random, errors = write(tmp_path / 'whole.mp4').read_bytes(), np.random.default_rng(0), 0
    for at in random.integers(len(whole) - 200, size=20):
        (tmp_path / 'a.mp4').write_bytes(whole[:at] + random.bytes(200) + whole[at + 200 :])
        try:
            frames, _ = read_frames(tmp_path / 'a.mp4', lambda length, rate: np.arange(length), backend, 2)
            assert frames.shape[1:] == picture(0).shape
        except Unreadable as error:
            assert 'a.mp4' in str(error)
            errors += 1
    assert errors


def test_a_name_is_never_taken_for_a_protocol(tmp_path, monkeypatch):
    write(tmp_path / 'concat:été 1.mp4', 3)
    monkeypatch.chdir(tmp_path)
    assert len(read_all('concat:été 1.mp4')) == 3
