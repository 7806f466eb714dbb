import multiprocessing

import numpy as np
import pytest
import torch

from imoe.data import MovingShapes
from imoe.data.video import shapes
from imoe.errors import RunError
from tests.data.video.clips import write


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('IMOE_CACHE_DIR', str(tmp_path / 'cache'))
    monkeypatch.setattr(shapes, '_PAIRS', {'train': 6, 'val': 4})
    return tmp_path / 'cache'


def by_class(dataset):
    samples = [dataset[index] for index in range(len(dataset))]
    return {
        name: torch.stack([sample['pixels'] for sample in samples if sample['labels'] == label])
        for label, name in enumerate(dataset.class_names)
    }


def test_the_classes_of_a_shape_differ_only_in_the_order_of_frames():
    clips = by_class(MovingShapes('train'))
    assert [tuple(pixels.shape) for pixels in clips.values()] == [(6, 8, 3, 32, 32)] * 4
    assert torch.equal(clips['growing circle'], clips['shrinking circle'].flip(1))
    assert torch.equal(clips['falling square'], clips['rising square'].flip(1))


def test_the_names_say_what_happens():
    masks = {name: (pixels.mean(2) > -0.2).float() for name, pixels in by_class(MovingShapes('val')).items()}
    area = masks['growing circle'].sum((2, 3))
    rows = masks['falling square'].sum(3)
    assert (area.diff() > 0).all() and ((rows @ torch.arange(32.0) / rows.sum(2)).diff() > 0).all()


def test_validation_clips_are_held_out():
    train, val = (torch.cat(list(by_class(MovingShapes(split)).values())) for split in ('train', 'val'))
    assert len(torch.cat([train, val]).unique(dim=0)) == 4 * (6 + 4)


def test_shuffling_keeps_the_frames():
    torch.manual_seed(0)
    plain, shuffled = (MovingShapes('val', shuffle_frames=flag)[0]['pixels'] for flag in (False, True))
    assert not torch.equal(plain, shuffled) and torch.equal(plain.unique(dim=0), shuffled.unique(dim=0))


def test_any_video_can_be_prepared_without_writing_the_set(tmp_path, cache):
    dataset = MovingShapes.without_data(dict(type='MovingShapes', split='val'))
    assert dataset.prepare(write(tmp_path / 'a.mp4')).shape == (8, 3, 32, 32) and not cache.exists()


def test_an_interrupted_write_leaves_no_partial_set(monkeypatch):
    def fail(path, frames):
        write(path.with_name('torn.mp4'), 1)
        raise OSError('No space left on device')

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r'No space.*IMOE_CACHE_DIR'):
        patch.setattr(shapes, '_encode', fail)
        MovingShapes('val')
    assert len(MovingShapes('val')) == 16


def count_labels(_):
    return np.bincount(MovingShapes('train').files.labels).tolist()


def test_several_processes_may_ask_at_once():
    with multiprocessing.get_context('fork').Pool(3) as pool:
        assert pool.map(count_labels, range(3)) == [[6] * 4] * 3
