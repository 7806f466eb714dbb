import importlib.util
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from imoe.data import LabelledVideos, Loader
from imoe.data.video import videos
from imoe.data.vision import Unreadable
from imoe.errors import ConfigError, UserError
from imoe.registry import DATASETS
from tests.data.video.clips import backends, decode_all, number_on, write

BILINEAR = dict(interpolation='bilinear', antialias=False)


@pytest.fixture
def folder(tmp_path):
    for name in 'jump/a.mp4', 'jump/b.MP4', 'long_walk/c d.mkv':
        write(tmp_path / name)
    (tmp_path / 'jump/.DS_Store').write_text('stray')
    return tmp_path


def build(files, **settings):
    return DATASETS.build(dict(type='LabelledVideos', files=files, frames=4, stride=4) | settings, 'dataset')


def numbers(clip):
    return [number_on(frame) for frame in (clip.permute(0, 2, 3, 1).numpy() + 1) * 127.5]


def batches(dataset, start, count, **settings):
    return [update.micro_batches[0].data for update in Loader(dataset, 3, **settings).updates(start, count)]


@backends
def test_a_sample_is_the_normalised_clip_from_the_first_frame(folder, backend):
    dataset = build(folder, backend=backend)
    assert dataset.class_names == ['jump', 'long walk']
    assert [dataset[index]['labels'] for index in range(len(dataset))] == [0, 0, 1]
    expected = torch.tensor(decode_all(folder / 'jump/a.mp4')[[0, 4, 8, 12]]).permute(0, 3, 1, 2)
    torch.testing.assert_close(dataset[0]['pixels'], (expected / 255 - 0.5) / 0.5)


def test_a_list_gives_the_same_samples(folder):
    (folder / 'list.csv').write_bytes(
        b'\xef\xbb\xbfvideo;label\r\nlong_walk/c d.mkv;1\r\n\r\njump/a.mp4;0\r\n'
    )
    dataset = build(folder / 'list.csv')
    assert [dataset[index]['labels'] for index in range(len(dataset))] == [1, 0]
    assert torch.equal(dataset[0]['pixels'], build(folder)[2]['pixels'])


@pytest.mark.parametrize(
    ('count', 'rate', 'expected'), [(60, 60, [0, 8, 16, 24]), (10, 30, [0, 4, 8, 2]), (1, 30, [0, 0, 0, 0])]
)
def test_the_stride_is_a_time_and_short_videos_start_again(tmp_path, count, rate, expected):
    assert numbers(build(None).prepare(write(tmp_path / 'a.mp4', count, rate=rate))) == expected


def test_training_clips_start_anywhere_and_repeat_with_workers_and_after_a_resume(folder):
    dataset = build(folder, training=True)
    unbroken = batches(dataset, 0, 4)
    clips = np.array([numbers(clip) for batch in unbroken for clip in batch['pixels']])
    assert (np.diff(clips) == 4).all() and len(set(clips[:, 0])) > 6
    torch.testing.assert_close(batches(dataset, 6, 2, num_workers=1), unbroken[2:], rtol=0, atol=0)


@pytest.mark.parametrize('size', [(48, 65), (65, 48)])
def test_views_nest_starts_crops_and_clips_and_decode_once(tmp_path, monkeypatch, size):
    path, calls, read = write(tmp_path / 'a.mp4', size=size, pix_fmt='yuv444p'), [], videos.read_frames
    monkeypatch.setattr(videos, 'read_frames', lambda *given: calls.append(given) or read(*given))
    pixels = build(None, views=dict(starts=2, crops=3, clips=2)).prepare(path)
    whole = torch.tensor(decode_all(path)).permute(0, 3, 1, 2) / 127.5 - 1
    crops = [whole.narrow(2 + size.index(65), offset, 48) for offset in (0, 9, 17)]
    expected = [crop[start + clip :: 4][:4] for start in (0, 43) for crop in crops for clip in (0, 2)]
    torch.testing.assert_close(pixels, torch.stack(expected))
    assert len(calls) == 1


