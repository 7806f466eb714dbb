"""Copies in the cache that are damaged in place, against what the store holds."""

import io
import random
import tarfile

import pytest
import torch

from imoe import storage
from imoe.checkpoint import Checkpoint
from imoe.checkpoint.remote import fetch_checkpoint, fetch_weights
from imoe.data.captions.formats import FormatSettings
from imoe.data.captions.shards import read_member, read_shard
from imoe.data.text import PackedText
from imoe.errors import RunError
from tests.storage.stores import outage, zero


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('IMOE_CACHE_DIR', str(tmp_path / 'cache'))
    monkeypatch.setattr(storage.cache, '_SMALL_FILE_BYTES', 50_000)
    return tmp_path / 'cache'


@pytest.fixture
def stored(tmp_path):
    def stored(name, content):
        (tmp_path / name).write_bytes(content)
        return f'flaky://{tmp_path}/{name}'

    return stored


LARGE = random.Random(0).randbytes(100_000)


def test_a_small_copy_and_a_truncated_one_are_fetched_again(stored):
    small, large = stored('small', LARGE[:9000]), stored('large', LARGE)
    zero(storage.fetch(small), 100)
    storage.fetch(large).write_bytes(LARGE[:-1])
    assert storage.fetch(small).read_bytes() == LARGE[:9000]
    assert storage.fetch(large).read_bytes() == LARGE


def test_a_large_copy_is_mended_where_it_is_read(stored, flaky):
    url = stored('large', LARGE)
    copy = storage.fetch(url)
    zero(copy, 70_000)
    flaky.trouble = outage(lambda operation, _: operation == 'read')
    assert storage.fetch(url) == copy
    assert read_member(str(copy), (100, 500), 'member') == LARGE[100:600]
    flaky.trouble = None
    assert read_member(str(copy), (69_000, 9000), 'member') == LARGE[69_000:78_000]
    zero(copy, 10)
    assert fetch_weights(url).read_bytes() == LARGE


def test_a_block_of_another_version_is_not_patched_in(stored):
    copy = storage.fetch(stored('large', LARGE))
    zero(copy, 70_000)
    stored('large', LARGE[::-1])
    with pytest.raises(RunError, match='was damaged, and has been deleted'):
        storage.repair(copy)
    assert not copy.exists()


def test_fetched_text_is_mended_before_it_is_tokenised(stored):
    text = b'some words\n' * 100_000  # Large enough to be known by its times, which mending changes.
    url = stored('a.txt', text)
    zero(storage.fetch(url), 70_000)
    assert bytes(PackedText(url, 80_000)[0]['input_ids'].tolist()) == text[:80_000]


@pytest.mark.parametrize('damage', [lambda file: zero(file, 200, 100), lambda file: file.unlink()])
def test_a_fetched_checkpoint_is_fetched_again(unbroken, damage):
    damage(next(fetch_checkpoint(f'flaky://{unbroken}').glob('model*.safetensors')))
    weights = Checkpoint(fetch_checkpoint(f'flaky://{unbroken}')).weights()
    torch.testing.assert_close(dict(weights), dict(Checkpoint(unbroken).weights()), rtol=0, atol=0)


def test_a_shard_index_that_is_still_valid_json_is_made_again(tmp_path, cache):
    with tarfile.open(tmp_path / 'a.tar', 'w') as archive:
        for name in 'a.jpg', 'a.txt':
            member = tarfile.TarInfo(name)
            member.size = 5
            archive.addfile(member, io.BytesIO(b'a cat'))

    def captions():
        return [record.captions for record in read_shard(tmp_path / 'a.tar', ['.jpg'], FormatSettings())]

    assert captions() == [['a cat']]
    (index,) = cache.glob('shards/*.json')
    index.write_text(index.read_text().replace('cat', 'bat'))
    assert captions() == [['a cat']]
