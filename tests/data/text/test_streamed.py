import itertools
import json
import pickle
import shutil
import threading
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imoe.builder import build_runner
from imoe.builder.checking import check_config
from imoe.checkpoint import Checkpoint
from imoe.data import Loader, StreamedText
from imoe.data.text.cache import TokenCache
from imoe.errors import ConfigError, UserError
from tests.parallel.runs import assert_identical_run
from tests.toys import toy_config

SIZES = (40, 23, 0, 9, 31, 16)


def shard_text(number, size):
    """Its letter tells the shard, and each row of four is different."""
    return ''.join(f'{chr(97 + number)}{row:03}' for row in range(size))[:size]


def rows_of(text):
    return [row for start in range(0, len(text), 4) if len(row := text[start : start + 4]) > 1]


def read(dataset, start, count, batch_size=1, **options):
    return [
        bytes(ids[:length].tolist()).decode()
        for update in Loader(dataset, batch_size, **options).updates(start, count)
        for batch in update.micro_batches
        for ids, length in zip(batch.data['input_ids'], batch.data['lengths'], strict=True)
    ]


def settle():
    for thread in threading.enumerate():
        if thread.name == 'imoe-next-shard':
            thread.join()


@pytest.fixture(autouse=True)
def _no_thread_outlives_its_cache(cache):
    yield
    settle()


@pytest.fixture
def files(write):
    return [write(f'corpus/{n}.jsonl', [shard_text(n, size)]) for n, size in enumerate(SIZES)]


@pytest.fixture
def tokenised(monkeypatch):
    """The names of the files that were tokenised, and whether by the main thread."""
    made, make = {}, TokenCache._make

    def spy(self, targets, scratch):
        made.update({path.name: threading.current_thread() is threading.main_thread() for path in targets})
        return make(self, targets, scratch)

    monkeypatch.setattr(TokenCache, '_make', spy)
    return made


EPOCH = [row for number, size in enumerate(SIZES) for row in rows_of(shard_text(number, size))]


def test_without_shuffling_the_rows_come_as_written(files):
    assert read(StreamedText(files, 4), 0, 2 * len(EPOCH), shuffle=False) == 2 * EPOCH


def test_each_pass_has_every_row_once_shard_by_shard_in_another_order(files):
    rows = read(StreamedText(files, 4), 0, 3 * len(EPOCH), seed=1)
    passes = [rows[n * len(EPOCH) :][: len(EPOCH)] for n in range(3)]
    for found in passes:
        assert Counter(found) == Counter(EPOCH)
        assert sum(a[0] != b[0] for a, b in itertools.pairwise(found)) == 4
    assert len({tuple(dict.fromkeys(row[0] for row in found)) for found in passes}) > 1
    assert len({tuple(row for row in found if row[0] == 'a') for found in passes}) == 3
    assert read(StreamedText(files, 4), 0, len(EPOCH), seed=2) != passes[0]


def test_the_order_never_changes(files):
    assert read(StreamedText(files, 4), 0, 40, seed=3)[::8] == ['f001', 'e004', 'b002', 'a008', 'e005']


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.integers(0, 9), st.lists(st.integers(0, 99), min_size=1, max_size=6))
def test_a_row_depends_on_the_seed_and_its_position_alone(files, seed, positions):
    whole, dataset = read(StreamedText(files, 4), 0, 100, seed=seed), StreamedText(files, 4)
    assert [read(dataset, p, 1, seed=seed)[0] for p in positions] == [whole[p] for p in positions]
    rows = [dataset.read(dataset.locate(p))['input_ids'][:2].tolist() for p in positions]
    assert rows == [list(whole[p][:2].encode()) for p in positions]


def test_ranks_share_out_the_same_rows(files):
    whole = read(StreamedText(files, 4), 0, 60)
    for rank in range(3):
        assert read(StreamedText(files, 4), 0, 10, accumulation=2, rank=rank, ranks=3) == whole[rank::3]


@pytest.mark.slow
def test_workers_read_the_same_rows_up_to_a_bad_shard(files, write):
    assert read(StreamedText(files, 4), 0, 20, 3, num_workers=2) == read(StreamedText(files, 4), 0, 60)
    write('corpus/1.jsonl', 'not JSON\n')
    updates = Loader(StreamedText(files, 4), 5, shuffle=False, num_workers=2).updates(0, 9)
    assert [next(updates).end for _ in range(2)] == [5, 10]
    with pytest.raises(UserError, match=r'1\.jsonl, line 1'):
        next(updates)


def test_only_the_first_shard_is_waited_for_and_one_more_is_made_ahead(files, tokenised, cache):
    dataset = StreamedText(f'file://{files[0].parent}', 4)
    assert not tokenised
    assert not (cache.parent / 'remote').exists()
    read(dataset, 0, 1, shuffle=False)
    settle()
    assert tokenised == {'0.jsonl': True, '1.jsonl': False}
    assert sorted(path.name for path in cache.parent.glob('remote/*/*.jsonl')) == ['0.jsonl', '1.jsonl']
    assert pickle.loads(pickle.dumps(dataset)).read(dataset.locate(1))['input_ids'].tolist() == list(b'a001')


