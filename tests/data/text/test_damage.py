"""Cached tokens that are damaged in place, against the rows of an undamaged cache."""

import multiprocessing
import pickle
import random
import shutil

import numpy as np
import pytest
import torch

from imoe.data.text import PackedText, Passages, TextBlocks
from imoe.data.text.cache import TokenCache
from imoe.data.text.token_file import TokenFile, _open
from imoe.data.text.tokenizer import LazyTokenizer, load_tokenizer
from imoe.errors import RunError
from imoe.storage import checksums
from tests.parallel.runs import assert_identical_run, on_ranks, train_all
from tests.storage.stores import text_config, zero

TEXT = ''.join(f'line {n} has the square {n * n}\n' for n in range(3000))
DATASETS = {
    'packed': lambda source: PackedText(source, 4000),
    'blocks': lambda source: TextBlocks(source, 4000, mode='complete'),
    'passages': lambda source: Passages(source, words=300),
}


def rows_of(dataset):
    step = 30 if isinstance(dataset, Passages) else 1
    rows = (dataset[index] for index in range(0, len(dataset), step))
    return [row['texts'] if 'texts' in row else row['input_ids'].tolist() for row in rows]


def token_file(cache):
    (path,) = [*cache.glob('*.tokens'), *cache.glob('*.lines')]
    return path


@pytest.mark.parametrize('released', [False, True], ids=['with checksums', 'as released'])
@pytest.mark.parametrize('kind', DATASETS)
def test_zeroed_bytes_are_never_returned(write, cache, caplog, kind, released):
    source = write('a.txt', TEXT)
    expected = rows_of(DATASETS[kind](source))
    path = token_file(cache)
    whole = path.read_bytes()
    # Among the ids, across their end, where the first document ends are, and the end of the file.
    for offset in 20_000, len(TEXT) - 2000, len(TEXT) + 40, len(whole) - 4096:
        zero(path, min(offset, len(whole) - 4096))
        if released:
            shutil.rmtree(cache.parent / 'checksums')
            _open.cache_clear()  # As in a new process.
        assert rows_of(DATASETS[kind](source)) == expected
        assert path.read_bytes() == whole
    assert 'damaged, so they are made again' in caplog.text


def test_the_start_reads_no_block_and_a_row_only_its_own(write, monkeypatch):
    source = write('a.txt', TEXT * 10)
    PackedText(source, 100)
    verified, crc = [], checksums._crc
    monkeypatch.setattr(checksums, '_crc', lambda block: verified.append(len(block)) or crc(block))
    rows = PackedText(source, 100)
    assert verified == []
    rows[5000]
    assert verified == [checksums.BLOCK_BYTES]


def test_a_whole_file_without_checksums_is_kept_and_gets_them(write, cache, monkeypatch, text_of):
    source = write('a.txt', TEXT)
    PackedText(source, 4000)
    shutil.rmtree(cache.parent / 'checksums')
    monkeypatch.setattr(TokenFile, 'write', pytest.fail)
    assert text_of(PackedText(source, 4000)) == TEXT
    assert checksums.CheckedFile.open(token_file(cache)).size == token_file(cache).stat().st_size


def test_damage_during_a_run_is_mended_by_a_copy_without_the_tokenizer(write, cache, bpe_file):
    rows = PackedText(write('a.txt', TEXT), 4000, bpe_file)
    expected = rows_of(rows)
    zero(token_file(cache), 20_000)
    assert rows_of(pickle.loads(pickle.dumps(rows))) == expected


def test_a_source_that_has_changed_does_not_stand_in(write, cache):
    rows = PackedText(write('a.txt', TEXT), 4000)
    zero(token_file(cache), 100)
    write('a.txt', TEXT.upper())
    with pytest.raises(RunError, match='their source has changed'):
        rows[0]


def test_any_slice_equals_that_of_the_text(write):
    (file,) = TokenCache(LazyTokenizer(load_tokenizer, 'bytes')).get([write('a.txt', TEXT)])
    generator = random.Random(0)
    edges = [checksums.BLOCK_BYTES * n - 40 + shift for n in range(7) for shift in (-1, 0, 1)]
    for _ in range(200):
        span = slice(generator.choice(edges), generator.choice([*edges, 2**40]))
        assert file.read(span.start, span.stop).tobytes() == TEXT.encode()[span]


@pytest.mark.parametrize('count', [0, 1, 2**14, 2**15 + 3])
def test_the_headers_checksum_is_the_ids_as_one_number_modulo_the_prime(tmp_path, count):
    ids = np.random.default_rng(count).integers(2**32 - 1000, 2**32, count, dtype=np.uint32)
    runs = [(part, np.empty(0, np.int64)) for part in np.split(ids, [5])]
    number = int.from_bytes(ids.astype('>u4').tobytes(), 'big')
    assert TokenFile.write(tmp_path / 'file', 2**32, runs).checksum == number % (2**64 - 59)


@pytest.mark.slow
@pytest.mark.parametrize('dataset', ['PackedText', 'StreamedText'])
def test_ranks_with_loader_workers_end_as_on_a_whole_cache(write, cache, tmp_path, dataset):
    source = write('a.txt', TEXT[:12_000])
    PackedText(source, 16)
    whole = token_file(cache).read_bytes()
    configs = [text_config(tmp_path / name, source, workers=1) for name in ('whole', 'damaged')]
    for config in configs:
        config['train_data']['dataset']['type'] = dataset
    on_ranks(2, _before_and_after_damage, token_file(cache), *configs)
    assert_identical_run(tmp_path / 'damaged', tmp_path / 'whole')
    assert token_file(cache).read_bytes() == whole


def _before_and_after_damage(path, whole, damaged):
    multiprocessing.set_start_method('fork', force=True)  # Or each worker would import torch anew.
    train_all([whole])
    torch.distributed.barrier()
    zero(path, 4096)
    torch.distributed.barrier()
    train_all([damaged])
