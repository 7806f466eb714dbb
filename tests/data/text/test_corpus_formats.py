"""Corpora in the forms in which they are published."""

import bz2
import gzip
import json
import lzma
import sys
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from imoe.data import LabelledSentences, PackedText, Passages, StreamedText, TextBlocks
from imoe.data.files.sources import expand_braces, find_files
from imoe.data.text import cache as token_cache
from imoe.data.text import pieces
from imoe.errors import UserError
from imoe.storage import reading

TEXTS = ['the cat\nsat', 'on the café', 'mat']
RECORDS = [dict(id=number, body=text) for number, text in enumerate(TEXTS)]
LINES = ''.join(json.dumps(record) + '\n' for record in RECORDS).encode()


def parquet(table, **options):
    pq.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


PARQUET = parquet(pa.Table.from_pylist(RECORDS), row_group_size=2)
FORMS = {
    'a.jsonl.zst': zstandard.compress(LINES),
    'a.json.xz': lzma.compress(LINES),
    'a.ndjson.bz2': bz2.compress(LINES),
    'a.jsonline': LINES,
    'a.txt': LINES,
    'part-00000': gzip.compress(LINES),
    'a.parquet': PARQUET,
    'a.pq': PARQUET,
}


@pytest.fixture
def upload():
    store, root = fsspec.filesystem('memory'), f'/{uuid.uuid4().hex}'

    def upload(files):
        store.pipe({f'{root}/{name}': content for name, content in files.items()})
        return f'memory:/{root}'

    yield upload
    store.rm(root, recursive=True)


@pytest.mark.parametrize('name', FORMS)
def test_every_dataset_reads_every_form(write, upload, text_of, name):
    for files in write(name, FORMS[name]), f'{upload({name: FORMS[name]})}/{name}':
        assert text_of(PackedText(files, 8, text_key='body')) == ''.join(TEXTS)
        assert text_of([StreamedText(files, 64, text_key='body')[0]]) == ''.join(TEXTS)
        assert Passages(files, words=7, text_key='body')[0]['texts'] == 'the cat sat on the café mat'
        ids = TextBlocks(files, 64, text_key='body')[0]['input_ids'].tolist()
        assert ids == [256, *b'the cat', 258, *b'sat', 258, 258, *TEXTS[1].encode(), 258, 258, *b'mat', 258]
        table = LabelledSentences(files, text_key='body', label_key='id')
        assert [(row['texts'], int(row['labels'])) for row in table] == [
            ([r['body']], r['id']) for r in RECORDS
        ]


def test_a_folder_gives_all_forms_but_no_compressed_copy(write, upload, text_of, tmp_path, caplog):
    files = {
        'a.parquet': parquet(pa.table(dict(text=['one ']))),
        'b.jsonl.zst': zstandard.compress(b'{"text": "two "}'),
        'c.txt': b'three',
        'c.txt.xz': lzma.compress(b'three'),
        'd.txt.bz2': bz2.compress(b'four'),
    }
    for name, content in files.items():
        write(name, content)
    for folder in tmp_path, upload(files):
        assert text_of(PackedText(folder, 8)) == 'one two three\nfour\n'
    assert caplog.text.count('left out 1 of 5 files, such as c.txt.xz') == 2


@pytest.mark.parametrize(
    'text',
    [
        LINES.decode(),
        json.dumps(RECORDS) + '\n',
        json.dumps(RECORDS, indent=2) + '\n',
        json.dumps(RECORDS[0], indent=2) + '\nA page below its front matter.\n',
        '{"text": "a"}\nis JSON, and this is not.\n',
        json.dumps(dict(body='long ' * 30_000)) + '\n',
    ],
    ids=range(6),
)
def test_code_and_logs_that_start_as_json_are_plain_text_with_a_warning(write, text_of, caplog, text):
    for _ in 'tokenised', 'cached':
        caplog.clear()
        assert text_of(PackedText(write('a.txt', text), 4096)) == text
        assert 'a.txt, start as JSON but are read as plain text' in caplog.text


def test_a_misspelt_field_of_json_under_another_name_is_refused(write):
    with pytest.raises(UserError, match="text_key: found 'bodi', but no file has records with that field"):
        PackedText(write('a.txt', LINES), 8, text_key='bodi')


@pytest.mark.parametrize('text', ['# API\n{"a": 1}\n{"a": 2}\n', '{{Infobox}}\n', '[1] A note\n'])
def test_prose_with_brackets_is_plain_text(write, text_of, caplog, text):
    assert text_of(PackedText(write('a.txt', text), 8)) == text
    assert not caplog.text


@pytest.mark.parametrize(
    'names',
    [
        ('a.jsonline', 'a.parquet'),
        ('a.json.xz', 'a.jsonl.zst'),
        ('a.txt', 'a.ndjson.bz2'),
        ('z/a.txt', 'parquet/a.parquet'),
    ],
    ids=' '.join,
)
def test_a_folder_gives_one_format_of_a_file(write, text_of, tmp_path, caplog, names):
    paths = [write(name, FORMS[name.rpartition('/')[2]]) for name in names]
    assert text_of(PackedText(tmp_path, 8, text_key='body')) == ''.join(TEXTS)
    assert f'left out 1 of 2 files, such as {paths[1].name}' in caplog.text


