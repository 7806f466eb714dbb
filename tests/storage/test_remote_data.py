"""Data behind URLs gives the samples of its local copy."""

import json
import tarfile

import pytest
import torch
from PIL import Image

from imoe.builder import build_runner
from imoe.data.captions import CaptionedImages
from imoe.data.video import LabelledVideos
from imoe.data.vision import LabelledImages
from imoe.errors import UserError
from imoe.storage import Unreachable
from tests.parallel.runs import assert_identical_run, train_all
from tests.storage.stores import image_config, outage, write_images
from tests.toys import checkpoints


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / 'images')


def assert_same_data(make, folder):
    local, remote = make(str(folder)), make(f'flaky://{folder}')
    assert remote.fingerprint == local.fingerprint
    for one, other in zip(remote, local, strict=True):
        assert torch.equal(one.pop('pixels'), other.pop('pixels'))
        assert one == other
    return remote


def test_a_folder(images):
    (images / 'cat/._0.png').write_text('hidden')
    (images / 'cat/notes.txt').write_text('no image')
    assert len(assert_same_data(LabelledImages, images)) == 12


def test_a_list_with_a_root_and_class_names(images, tmp_path):
    (tmp_path / 'list.csv').write_text('file,label\n./cat/0.png,b\ncat-like/1.png,a\ncat/gone.png,a\n')
    (tmp_path / 'names.txt').write_text('b\na\n')
    data = assert_same_data(
        lambda at: LabelledImages(f'{at}/list.csv', root=f'{at}/images/', class_names=f'{at}/names.txt'),
        tmp_path,
    )
    assert [sample['labels'] for sample in data] == [0, 1, -1]
    with pytest.raises(UserError, match='lists files that do not exist, such as flaky://'):
        LabelledImages(f'flaky://{tmp_path}/list.csv')
    with pytest.raises(UserError, match='There is no folder or file flaky://'):
        LabelledImages(f'flaky://{tmp_path}/other')


def test_videos_with_an_annotation_file(images, tmp_path):
    (tmp_path / 'training/a_cat').mkdir(parents=True)

    frames = [Image.open(file) for file in sorted(images.glob('cat/*'))]
    frames[0].save(tmp_path / 'training/a_cat/x.gif', save_all=True, append_images=frames[1:], duration=40)
    entry = {'subset': 'training', 'annotations': {'label': 'a cat'}}
    (tmp_path / 'annotation.json').write_text(json.dumps({'database': {'x': entry, 'y': entry}}))
    (tmp_path / 'exclude_list.txt').write_text('y\n')
    (tmp_path / 'category_mapping.txt').write_text('dog\t0\na_cat\t1\n')
    options = dict(subset='training', extension='.gif', frames=2, stride=2)
    data = assert_same_data(lambda at: LabelledVideos(f'{at}/annotation.json', **options), tmp_path)
    assert [sample['labels'] for sample in data] == [1]


def test_caption_files_find_their_pictures_beside_them(images):
    (images / 'a.json').write_text(json.dumps({'cat/0.png': ['one'], 'cat/1.png': ['two']}))
    (images / 'b.json').write_text(json.dumps({'cat/0.png': ['three'], 'cat/gone.png': ['four']}))
    data = assert_same_data(lambda at: CaptionedImages(f'{at}/*.json'), images)
    found = [(sample['captions'], sample['readable']) for sample in data]
    assert found == [(['one', 'three'], True), (['two'], True), (['four'], False)]


@pytest.mark.parametrize('files', ['shards', 'shards/{0..1}.tar', 'shards/*.tar'])
def test_shards(images, tmp_path, files):
    (tmp_path / 'shards').mkdir()
    for number in range(2):
        (tmp_path / 'caption').write_text(f'picture {number}')
        with tarfile.open(tmp_path / f'shards/{number}.tar', 'w') as shard:
            shard.add(images / f'cat/{number}.png', 'x.png')
            shard.add(tmp_path / 'caption', 'x.txt')
    data = assert_same_data(lambda at: CaptionedImages(f'{at}/{files}'), tmp_path)
    assert [sample['captions'] for sample in data] == [['picture 0'], ['picture 1']]


def test_an_outage_is_waited_out_or_ends_the_run_but_replaces_no_sample(images, tmp_path, flaky, monkeypatch):
    train_all([image_config(tmp_path / 'local', images)])
    config, reads = image_config(tmp_path / 'remote', f'flaky://{images}'), []

    def after_six(operation, path):
        reads.extend([path] * (operation == 'read'))
        return len(reads) > 6

    runner, flaky.trouble = build_runner(config), outage(after_six)
    monkeypatch.setenv('IMOE_STORE_WAIT', '0.1')
    with pytest.raises(Unreachable, match='--resume continues'):
        runner.train()
    assert checkpoints(tmp_path / 'remote') == {'iter_3'}
    monkeypatch.setenv('IMOE_STORE_WAIT', '60')
    flaky.trouble = outage(lambda operation, _: operation == 'read', times=2)
    train_all([config], resume=True)
    assert_identical_run(tmp_path / 'remote', tmp_path / 'local')
