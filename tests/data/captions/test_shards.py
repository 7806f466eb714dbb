import gzip
import io
import tarfile

import pytest
import torch

from imoe.data import CaptionedImages, CaptionedVideos, LabelledVideos, MovingShapes
from imoe.data.captions import shards
from imoe.errors import ConfigError


def pack(path, members):
    with tarfile.open(path, 'w') as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.fixture(autouse=True)
def two_shards(folder, monkeypatch):
    monkeypatch.setenv('IMOE_CACHE_DIR', str(folder / 'cache'))
    zero, one, two = ((folder / f'pics/{n}.png').read_bytes() for n in range(3))
    meta = b'{"caption": "one", "alt": ["x", "y"]}'
    pack(folder / '09.tar', {'a.txt': b'zero\n', 'b.png': one, '._a.png': b'', 'a.PNG': zero, 'b.json': meta})
    pack(folder / '10.tar', {'long' * 40 + '/a.png': two, 'long' * 40 + '/a.txt': b'two'})


@pytest.mark.parametrize('name', ['{09..10}.tar', '{09,10}.tar', '*.tar', ''])
def test_ranges_patterns_and_folders(folder, pairs, name):
    assert pairs(CaptionedImages(folder / name)) == [(0, ['zero']), (1, ['one']), (2, ['two'])]


def test_a_field_of_the_json_member(folder, pairs):
    assert pairs(CaptionedImages(folder / '09.tar', caption_key='alt')) == [(1, ['x', 'y'])]


def test_the_index_is_made_once_and_follows_the_shard(folder, pairs, monkeypatch):
    scans, scan, path = [], shards._scan, folder / '10.tar'
    monkeypatch.setattr(shards, '_scan', lambda *arguments: scans.append(1) or scan(*arguments))
    assert pairs(CaptionedImages(path)) == pairs(CaptionedImages(path)) == [(2, ['two'])]
    assert len(scans) == 1
    (index,) = folder.glob('cache/shards/*.json')
    index.write_bytes(index.read_bytes()[:-3])
    assert pairs(CaptionedImages(path)) == [(2, ['two'])]
    pack(path, {'a.png': (folder / 'pics/1.png').read_bytes(), 'a.txt': b'new'})
    assert pairs(CaptionedImages(path)) == [(1, ['new'])]


@pytest.mark.parametrize('damage', [lambda data: data[:1024], lambda data: data[:1550], gzip.compress])
def test_a_damaged_shard_is_refused(folder, damage):
    path = folder / '09.tar'
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=r'09\.tar is damaged or compressed'):
        CaptionedImages(path)


def test_mistakes(folder):
    with pytest.raises(ConfigError, match=r'no file matches .*11\.tar'):
        CaptionedImages(folder / '{09..11}.tar')
    with pytest.raises(ConfigError, match='root: has no effect'):
        CaptionedImages(folder, root='pics')
    with pytest.raises(ConfigError, match=r'holds no file that ends in \.3gp'):
        CaptionedVideos(folder)


@pytest.mark.slow
def test_videos_in_shards_and_beside_a_list(folder, write, caplog):
    clip = MovingShapes('val').files.path(0)
    with open(clip, 'rb') as file:
        path = pack(folder / 'v.tar', {'a.mp4': file.read(), 'a.txt': b'a', 'b.mp4': b'junk', 'b.txt': b'b'})
    data = CaptionedVideos([write('a.json', {clip: 'listed'}), path], frames=3, stride=2)
    expected = LabelledVideos(None, frames=3, stride=2).prepare(clip)
    batch = data.collate(list(data))
    assert torch.equal(batch['pixels'], torch.stack([expected, expected, 0 * expected]))
    assert batch['captions'] == [['listed'], ['a'], ['b']]
    assert 'v.tar/b.mp4' in caplog.text


def test_a_real_shard(shared):
    (path,) = (shared / 'data/cc12m').glob('*.tar')
    data = CaptionedImages(path, transforms=[dict(type='Resize', size=[8, 8])])
    with tarfile.open(path) as archive:
        texts = [archive.extractfile(m).read().decode().strip() for m in archive if m.name.endswith('.txt')]
    assert [(s['captions'], s['readable']) for s in data] == [([text], True) for text in texts]