@pytest.mark.golden
@pytest.mark.parametrize(('rounded', 'tolerance'), [(False, 1e-4), (True, 2 / 255)])
def test_crops_match_upstream(golden_dir, monkeypatch, rounded, tolerance):
    """Resizing in uint8, the fast way, stays within one grey level."""
    size = json.loads((golden_dir / 'uni_perceiver_data.json').read_text())['IMG_INPUT_SIZE']
    golden = load_file(golden_dir / 'uni_perceiver_data.safetensors')
    frames = golden['inputs.frames'].numpy()
    monkeypatch.setattr(videos, 'read_frames', lambda *_: (frames, np.arange(len(frames))[None]))
    resize = dict(type='Resize', size=size, rounded=rounded, **BILINEAR)
    pixels = build(None, frames=len(frames), transforms=[resize], views=dict(crops=3)).prepare('')
    torch.testing.assert_close(pixels, golden['outputs.test_crops'], atol=tolerance, rtol=1e-4)


def test_shuffled_clips_keep_their_frames(folder):
    clips = [
        numbers(clip)
        for batch in batches(build(folder, shuffle_frames=True), 0, 3)
        for clip in batch['pixels']
    ]
    assert all(sorted(clip) == [0, 4, 8, 12] for clip in clips) and len(set(map(tuple, clips))) > 4


@pytest.mark.parametrize('views', [None, dict(crops=3, clips=2)])
def test_evaluation_never_swaps_an_unreadable_video(folder, caplog, views):
    (folder / 'jump/a.mp4').write_bytes(b'broken')
    dataset = build(folder, views=views, transforms=[dict(type='Resize', size=24)])
    (batch,) = batches(dataset, 0, 1, shuffle=False)
    assert batch['labels'].tolist() == [-1, 0, 1]
    assert [bool(pixels.any()) for pixels in batch['pixels']] == [False, True, True]
    assert 'a.mp4' in caplog.text
    with pytest.raises(Unreadable, match=r'a\.mp4'):
        dataset.prepare(folder / 'jump/a.mp4')


def test_training_skips_damaged_and_endless_videos_up_to_a_limit(folder, caplog):
    (folder / 'jump/a.mp4').write_bytes(b'broken')
    (folder / 'jump/b.MP4').unlink()
    (batch,) = batches(build(folder, training=True), 0, 1)
    assert batch['labels'].tolist() == [1, 1, 1] and 'a.mp4' in caplog.text
    os.mkfifo(folder / 'jump/b.mp4')
    with pytest.raises(UserError, match=r'b\.mp4: .*timeout=0\.2 s.*max_unreadable'):
        build(folder, training=True, max_unreadable=0, timeout=0.2)[1]


def test_prediction_needs_none_of_the_files(folder):
    section = dict(
        type='LabelledVideos', files='gone/annotation.json', subset='validation', frames=2, stride=5
    )
    assert numbers(LabelledVideos.without_data(section).prepare(folder / 'jump/a.mp4')) == [0, 5]


@pytest.mark.parametrize(
    ('settings', 'key'),
    [
        (dict(backend='opencv'), 'backend'),
        (dict(frames=0), 'frames'),
        (dict(timeout=float('inf')), 'timeout'),
        (dict(transform=[]), 'transform'),
        (dict(subset='training'), 'subset'),
        (dict(extension='.mp4'), 'extension'),
        (dict(views=dict(crop=3)), 'views.crop'),
        (dict(views=dict(clips=0)), 'views.clips'),
        (dict(views=dict(clips=5)), 'views.clips'),
        (dict(views=dict(interleave=False)), 'views.interleave'),
        (dict(views=dict(clips=2), training=True), 'views'),
        (dict(views=dict(crops=3), transforms=[dict(type='CenterCrop', size=8)]), 'views.crops'),
    ],
)
def test_a_mistake_names_its_key(folder, settings, key):
    with pytest.raises(ConfigError) as raised:
        build(folder, **settings)
    assert raised.value.key == f'dataset.{key}'


def test_decord_is_needed_only_when_asked_for(folder, monkeypatch):
    monkeypatch.setattr(importlib.util, 'find_spec', lambda name: None)
    assert numbers(build(folder)[0]['pixels']) == [0, 4, 8, 12]
    with pytest.raises(ConfigError, match='backend: decord is not installed'):
        build(folder, backend='decord')


@backends
def test_real_videos_equal_a_sequential_decode(shared, backend):
    paths = [path for path in (shared / 'data/video').iterdir() if path.suffix in LabelledVideos.extensions]
    assert paths
    for path in paths:
        expected = decode_all(path)
        frames, _ = videos.read_frames(path, lambda length, rate: np.arange(3, length, 17), backend)
        assert np.array_equal(frames, expected[3::17]), path
