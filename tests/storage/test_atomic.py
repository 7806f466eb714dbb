import errno
import os
import subprocess
import sys

import pytest

from imoe.errors import RunError
from imoe.storage import atomic_write


def write(target, text):
    with atomic_write(target) as partial:
        partial.write_text(text)


def test_the_target_changes_only_at_the_end_and_keeps_its_permissions(tmp_path):
    target = tmp_path / 'new folder' / ('long' * 63)
    write(target, 'old')
    target.chmod(0o640)
    with atomic_write(target) as partial:
        partial.write_text('new')
        assert target.read_text() == 'old'
    assert target.read_text() == 'new'
    assert target.stat().st_mode & 0o777 == 0o640
    assert list(target.parent.iterdir()) == [target]


def test_a_failure_names_the_target_and_leaves_the_old_file(tmp_path):
    target = tmp_path / 'file'
    write(target, 'old')
    with pytest.raises(RunError) as caught, atomic_write(target) as partial:
        partial.write_text('half')
        raise OSError(errno.ENOSPC, 'No space left on device')
    assert str(caught.value) == f'Cannot write {target}: No space left on device.'
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {'file': 'old'}


def test_the_content_is_on_disk_before_it_has_the_name(tmp_path, monkeypatch):
    target, synced = tmp_path / 'file', []
    monkeypatch.setattr(os, 'fsync', lambda fd: synced.append((os.fstat(fd).st_ino, target.exists())))
    write(target, 'text')
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_symlink_stays_one(tmp_path):
    (tmp_path / 'link').symlink_to('elsewhere/file')
    for text in 'first', 'second':
        write(tmp_path / 'link', text)
        assert (tmp_path / 'link').is_symlink()
        assert (tmp_path / 'elsewhere/file').read_text() == text


def test_standard_output_and_pipes_are_written_to(tmp_path, capfd):
    write('/dev/stdout', 'shown')
    assert capfd.readouterr().out == 'shown'
    os.mkfifo(tmp_path / 'pipe')
    with open(os.open(tmp_path / 'pipe', os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / 'pipe', 'sent')
        assert reader.read() == 'sent'


KILLED = """
import os, sys
from imoe.storage import atomic_write
assert 'torch' not in sys.modules
with atomic_write(sys.argv[1]) as partial:
    partial.write_text('half')
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_kill_leaves_the_old_file_and_the_next_write_cleans_up(tmp_path):
    target = tmp_path / 'file'
    write(target, 'old')
    assert subprocess.run([sys.executable, '-c', KILLED, target]).returncode == -9
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ['half', 'old']
    write(target, 'new')
    assert [path.read_text() for path in tmp_path.iterdir()] == ['new']
