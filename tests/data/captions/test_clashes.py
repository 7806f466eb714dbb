"""Two things with one name are both kept, or the clash is named."""

import io
import json
import lzma
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imoe.data import CaptionedImages
from imoe.data.captions import shards
from imoe.data.captions.formats import CaptionRecord
from imoe.errors import ConfigError


@pytest.fixture
def shard(folder, monkeypatch):
    """Packs words such as ``a.png=1``, for picture 1, and ``a.txt=one``."""
    monkeypatch.setenv('IMOE_CACHE_DIR', str(folder / 'cache'))

    def shard(words):
        with tarfile.open(folder / 'a.tar', 'w') as archive:
            for name, value in (word.split('=') for word in words.split()):
                text = json.dumps(dict(caption=value)) if name.endswith('.json') else value
                data = (folder / f'pics/{value}.png').read_bytes() if value.isdigit() else text.encode()
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return folder / 'a.tar'

    return shard


@pytest.mark.parametrize(
    'members',
    [
        'day.01.png=1 day.01.txt=one day.02.png=2 day.02.txt=two',
        'day.01.png=1 day.01.txt=one day.02.jpg=2 day.02.json=two',
        'a.png=1 a.txt=one a.png=2 a.txt=two',
        'a.png=1 a.txt=one a.jpg=2 a.txt=two',
        'a.png=1 a.2.png=2 a.2.txt=two a.txt=one',
        'a.png=1 a.jpg=2 a.jpg.txt=two a.png.txt=one',
        'a.mask.png=0 a.png=1 a.txt=one b.png=2 b.mask.png=0 b.txt=two b.de.txt=zwei',
        'a.image.png=1 a.caption.txt=one b.png=2 b.json=other b.caption.txt=two',
        'day.00.png=0 day.01.png=1 day.01.txt=one day.02.png=2 day.02.txt=two day.03.txt=three',
        'day.00.png=0 day.03.txt=three a.png=1 a.txt=one b.png=2 b.txt=two',
    ],
)
def test_each_picture_of_a_shard_gets_its_own_caption(shard, pairs, members):
    assert pairs(CaptionedImages(shard(members))) == [(1, ['one']), (2, ['two'])]


def test_the_order_of_members_with_different_names_does_not_matter(shard, pairs):
    draw = random.Random(0)
    for _ in range(20):
        stems = draw.sample(['a', 'a.1', 'a.1.x', 'a.2', 'b', 'd.e/a', 'd.e/a.1'], 3)
        members = [f'{stem}.{kind}' for n, stem in enumerate(stems) for kind in (f'png={n}', f'txt=is{n}')]
        draw.shuffle(members)
        assert sorted(pairs(CaptionedImages(shard(' '.join(members))))) == [(n, [f'is{n}']) for n in range(3)]


@pytest.mark.parametrize(
    'members',
    [
        'a.png=1 a.txt=one a.txt=two',
        'a.png=1 a.png=2 a.txt=one',
        'a.png=1 a.jpg=2 a.txt=one',
        'a.left.png=1 a.right.png=2 a.txt=one',
        'a.png=1 a.en.txt=one a.de.txt=eins',
    ],
)
def test_a_shard_that_leaves_the_pairs_open_is_refused(shard, members):
    names = ', '.join(word.partition('=')[0] for word in members.split())
    with pytest.raises(ConfigError, match=rf'a\.tar: the names {names} clash'):
        CaptionedImages(shard(members))


def test_an_index_of_the_first_version_is_made_again(shard, pairs, monkeypatch):
    path = shard('day.01.png=1 day.01.txt=one')
    with monkeypatch.context() as earlier:
        earlier.setattr(shards, 'FORMAT_VERSION', 1)
        earlier.setattr(shards, '_scan', lambda *_: [CaptionRecord('day.01.png', ['wrong'], (512, 1))])
        assert CaptionedImages(path).files.caption(0) == 'wrong'
    assert pairs(CaptionedImages(path)) == [(1, ['one'])]


