import itertools
import math
import multiprocessing
import os
import random
import resource
import shutil
import threading
import time

import pytest
import torch
from torch import nn

from imoe.checkpoint import Checkpoint, CheckpointStore, Contents, manifest
from imoe.checkpoint.writer import Plan
from imoe.errors import ConfigError, RunError, UserError
from tests.checkpoint.toys import Toy, flip_last_byte, names, train


def contents(value, size=2):
    return Contents(nn.ParameterDict({'w': torch.full((size,), float(value))}), state={'value': value})


def filled(directory, iterations, keep=None, best=None):
    store = CheckpointStore(directory, keep)
    for iteration in iterations:
        store.save(iteration, contents(iteration), best=iteration == best)
    return store


def damage(path):
    flip_last_byte(path / 'model-00000-000.safetensors')


def test_an_unused_store_is_empty_and_creates_nothing(tmp_path):
    store = CheckpointStore(tmp_path / 'checkpoints')
    assert (store.exists(), store.newest(), store.set_aside_after(0), names(tmp_path)) == (
        False,
        None,
        None,
        [],
    )


@pytest.mark.parametrize('keep', [0, -1, 1.5, True])
def test_bad_keep_is_refused(tmp_path, keep):
    with pytest.raises(ConfigError, match='keep'):
        CheckpointStore(tmp_path, keep)


def test_pruning_keeps_the_newest_the_best_and_other_files(tmp_path):
    (tmp_path / 'iter_1_mine').mkdir()
    store = filled(tmp_path, [8, 9, 10, 11], keep=2, best=8)
    assert names(tmp_path) == ['best', 'iter_10', 'iter_11', 'iter_1_mine']
    assert (store.newest().iteration, Checkpoint(tmp_path / 'best').iteration) == (11, 8)


def test_pruning_counts_neither_damaged_nor_later_checkpoints(tmp_path):
    filled(tmp_path, [1, 9])
    store = filled(tmp_path, [2, 3], keep=2)
    time.sleep(0.02)  # File times are coarse.
    damage(tmp_path / 'iter_3')
    store.save(4, contents(4))
    assert names(tmp_path) == ['iter_2', 'iter_3', 'iter_4', 'iter_9']
    store.save(5, contents(5))
    assert names(tmp_path) == ['iter_4', 'iter_5', 'iter_9']


def test_pruning_does_not_read_unchanged_checkpoints_again(tmp_path, monkeypatch):
    store = filled(tmp_path, [1, 2, 3], keep=3)
    monkeypatch.delattr(manifest.Manifest, 'verify')
    store.save(4, contents(4))
    assert names(tmp_path) == ['iter_2', 'iter_3', 'iter_4']


def test_newest_skips_damage_and_refuses_when_all_are_damaged(tmp_path, caplog):
    store = filled(tmp_path, [1, 2], best=2)
    assert store.newest().path.name == 'iter_2'
    damage(tmp_path / 'iter_2')
    assert store.newest().path.name == 'best'
    assert 'iter_2 is damaged' in caplog.text
    (tmp_path / 'best/checkpoint.json').unlink()
    assert store.newest().iteration == 1
    assert 'best is damaged' in caplog.text
    damage(tmp_path / 'iter_1')
    with pytest.raises(UserError, match='Every checkpoint'):
        store.newest()
    assert store.exists()
    store.save(2, contents(20))
    assert store.newest().state() == {'value': 20}


def test_best_alone_is_a_candidate_and_prunes_nothing(tmp_path):
    store = filled(tmp_path, [1], keep=1)
    store.save(2, contents(2), periodic=False, best=True)
    assert (names(tmp_path), store.newest().iteration) == (['best', 'iter_1'], 2)


def test_a_newer_format_is_never_skipped_pruned_or_replaced(tmp_path):
    store = filled(tmp_path, [1, 2])
    (tmp_path / 'iter_2/checkpoint.json').write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=r'iter_2 has format_version 2.*Upgrade'):
        store.newest()
    with pytest.raises(UserError, match='format_version 2'):
        store.save(2, contents(2))
    filled(tmp_path, [3], keep=1)
    assert names(tmp_path) == ['iter_2', 'iter_3']


def test_later_checkpoints_are_set_aside_and_never_overwritten(tmp_path):
    for folder in 'set_aside_after_iter_1', 'set_aside_after_iter_1_2':
        store = filled(tmp_path, [1, 2, 3], best=2)
        assert store.set_aside_after(1) == tmp_path / folder
        assert names(tmp_path / folder) == ['best', 'iter_2', 'iter_3']
        assert (store.newest().iteration, Checkpoint(tmp_path / folder).iteration) == (1, 3)


