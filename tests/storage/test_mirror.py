"""Mirrored runs, against unbroken ones without a mirror."""

import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file

from imoe.builder import build_runner, evaluate_checkpoint
from imoe.checkpoint import Checkpoint, uploader
from imoe.errors import ConfigError, RunError, UserError
from tests.parallel.runs import assert_identical_run, on_ranks, train_all
from tests.storage.stores import RUN, outage, until
from tests.toys import checkpoints, toy_config, train


def damage(checkpoint):
    file = next(checkpoint.glob('model*.safetensors'))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize('background', [False, True])
def test_a_run_resumes_exactly_in_an_empty_folder(site, unbroken, background):
    site.train('a', stop=7, checkpoint_config__background=background)
    work_dir = site.train('b', True, checkpoint_config__background=background)
    assert site.start == 7
    assert_identical_run(work_dir, unbroken)
    assert site.whole('best') == [Checkpoint(unbroken / 'checkpoints/best').iteration]
    assert len((work_dir / 'timing.jsonl').read_text().splitlines()) == 12
    # The mirror has all that was logged before the save. Later lines may or may not have made it.
    assert (work_dir / 'train.log').read_text().count('train iter 7/') == 1


def test_the_best_comes_along(site):
    first = site.train('a', stop=8)
    second = site.train('b', True, stop=9, eval_iter_period=100)
    assert len({(each / 'checkpoints/best/checkpoint.json').read_text() for each in (first, second)}) == 1


def test_the_mirror_is_pruned_but_never_to_nothing(site, flaky):
    counts = []

    def watch(operation, path):
        if operation == 'remove' and path.endswith('checkpoint.json'):
            counts.append(len(site.whole(path.split('/')[-2][:4])))

    flaky.trouble = watch
    site.train('a', paced=True, checkpoint_config__max_num_checkpoints=2)
    assert site.whole() == [10, 12]
    assert len(list(site.folder.iterdir())) == 3
    assert min(counts) == 2  # The old best and the new one.


def test_an_outage_is_reported_once_and_the_mirror_skips_ahead(site, flaky, caplog):
    def begin():
        site.wait_for('iter_2')
        flaky.trouble = outage()

    def end():
        until(lambda: 'Cannot upload' in caplog.text)
        # An attempt that began before this save may still be under way.
        flaky.trouble = outage(lambda _, path: any(f'iter_{n}' in path for n in (4, 6, 8)))
        site.wait_for('iter_10')

    site.train('a', events={2: begin, 10: end})
    assert site.whole() == [2, 10, 12]
    assert (caplog.text.count('Cannot upload'), caplog.text.count('work again')) == (1, 1)


def test_a_stuck_upload_neither_holds_up_training_nor_minds_local_pruning(site, flaky):
    stuck, go = threading.Event(), threading.Event()

    def block(operation, path):
        if operation == 'write' and 'iter_2' in path:
            stuck.set()
            assert go.wait(60)

    def release():
        assert 'iter_2' not in checkpoints(site.root / 'a')
        flaky.trouble = outage(lambda _, path: 'iter_1' in path)
        go.set()
        site.wait_for('iter_2')

    flaky.trouble = block
    saving = dict(checkpoint_config__max_num_checkpoints=1, checkpoint_config__mirror_wait=0)
    site.train('a', events={2: lambda: stuck.wait(60), 11: release}, **saving)
    assert Checkpoint(site.folder / 'iter_2').iteration == 2


@pytest.mark.parametrize('object_store', [False, True])
def test_a_silent_store_is_reported_and_an_object_store_is_tried_anew(
    site, flaky, monkeypatch, caplog, object_store
):
    monkeypatch.setattr(uploader, '_STALL_SECONDS', 0.2)
    go, hung = threading.Event(), []

    def hang_once(operation, path):
        if operation == 'write' and 'iter_2' in path and not hung:
            hung.append(path)
            monkeypatch.setattr(flaky, 'async_impl', False)  # The disk does need its folders made.
            go.wait(60)
            if object_store:
                raise ConnectionError

    def begin():
        monkeypatch.setattr(flaky, 'async_impl', object_store)
        (site.folder / 'iter_2/records').mkdir(parents=True)
        flaky.trouble = hang_once

    def end():
        until(lambda: 'no answer for' in caplog.text)
        if object_store:
            site.wait_for('iter_2')
        go.set()

    site.train('a', stop=3, events={1: begin, 2: end}, val_data=None, eval_iter_period=None)
    assert site.whole()[-1] == 3
    assert 'work again' in caplog.text


def test_half_an_upload_does_not_count_and_the_end_says_so(site, flaky, unbroken, caplog):
    saving = dict(checkpoint_config__max_num_checkpoints=1, val_data=None, eval_iter_period=None)
    site.train('a', stop=4, **saving)
    flaky.trouble = outage(lambda operation, path: operation == 'write' and '/records/' in path)
    site.train('a', True, stop=6, checkpoint_config__mirror_wait=0.3, **saving)
    assert 'iter_6 did NOT reach' in caplog.text
    assert (site.folder / 'iter_6/model.json').exists()
    assert site.whole() == [4]
    flaky.trouble = None
    site.train('b', True, **saving)
    assert site.start == 4
    assert [path.name for path in site.folder.iterdir()] == ['iter_12']


def test_resuming_a_complete_run_sends_what_is_missing(site):
    site.train('a', checkpoint_config__mirror=None)
    site.train('a', True)
    assert site.whole() == [12]


def test_a_damaged_checkpoint_is_skipped(site, unbroken, caplog):
    site.train('a', stop=8, paced=True)
    damage(site.folder / 'iter_8')
    assert_identical_run(site.train('b', True), unbroken)
    assert site.start == 6
    assert f'{site.url}/checkpoints/iter_8 is damaged' in caplog.text