def test_limits_and_failed_downloads_of_shards(shard, write, folder, monkeypatch):
    monkeypatch.setattr(shards, '_MOST_CAPTION_BYTES', 2)
    for files, message in [
        (shard('a.png=1 a.txt=one'), r'a\.tar/a\.txt has 3 bytes. The limit'),
        (write('b.tar', '<html>Not found</html>'), r'b\.tar is a web page'),
        (folder / '{0..999999999}.tar', 'more than 1,000,000 names'),
    ]:
        with pytest.raises(ConfigError, match=message):
            CaptionedImages(files)


def test_a_file_that_a_mapping_names_twice_keeps_both_captions(write, pairs):
    path = write('a.json', '{"pics/1.png": "one", "pics/2.png": "two", "pics/1.png": ["uno", "eins"]}')
    assert pairs(CaptionedImages(path)) == [(1, ['one', 'uno', 'eins']), (2, ['two'])]


def test_spaces_and_case_do_not_make_another_split(write, pairs, caplog):
    images = [
        dict(filename=f'pics/{number}.png', split=split, sentences=[dict(raw=split)])
        for number, split in enumerate(['train ', 'train', 'Train', 'trian', 'trainval'])
    ]
    found = pairs(CaptionedImages(write('a.json', dict(images=images)), splits=['train']))
    assert found == [(0, ['train']), (1, ['train']), (2, ['Train'])]
    assert caplog.messages == ["Left out the images of the split 'trian', which may be a misspelt 'train'."]


@pytest.mark.parametrize(
    ('name', 'content', 'message'),
    [
        ('a.jsonl', '{"file": "pics/1.png", "caption": "one", "caption": "two"}', "'caption' is repeated"),
        ('a.json', '[{"file": "pics/1.png", "file": "pics/2.png", "caption": "one"}]', "'file' is repeated"),
        ('a.json', '{"images": [1], "annotations": [], "images": [2]}', "'images' is repeated"),
        ('a.json', '{"phrase": {"1": "one"}, "subset": {"1": "a.png", "1": "b.png"}}', "'1' is repeated"),
        (
            'a.json',
            dict(images=[dict(id=7, file_name='a.png'), dict(id='7', file_name='b.png')], annotations=[]),
            "'a.png' and 'b.png' both have the id 7",
        ),
    ],
)
def test_other_clashes_are_named(write, name, content, message):
    with pytest.raises(ConfigError, match=f'{name}.*{message}'):
        CaptionedImages(write(name, content))


def test_captions_in_parquet_compressed_or_under_another_name(folder, write, pairs):
    records = [dict(file='pics/1.png', caption=['one', 'uno']), dict(file='pics/2.png', caption=['two'])]
    pq.write_table(pa.Table.from_pylist(records), folder / 'a.parquet')
    (folder / 'a.json.xz').write_bytes(lzma.compress(json.dumps(records, indent=1).encode()))
    for path in (
        folder / 'a.parquet',
        folder / 'a.json.xz',
        write('a.txt', tuple(records)),
        write('b', records),
    ):
        assert pairs(CaptionedImages(path)) == [(1, ['one', 'uno']), (2, ['two'])]


def test_flickr_numbers_the_captions_of_a_picture(folder):
    (folder / 'a.jpg').write_bytes((folder / 'pics/1.png').read_bytes())
    (folder / 'Flickr8k.token.txt').write_text('a.jpg#0\tA child .\na.jpg#1\tA girl , climbing .\n')
    [sample] = CaptionedImages(folder / 'Flickr8k.token.txt', file_key=0, caption_key=1)
    assert sample['readable'] and sample['captions'] == ['A child .', 'A girl , climbing .']


def test_a_list_in_one_cell_is_not_taken_for_one_caption(folder):
    (folder / 'a.csv').write_text("file,caption\npics/1.png,\"['one', 'two']\"\n")
    with pytest.raises(ConfigError, match=r'a\.csv, line 2: found a list in one cell'):
        CaptionedImages(folder / 'a.csv')