@pytest.mark.parametrize('value', [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize('where', ['embed.weight', 'exp_avg', 'mask'])
def test_non_finite_values_are_never_written(tmp_path, where, value):
    model, store = Toy(), filled(tmp_path, [1], keep=1)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, [0])
    {**model.state_dict(), **optimizer.state[model.norm.bias]}[where][1] = value
    if where == 'mask' and math.isinf(value):
        store.save(2, Contents(model, optimizer))
        assert store.newest().weights()['mask'][1] == value
    else:
        with pytest.raises(RunError, match=where):
            store.save(2, Contents(model, optimizer), best=True, background=True)
        assert names(tmp_path) == ['iter_1']


@pytest.mark.parametrize('background', [False, True])
def test_a_failed_write_names_the_path_and_keeps_the_old_checkpoints(tmp_path, background):
    store = filled(tmp_path, [1], keep=1, best=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(RunError, match=f'Cannot write {tmp_path}/iter_2: .*too large'):
            store.save(2, contents(2, size=1 << 21), background=background)
            for _ in range(3000):
                store.poll()
                time.sleep(0.01)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (names(tmp_path), store.newest().iteration) == (['best', 'iter_1'], 1)


def test_a_background_save_holds_the_values_of_its_call(tmp_path, monkeypatch):
    released, write = threading.Event(), Plan.write
    monkeypatch.setattr(Plan, 'write', lambda *args: released.wait(30) and write(*args))
    store, live = CheckpointStore(tmp_path), contents(1)
    store.save(1, live, background=True)
    live.model['w'].data.add_(1)
    live.state['value'] += 1
    store.poll()
    assert not (tmp_path / 'iter_1').exists()
    released.set()
    checkpoint = store.newest()
    assert (checkpoint.weights()['w'].tolist(), checkpoint.state()) == ([1, 1], {'value': 1})


def test_everything_is_on_disk_before_the_rename_and_the_rename_before_pruning(tmp_path, monkeypatch):
    store, events, rename = filled(tmp_path, [1], keep=1), [], os.rename
    monkeypatch.setattr(os, 'fsync', lambda fd: events.append((os.fstat(fd).st_ino, os.fstat(fd).st_size)))
    monkeypatch.setattr(
        type(tmp_path), 'rename', lambda old, new: (events.append(new.name), rename(old, new))
    )
    store.save(2, contents(2))
    published, pruned = events.index('iter_2'), events.index('.iter_1.removed')
    for path in tmp_path / 'iter_2', *(tmp_path / 'iter_2').iterdir():
        assert (path.stat().st_ino, path.stat().st_size) in events[:published]
    assert tmp_path.stat().st_ino in [event[0] for event in events[published:pruned]]


class Killed(BaseException):
    """No handler catches it, so it leaves the files as a kill would."""


@pytest.mark.parametrize('iteration', [1, 2])
def test_a_kill_before_any_file_operation_leaves_whole_checkpoints(tmp_path, monkeypatch, iteration):
    filled(tmp_path / 'start', [1], best=1)
    monkeypatch.setattr(os, 'fsync', lambda fd: None)
    for moment in itertools.count():
        directory, calls = shutil.copytree(tmp_path / 'start', tmp_path / str(moment)), itertools.count()

        def deadly(operation, calls=calls, moment=moment):
            def call(*args, **kwargs):
                if next(calls) == moment:
                    raise Killed
                return operation(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for owner, name in (os, 'fsync'), (os, 'unlink'), (os, 'rmdir'), (type(tmp_path), 'rename'):
                patch.setattr(owner, name, deadly(getattr(owner, name)))
            try:
                CheckpointStore(directory, keep=1).save(iteration, contents(2), best=True)
                break
            except Killed:
                pass
        best = Checkpoint(directory / 'best').state()['value']  # A reader needs no recovery.
        CheckpointStore(directory).newest()
        periodic = [Checkpoint(path).state()['value'] for path in directory.glob('iter_*')]
        assert periodic and best >= max(periodic)
        assert len(names(directory)) == len(periodic) + 1
    assert moment > 30


@pytest.mark.slow
def test_twenty_real_kills_never_lose_the_only_checkpoint(tmp_path):
    def run(start):
        torch.set_num_threads(1)
        store = CheckpointStore(tmp_path, keep=1)
        for iteration in itertools.count(start + 1):
            store.save(
                iteration, contents(iteration, 5000), best=iteration % 2 == 0, background=start % 2 == 0
            )

    store, reached, delays = filled(tmp_path, [0]), 0, random.Random(0)
    for _ in range(20):
        process = multiprocessing.get_context('fork').Process(target=run, args=(reached,))
        process.start()
        time.sleep(delays.uniform(0.05, 0.4))
        process.kill()
        process.join()
        checkpoint = store.newest()
        assert checkpoint.weights()['w'][0] == checkpoint.iteration >= reached
        reached = checkpoint.iteration
    assert reached > 0
