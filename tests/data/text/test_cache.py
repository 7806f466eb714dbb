import errno
import io
import logging
import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

import imoe
from imoe.data.text import PackedText, load_tokenizer, progress
from imoe.data.text import cache as cache_module
from imoe.data.text.cache import TokenCache
from imoe.data.text.tokenizer import LazyTokenizer
from imoe.errors import RunError, UserError

BYTES = LazyTokenizer(load_tokenizer, 'bytes')


@pytest.fixture
def reads(monkeypatch):
    """The names of the sources that get tokenised."""
    names, read_pieces = [], cache_module.read_pieces
    monkeypatch.setattr(
        cache_module, 'read_pieces', lambda path, *how: names.append(path.name) or read_pieces(path, *how)
    )
    return names


@pytest.mark.parametrize(('separator', 'ends'), [(None, [2, 200_002, 200_003]), (7, [3, 200_004, 200_006])])
def test_document_boundaries_are_kept(write, separator, ends):
    sources = [write('a.jsonl', ['ab', '', 'word ' * 40_000, 'c']), write('empty.txt', '')]
    full, empty = TokenCache(BYTES, separator=separator).get(sources)
    assert full.document_bounds(0, 3).tolist() == [0, *ends]
    assert [full.read(end - 1, end).item() for end in ends] == ([7, 7, 7] if separator else list(b'b c'))
    assert empty.num_tokens == empty.num_documents == len(empty.read(0, 1)) == 0


@pytest.mark.parametrize('repeats', [1, 300_000], ids=['small', 'large'])
def test_only_a_changed_source_is_tokenised_again(write, reads, text_of, repeats):
    a, b = write('a.txt', 'one\n'), write('b.txt', 'two\n' * repeats)
    before = PackedText([a, b], 1 << 16)
    PackedText([b, a], 8)
    assert reads == ['a.txt', 'b.txt']

    status = b.stat()
    write('b.txt', 'TWO\n' * repeats)
    os.utime(b, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert text_of(PackedText([a, b], 1 << 16)) == 'one\n' + 'TWO\n' * repeats
    assert reads == ['a.txt', 'b.txt', 'b.txt']
    assert text_of(before) == 'one\n' + 'two\n' * repeats


@pytest.mark.parametrize(
    'damage',
    [lambda data: data[:-1], lambda data: b'', lambda data: data[:8] + b'\2' + data[9:]],
    ids=['truncated', 'empty', 'other format_version'],
)
def test_a_damaged_cache_is_made_again(write, cache, reads, text_of, damage):
    source = write('a.txt', 'some text\n')
    PackedText(source, 4)
    (path,) = cache.glob('*.tokens')
    path.write_bytes(damage(path.read_bytes()))
    assert text_of(PackedText(source, 4)) == 'some text\n'
    assert len(reads) == 2


def test_a_cache_that_vanishes_is_a_clear_error(write, cache):
    rows = PackedText(write('a.txt', 'some text\n'), 4)
    next(cache.glob('*.tokens')).unlink()
    with pytest.raises(RunError, match='cannot read the cached tokens'):
        rows[0]


def test_a_bad_line_keeps_the_work_done_before_it(write, reads):
    sources = [write('a.txt', 'one\n'), write('b.jsonl', '{')]
    with pytest.raises(UserError, match=r'b\.jsonl, line 1'):
        PackedText(sources, 4)
    write('b.jsonl', ['two'])
    PackedText(sources, 4)
    assert reads == ['a.txt', 'b.jsonl', 'b.jsonl']


def test_a_source_that_changes_meanwhile_is_not_cached(write, cache, monkeypatch):
    source, read_pieces = write('a.txt', 'one\n'), cache_module.read_pieces
    monkeypatch.setattr(
        cache_module, 'read_pieces', lambda _, *how: read_pieces(write('a.txt', 'two\n'), *how)
    )
    with pytest.raises(UserError, match='changed while it was being read'):
        PackedText(source, 4)
    assert not list(cache.glob('*.tokens'))


def test_a_full_disk_leaves_nothing_behind(write, cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, 'No space left on device')

    monkeypatch.setattr(os, 'fsync', full)
    with pytest.raises(RunError, match=r'No space left.*IMOE_CACHE_DIR'):
        PackedText(write('a.txt', 'one\n'), 4)
    assert {path.suffix for path in cache.iterdir()} <= {'.lock'}


@pytest.mark.parametrize('line', ['a line of text\n', 'endless_', ' \n'])
def test_memory_does_not_grow_with_a_file(write, monkeypatch, line):
    monkeypatch.setattr(cache_module, '_MAX_THREADS', 1)
    source = write('a.txt', 'start' + line * (12_000_000 // len(line)))
    tracemalloc.start()
    try:
        TokenCache(BYTES).get([source])
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_progress_is_plain_lines_on_a_pipe_and_a_bar_on_a_terminal(write, monkeypatch, caplog):
    caplog.set_level(logging.INFO, 'imoe')
    monkeypatch.setattr(progress, '_SECONDS_BETWEEN_LINES', 0)
    PackedText(write('a.txt', 'one\n' * 50_000), 4)
    assert 'Tokenising: 0.2 of 0.2 MB' in caplog.text

    caplog.clear()
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, 'stderr', terminal)
    monkeypatch.setenv('TERM', 'xterm')
    PackedText(write('a.txt', 'two\n' * 50_000), 4)
    assert '100%' in terminal.getvalue()
    assert 'Tokenising:' not in caplog.text


RANK = """
import logging, os, sys, time
from imoe.data.text import PackedText
logging.basicConfig(level='INFO', stream=sys.stdout)
os.fsync = lambda descriptor: time.sleep(float(sys.argv[2]))
print(PackedText(sys.argv[1], 8).fingerprint)
"""


@pytest.mark.slow
def test_ranks_share_the_work_that_a_killed_one_left(write, cache, monkeypatch, tmp_path):
    source = write('a.txt', 'some text\n' * 1000)

    def start(seconds_to_write):
        command = [sys.executable, '-c', RANK, source, str(seconds_to_write)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=Path(imoe.__file__).parents[1]
        )

    with start(100) as victim:
        while victim.poll() is None and all(path.suffix for path in cache.glob('*')):  # Scratch has none.
            time.sleep(0.05)
        ranks = [start(1), start(1)]
        try:
            assert all('Waiting for another process' in rank.stdout.readline() for rank in ranks)
        finally:
            victim.kill()
    outputs = [rank.communicate(timeout=100)[0] for rank in ranks]

    assert sum('Tokenising' in output for output in outputs) == 1
    assert [path.suffix for path in cache.rglob('*') if path.suffix != '.lock'] == ['.tokens']
    monkeypatch.setenv('IMOE_CACHE_DIR', str(tmp_path))
    assert {output.splitlines()[-1] for output in outputs} == {PackedText(source, 8).fingerprint}