def test_copies_that_are_both_read_give_a_warning(write, tmp_path, caplog):
    paths = [write('a.jsonl', LINES), write('a.jsonl.gz', gzip.compress(LINES)), write('a.parquet', PARQUET)]
    assert find_files(tmp_path) == paths[:2] and 'a is read in 2 formats' in caplog.text
    assert find_files(f'{tmp_path}/*') == paths and 'a is read in 3 formats' in caplog.text


def test_a_range_may_number_folders(write, tmp_path):
    paths = [write(f'shard-0{number}/part.txt', 'x') for number in range(4)]
    assert find_files(f'{tmp_path}/shard-{{01..03}}') == paths[1:]


def test_tokens_of_json_that_was_read_as_plain_text_are_not_reused(write, text_of, monkeypatch):
    path = write('a.jsonline', ['one'])
    with monkeypatch.context() as earlier:
        earlier.setattr(token_cache, 'sniff_format', lambda path, text_key: 'plain')
        earlier.setattr(pieces, 'sniff_format', lambda path, text_key: 'plain')
        assert text_of(PackedText(path, 8)) == '{"text": "one"}\n'
    assert text_of(PackedText(path, 8)) == 'one'


def test_a_repeated_key_matters_only_if_it_is_the_text(write, text_of):
    harmless = '{"id": 1, "id": 2, "text": "one", "text": "one"}\n'
    assert text_of(PackedText(write('a.jsonl', harmless), 8)) == 'one'
    with pytest.raises(UserError, match="line 2: the key 'text' is repeated, with 'two' and 'three'"):
        PackedText(write('b.jsonl', harmless + '{"text": "two", "text": "three"}'), 8)


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (PARQUET[:-20], 'truncated or damaged Parquet'),
        (PARQUET, "row 1: no field 'text'.*Accepted: body, id"),
        (parquet(pa.table(dict(text=['a', None]))), "row 2: field 'text' holds null"),
        (parquet(pa.table(dict(text=[b'a']))), 'expected a string'),
        (parquet(pa.table([['a'], ['b']], ['text', 'text'])), "several columns called 'text'"),
        (parquet(pa.table(dict(text=['a' * 100_000] * 100))), 'expands to more than'),
        (b'version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n', 'Git LFS pointer'),
    ],
    ids=range(7),
)
def test_a_bad_parquet_file_is_named(write, monkeypatch, content, message):
    monkeypatch.setattr(reading, 'FREE_EXPANSION_BYTES', 1 << 20)
    monkeypatch.setattr(reading, 'MOST_EXPANSION', 10)
    with pytest.raises(UserError, match=rf'a\.parquet.*{message}'):
        PackedText(write('a.parquet', content), 8)


def test_parquet_without_pyarrow_says_how_to_install_it(write, monkeypatch):
    monkeypatch.setitem(sys.modules, 'pyarrow.parquet', None)
    with pytest.raises(UserError, match=r"pip install 'imoe\[parquet\]'"):
        PackedText(write('a.parquet', PARQUET), 8)


def test_limits_of_lines_and_nesting(write, text_of, monkeypatch):
    monkeypatch.setattr(reading, 'MOST_LINE_LENGTH', 100_000)
    monkeypatch.setattr(pieces, '_MOST_SPACES', 100_000)
    words = 'word ' * 50_000
    assert text_of(PackedText(write('one line.txt', words), 4096)) == words + '\n'
    for dataset, name, content, message in [
        (TextBlocks, 'a.txt', words, 'line of more than 100,000 characters'),
        (PackedText, 'a.jsonl', [words], 'line of more than 100,000 characters'),
        (PackedText, 'b.txt', 'a' + ' ' * 250_000, 'more than 100,000 spaces'),
        (PackedText, 'b.jsonl', '{"text":' + '[' * 50_000, 'nested deeper'),
    ]:
        with pytest.raises(UserError, match=f'{name}.*{message}'):
            dataset(write(name, content), 8)


def test_braces_expand_as_in_a_shell(write, tmp_path):
    assert list(expand_braces('{a,b}{8..10}')) == ['a8', 'a9', 'a10', 'b8', 'b9', 'b10']
    assert list(expand_braces('{008..010}{,.gz}{x}')) == [
        f'{number}{suffix}{{x}}' for number in ('008', '009', '010') for suffix in ('', '.gz')
    ]
    paths = [write(name, 'x') for name in ('val/1.txt', 'train/1.txt', 'train/2.txt')]
    assert find_files(f'{tmp_path}/{{val,train}}/*.txt') == paths


@pytest.mark.parametrize('name', ['{000000000..999999999}.txt', '{0..9999}/{0..9999}.txt', '{a,b}' * 40])
def test_a_huge_range_is_refused(name):
    with pytest.raises(UserError, match='more than 1,000,000 names'):
        find_files(name)
