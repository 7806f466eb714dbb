"""Checkpoints keep fingerprints, and caches are found by their names. Both are as they were first stored."""

import pytest

from imoe.data.digests import cache_name, stamp
from imoe.registry import DATASETS

FILES = {
    'a.txt': 'one two\nthree\n\nfour five six\n',
    'rows.tsv': 'text\tlabel\ngood\tyes\nbad\tno\nfine\tyes\nwell\tyes\n',
    'pairs.tsv': 'file\tcaption\ncat/1.png\ta cat\ndog/2.png\ta dog\ncat/1.png\ta pet\n',
    'cat/1.png': '',
    'dog/2.png': '',
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('IMOE_CACHE_DIR', str(tmp_path / '.cache'))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ('name', 'files', 'options', 'expected'),
    [
        ('PackedText', 'a.txt', dict(seq_len=8), '28/8-0cdbe48da97ffb3b'),
        ('TextBlocks', 'a.txt', dict(seq_len=16), '4785275078bedd9c'),
        ('TextBlocks', 'a.txt', dict(seq_len=16, mode='complete'), '61850b76567abc41'),
        ('Passages', 'a.txt', {}, '1dc743004a823e16'),
        ('LabelledText', 'rows.tsv', {}, '25af32fa87aa2214'),
        ('LabelledText', 'rows.tsv', dict(label_key=None), 'e9c32d997cbf0e27'),
        ('LabelledSentences', 'rows.tsv', dict(fraction=0.5), '5a288c6e31ed1789'),
        ('LabelledImages', '.', {}, '82b8e4d8f50737ed'),
        ('LabelledImages', '.', dict(labelled=False, fraction=0.5), 'aa81d8c4ce49d810'),
        ('CaptionedImages', 'pairs.tsv', {}, 'f66fc02de6d16db6'),
    ],
)
def test_fingerprints_never_change(name, files, options, expected):
    assert DATASETS.build(dict(type=name, files=files, **options), 'dataset').fingerprint == expected


def test_the_names_of_cached_files_never_change(tmp_path):
    assert cache_name([1, stamp(tmp_path / 'a.txt')]) == '8c31f4506f15e63653d7a9ba66bf0dbb'
