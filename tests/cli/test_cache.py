import subprocess
import sys

import pytest

from imoe import storage
from imoe.data.text import PackedText


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Tokens, a fetched file and a compiled op, among files of the user's."""
    root = tmp_path / 'cache[1]'
    monkeypatch.setenv('IMOE_CACHE_DIR', str(root))
    (tmp_path / 'a.txt').write_text('word\n' * 100_000)
    PackedText(f'file://{tmp_path}/a.txt', 8)
    for name in 'ops/imoe_cpu_0123456789abcdef.so', 'notes.txt', 'text/corpus.tokens', 'remote/mine/a.txt':
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(bytes(200_000))
    return root


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob('[!.]*') if path.is_file()}


def test_the_list_counts_what_imoe_made(imoe, cache):
    first, _, *rows = imoe('cache').splitlines()
    assert first == f'The cache is {cache}'
    assert [' '.join(row.split()) for row in rows] == [
        'ops 1 0.2',
        'text 1 0.5',
        'remote 1 0.5',
        'shards 0 0.0',
        'video 0 0.0',
    ]


def test_clearing_deletes_only_what_imoe_made(imoe, cache, tmp_path):
    assert "Did you mean 'text'" in imoe('cache', 'clear', 'texts', status=2)
    assert 'Deleted 0.5 MB' in imoe('cache', 'clear', 'text')
    assert 'Deleted 0.7 MB' in imoe('cache', 'clear')
    assert files_in(cache) == {'notes.txt', 'text/corpus.tokens', 'remote/mine/a.txt'}
    assert bytes(PackedText(f'file://{tmp_path}/a.txt', 4)[0]['input_ids'].tolist()) == b'word'


def test_a_cache_that_does_not_exist_is_not_made(imoe, tmp_path, monkeypatch):
    monkeypatch.setenv('IMOE_CACHE_DIR', str(tmp_path / 'none'))
    assert 'Deleted 0.0 MB' in imoe('cache', 'clear')
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_what_a_live_process_uses_is_kept(cache, tmp_path):
    command = [sys.executable, '-m', 'imoe.cli', 'cache', 'clear']
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert 'Deleted 0.2 MB.\nKept 1.0 MB' in printed
    (tokens,) = cache.glob('text/[0-9a-f]' + '?' * 31 + '.tokens')
    assert storage.is_intact(tokens)
    assert not list(cache.glob('ops/*'))
