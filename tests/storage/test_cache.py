"""The cache folder."""

import pytest

from imoe.errors import RunError
from imoe.storage import cache_dir, make_once


def test_where_the_cache_lies(monkeypatch, tmp_path):
    monkeypatch.setenv('HOME', str(tmp_path))
    monkeypatch.setenv('IMOE_CACHE_DIR', '~/mine')
    monkeypatch.setenv('XDG_CACHE_HOME', '~/xdg')
    assert cache_dir('text') == tmp_path / 'mine/text'
    monkeypatch.delenv('IMOE_CACHE_DIR')
    assert cache_dir('text') == tmp_path / 'xdg/imoe/text'
    monkeypatch.delenv('XDG_CACHE_HOME')
    assert cache_dir('text') == tmp_path / '.cache/imoe/text'


@pytest.mark.parametrize('left', ['.partial', '.partial/torn'])
def test_what_a_killed_process_left_is_cleared_and_the_work_is_done_once(tmp_path, left):
    (tmp_path / left).parent.mkdir(exist_ok=True)
    (tmp_path / left).write_text('half')
    target = make_once(tmp_path / 'made', lambda partial: partial.mkdir())
    assert list(target.iterdir()) == []
    assert make_once(target, pytest.fail) == target


def test_a_failure_leaves_nothing_and_names_the_remedy(tmp_path):
    def fail(partial):
        partial.write_text('half')
        raise OSError('No space left on device')

    with pytest.raises(RunError, match=r'No space left.*IMOE_CACHE_DIR'):
        make_once(tmp_path / 'cache/made', fail)
    assert {path.suffix for path in (tmp_path / 'cache').iterdir()} <= {'.lock'}