def test_a_mirror_of_damaged_checkpoints_is_no_fresh_start(site):
    site.train('a', stop=1)
    damage(site.folder / 'iter_1')
    with pytest.raises(UserError, match='No whole checkpoint'):
        site.train('b', True)


def test_a_newer_remote_beats_an_older_local(site, unbroken):
    site.train('a', stop=4)
    site.train('b', True, stop=8)
    assert_identical_run(site.train('a', True), unbroken)
    assert site.start == 8


@pytest.mark.parametrize('remote', [False, True])
def test_later_checkpoints_do_not_win_after_going_back(site, unbroken, remote):
    first = site.train('a', paced=True)
    site.train('b' if remote else 'a', f'{site.url if remote else first}/checkpoints/iter_4', stop=5)
    assert site.whole() == [2, 4, 5]
    assert Checkpoint(site.root / 'mirror/set_aside/iter_12').iteration == 12
    assert_identical_run(site.train('c', True), unbroken)
    assert site.start == 5


def test_the_mirror_of_another_run_is_refused(site):
    site.train('a', stop=4)
    with pytest.raises(ConfigError, match=r'checkpoint_config.mirror: .* an earlier run'):
        site.train('b')
    assert not (site.root / 'b').exists()
    other = site.train('c', stop=2, checkpoint_config__mirror=None)
    with pytest.raises(ConfigError, match='different runs'):
        site.train('c', True)
    with pytest.raises(ConfigError, match='an earlier run'):
        site.train('d', other)
    assert site.whole()[-1] == 4


def test_an_unreachable_mirror_is_no_fresh_start(site, flaky, monkeypatch):
    monkeypatch.setenv('IMOE_STORE_WAIT', '0')
    flaky.trouble = outage()
    with pytest.raises(RunError, match='may hold later checkpoints'):
        site.train('a', True)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (
            dict(checkpoint_config__mirror='flaky://me:SECRET@bucket/run'),
            'checkpoint_config.mirror: .* token',
        ),
        (dict(load_from=dict(path='flaky://bucket/w.pt?sig=SECRET')), 'load_from.path: .* token'),
        (dict(checkpoint_config__mirror='/nfs/run'), 'file:///nfs/run'),
        (dict(checkpoint_config=dict(mirror_wait=5)), 'no effect without mirror'),
        (dict(work_dir='flaky://bucket/run'), 'must be a local folder'),
    ],
)
def test_mistakes(site, changes, message):
    with pytest.raises(ConfigError, match=message) as caught:
        build_runner(
            site.config('a', **{k: v for k, v in changes.items() if k != 'work_dir'})
            | {k: v for k, v in changes.items() if k == 'work_dir'}
        )
    assert 'SECRET' not in str(caught.value)
    assert list(site.root.iterdir()) == []


@pytest.mark.parametrize('inner', ['', '/checkpoints'])
def test_a_mirror_in_the_work_directory_is_refused(site, inner):
    with pytest.raises(ConfigError, match='outside the work directory'):
        build_runner(site.config('a', checkpoint_config__mirror=f'file://{site.root}/a{inner}'))


def test_urls_serve_for_testing_loading_and_resuming(site, unbroken):
    first = site.train('a', stop=8)
    plain = toy_config(site.root / 'b', **RUN)
    for name in ('', '/checkpoints/iter_8', '/checkpoints/best'):
        assert evaluate_checkpoint(plain, site.url + name) == evaluate_checkpoint(plain, f'{first}{name}')
    weights = dict(Checkpoint(first).weights())
    save_file(weights, site.root / 'w.safetensors')
    for url in (site.url, f'flaky://{site.root}/w.safetensors'):
        runner = build_runner(plain | dict(load_from=url))
        runner.resources.close()
        torch.testing.assert_close(runner.model.state_dict(), weights, rtol=0, atol=0)
    model = train(site.root / 'c', site.url, **RUN).model
    torch.testing.assert_close(model.state_dict(), dict(Checkpoint(unbroken).weights()), rtol=0, atol=0)
    with pytest.raises(UserError, match='no checkpoint at flaky'):
        train(site.root / 'd', f'{site.url}/other')


def test_tuned_only_finds_its_base_on_a_new_machine(site, unbroken, monkeypatch):
    tuning = dict(
        load_from=f'flaky://{unbroken}', checkpoint_config__tuned_only=True, optimizer__trainable=['head.*']
    )
    expected = site.train('whole', checkpoint_config__mirror=None, **tuning)
    monkeypatch.setenv('IMOE_CACHE_DIR', str(site.root / 'cache_a'))
    site.train('a', stop=4, **tuning)
    shutil.rmtree(site.root / 'cache_a')
    monkeypatch.setenv('IMOE_CACHE_DIR', str(site.root / 'cache_b'))
    assert_identical_run(site.train('b', True, **tuning), expected)


def _on_two_machines(whole, first, second):
    train_all([whole, first])
    train_all([second], resume=True)


@pytest.mark.slow
def test_several_ranks_with_background_saves(site):
    saving = dict(checkpoint_config__mirror=f'file://{site.root}/mirror', checkpoint_config__background=True)
    first = site.config('a', custom_hooks=[dict(type='StopAt', iteration=7)], **saving)
    on_ranks(2, _on_two_machines, toy_config(site.root / 'whole', **RUN), first, site.config('b', **saving))
    assert_identical_run(site.root / 'b', site.root / 'whole')
    assert 'after iteration 7' in (site.root / 'b/train.log').read_text()
    assert site.whole()[-1] == 12
