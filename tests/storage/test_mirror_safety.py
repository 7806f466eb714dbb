"""Mirrors on stores that deny deletes or answer late, and mirrors that two runs want."""

import json
import shutil
import threading
import time

import pytest

from imoe import storage
from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint, lock, uploader
from imoe.checkpoint.lock import LockLost, MirrorLock
from imoe.errors import ConfigError, RunError, UserError
from tests.parallel.runs import assert_identical_run
from tests.storage.stores import until


def deny(*operations, where=''):
    def trouble(operation, path):
        if operation in operations and where in path:
            raise PermissionError('Access Denied')

    return trouble


@pytest.mark.parametrize('silently', [False, True])
def test_no_resume_takes_a_branch_that_could_not_be_deleted(
    site, flaky, unbroken, caplog, monkeypatch, silently
):
    first = site.train('a', stop=6, paced=True)
    if silently:
        monkeypatch.setattr(flaky, 'rm_file', lambda self, path: None)
    else:
        flaky.trouble = deny('remove')
    site.train('a', first / 'checkpoints/iter_2', stop=3, checkpoint_config__max_num_checkpoints=1)
    assert f'Cannot delete {site.url}/checkpoints/iter_6' in caplog.text
    assert f'Moved {site.url}' not in caplog.text
    assert caplog.text.count('Cannot delete old checkpoints') == 1
    assert 'did NOT reach' not in caplog.text
    assert Checkpoint(site.root / 'mirror/set_aside/iter_6').iteration == 6
    site.train('b', True, stop=4)
    assert site.start == 3
    assert_identical_run(site.train('c', True), unbroken)
    assert site.start == 4  # Its folder took the new branch.


def test_going_back_fails_where_nothing_may_be_changed(site, flaky):
    first = site.train('a', stop=4, paced=True)
    flaky.trouble = deny('remove', 'write', where='/checkpoints/')
    with pytest.raises(RunError, match=r'Access Denied.*a later resume would take it'):
        site.train('a', first / 'checkpoints/iter_2')


@pytest.mark.parametrize('stuck_in', ['copy', 'remove'])
def test_an_upload_that_was_given_up_changes_nothing_more(site, flaky, monkeypatch, stuck_in):
    plain = dict(val_data=None, eval_iter_period=None)
    site.train('old', stop=2, **plain)
    new = site.train('new', stop=2, checkpoint_config__mirror=None, optimizer__lr=0.5, **plain)
    manifest = (new / 'checkpoints/iter_2/checkpoint.json').read_bytes()
    go, stuck = threading.Event(), []

    def hang_once(operation, path):
        if operation == stuck_in and not stuck:
            stuck.append(threading.current_thread())
            assert go.wait(60)

    class ObjectStoreUploader(uploader.Uploader):
        _atomic = property(lambda self: True, lambda self, value: None)

    monkeypatch.setattr(uploader, '_STALL_SECONDS', 0.2)
    flaky.trouble = hang_once
    mirror = ObjectStoreUploader(new, site.url)
    try:
        mirror.notify(None)
        # Another attempt goes ahead, unless the delete that is under way could still hit its files.
        until(lambda: stuck and (mirror.wait(0) if stuck_in == 'copy' else 'to delete' in mirror._failure))
        go.set()
        stuck[0].join(60)
        assert mirror.wait(60)
    finally:
        go.set()
        mirror.close()
    assert (site.folder / 'iter_2/checkpoint.json').read_bytes() == manifest
    assert Checkpoint(site.folder / 'iter_2').iteration == 2


@pytest.fixture
def elsewhere(monkeypatch):
    """Makes the locks that exist so far those of another machine."""
    monkeypatch.setattr(lock, '_BEAT_SECONDS', 0.02)

    def move():
        monkeypatch.setattr(lock, '_machine', lambda: 'another machine')
        monkeypatch.setattr(lock, '_held', {})

    return move


@pytest.mark.parametrize('resume', [False, True])
def test_a_second_machine_is_refused_while_the_first_lives(site, elsewhere, resume):
    first = build_runner(site.config('a'))
    held = lock._held
    with pytest.raises(ConfigError, match='in use by a live run'):
        build_runner(site.config('b'), resume)
    elsewhere()
    with pytest.raises(
        ConfigError, match=r'checkpoint_config.mirror: .* in use by a live run \(process \d+ on'
    ):
        build_runner(site.config('b'), resume)
    assert not (site.root / 'b').exists()
    lock._held.update(held)
    first.train()
    site.train('b', True)
    assert site.start == 12


def test_of_two_that_start_together_one_is_refused(site):
    first, second = MirrorLock(site.url), MirrorLock(site.url)
    first.wait()
    second.wait()
    first.take()
    with pytest.raises(UserError, match='in use'):
        second.take()
    first.confirm()
    first.release()


@pytest.mark.parametrize('left', ['a fresh heartbeat', 'an old heartbeat', 'no lock, as released'])
def test_a_killed_run_is_resumed_on_a_new_machine(site, elsewhere, monkeypatch, caplog, left):
    caplog.set_level('INFO', 'imoe')
    site.train('a', stop=4)
    heartbeat = site.root / 'mirror/lock/heartbeat.json'
    age = 86400 * (left == 'an old heartbeat')
    heartbeat.write_text(
        json.dumps(json.loads(heartbeat.read_text()) | dict(released=False, time=time.time() - age))
    )
    if left.startswith('no lock'):
        shutil.rmtree(heartbeat.parent)
    elsewhere()
    monkeypatch.setattr(lock, '_SILENCE_SECONDS', 0.2)
    site.train('b', True, stop=5)
    assert site.start == 4
    assert ('whether it is alive' in caplog.text) == (left == 'a fresh heartbeat')


def test_a_run_that_was_cut_off_and_replaced_changes_nothing_more(site, caplog):
    def take_over():
        site.wait_for('iter_2')
        with storage.atomic_write(site.root / 'mirror/lock/owner.json') as partial:
            partial.write_text(json.dumps(dict(token='other', host='new', pid=1)))
        with pytest.raises(LockLost):
            lock.lock_of(site.url).confirm()

    work_dir = site.train('a', events={2: take_over}, checkpoint_config__max_num_checkpoints=1)
    assert Checkpoint(work_dir).iteration == 12
    assert site.whole() == [2]
    assert 'did NOT reach' in caplog.text
    assert 'process 1 on new has taken it over' in caplog.text


def test_a_read_only_mirror_still_resumes(site, flaky, caplog):
    site.train('a', stop=4)
    flaky.trouble = deny('write', 'remove')
    site.train('b', True, stop=5, checkpoint_config__mirror_wait=0)
    assert site.start == 4
    assert 'cannot be locked' in caplog.text