def config(work_dir, files, **changes):
    sizes = dict(hidden_size=8, num_layers=1, num_heads=2, num_kv_heads=1, ffn_hidden_size=8)
    dataset = dict(type='StreamedText', files=str(files[0].parent), seq_len=4)
    base = dict(
        model=dict(type='MoELM', vocab_size=256, **sizes),
        train_data=dict(dataset=dataset, batch_size=3, shuffle=False),
        val_data=None,
        custom_hooks=[dict(type='MLPerfLoggerHook')],
        total_iters=9,
    )
    return toy_config(work_dir, **base | changes)


def test_a_resume_with_an_empty_cache_is_exact_and_leaves_finished_shards_alone(
    files, tokenised, tmp_path, cache, monkeypatch
):
    monkeypatch.setenv('IMOE_OPS', 'torch')  # A new cache would compile the op anew.
    build_runner(config(tmp_path / 'whole', files)).train()
    build_runner(config(tmp_path / 'parts', files, total_iters=7)).train()
    counts = Checkpoint(tmp_path / 'parts').state(at='run')['data']['stream']['rows']
    assert sorted(counts.values()) == [0, 2, 6, 8, 10]
    settle()
    tokenised.clear()
    shutil.rmtree(cache)
    build_runner(config(tmp_path / 'parts', files, total_iters=8), resume=True).train()
    settle()
    assert tokenised.keys() == {'4.jsonl', '5.jsonl'}
    build_runner(config(tmp_path / 'parts', files), resume=True).train()
    assert_identical_run(tmp_path / 'parts', tmp_path / 'whole')


def test_counts_of_other_data_are_not_trusted(files, write, caplog):
    old = StreamedText(files, 4)
    read(old, 0, len(EPOCH))
    progress = json.loads(json.dumps(old.progress()))
    settle()
    write('corpus/0.jsonl', '{"text": "abcdefgh"}'.ljust(files[0].stat().st_size))
    same_size = StreamedText(files, 4)
    same_size.seek(0, progress)
    assert read(same_size, 9, 2, shuffle=False) == ['efgh', 'b000']
    assert '0.jsonl had 10 rows and now has 2' in caplog.text

    write('corpus/0.jsonl', ['abcdefgh'])
    new = StreamedText(files, 4)
    new.seek(0, progress)
    assert read(new, 1, 2, shuffle=False) == ['efgh', 'b000']
    with pytest.raises(UserError, match='newer imoe'):
        new.seek(0, progress | {'format_version': 2})


def test_a_corpus_without_text_is_refused(write):
    with pytest.raises(ConfigError, match='no text'):
        read(StreamedText([write('a.txt', ''), write('b.jsonl', ['x'])], 4), 0, 1)


@pytest.mark.parametrize(
    ('changes', 'key'),
    [
        (dict(total_epochs=1), 'by_iter'),
        (dict(lr_config=dict(policy='CosineAnnealing', warmup_epochs=1)), 'lr_config.warmup_epochs'),
        (
            dict(val_data=dict(dataset=dict(type='StreamedText', files='a', seq_len=4), batch_size=1)),
            'val_data.dataset.type',
        ),
    ],
)
def test_what_needs_the_length_is_refused(files, tmp_path, changes, key):
    with pytest.raises(ConfigError, match=key):
        check_config(config(tmp_path, files, **changes))


@pytest.mark.parametrize('sampled', [True, False], ids=['at_the_start', 'when_reached'])
def test_a_shard_edited_at_the_same_size_is_named_and_a_copy_is_not(files, caplog, monkeypatch, sampled):
    if not sampled:  # As when the edit lies between the pieces that are read of a large shard.
        monkeypatch.setattr('imoe.data.text.streamed.fingerprint_of_file', lambda path, budget: '')
    first = StreamedText(files, 4)
    read(first, 0, len(EPOCH))
    copy = shutil.copytree(files[0].parent, files[0].parent.with_name('copy'), copy_function=shutil.copy)

    def warnings_of_a_resume(progress):
        settle()
        caplog.clear()
        dataset = StreamedText(copy, 4)
        dataset.seek(len(EPOCH), progress)
        read(dataset, len(EPOCH), 2 * len(EPOCH))
        return [message for message in caplog.messages if 'unbroken' in message]

    assert not warnings_of_a_resume(first.progress())
    assert not warnings_of_a_resume({'format_version': 1, 'rows': first.progress()['rows']})
    (copy / '3.jsonl').write_text(files[3].read_text().replace('d0', 'D0'))
    (warning,) = warnings_of_a_resume(first.progress())
    assert ('(3.jsonl edited)' if sampled else 'The text of 3.jsonl') in warning
