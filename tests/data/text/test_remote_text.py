"""Text behind URLs and in Hugging Face datasets, against the same text in local files."""

import json
import shutil
import sys
import uuid

import fsspec
import pytest
import torch

from imoe.data import LabelledSentences, LabelledText, PackedText, Passages, TextBlocks, load_tokenizer
from imoe.data.files.sources import find_files
from imoe.errors import UserError


@pytest.fixture
def upload():
    """Copies a folder into a store in memory, and gives its URL."""
    store, root = fsspec.filesystem('memory'), f'/{uuid.uuid4().hex}'

    def upload(folder):
        for path in filter(lambda path: path.is_file(), folder.rglob('*')):
            store.pipe(f'{root}/{path.relative_to(folder)}', path.read_bytes())
        return f'memory:/{root}'

    yield upload
    store.rm(root, recursive=True)


def samples(dataset):
    torch.manual_seed(0)
    return [{key: str(value) for key, value in dataset[i].items()} for i in range(len(dataset))]


@pytest.mark.parametrize(
    'build',
    [
        lambda root: PackedText(f'{root}/text', 8, f'{root}/bpe', append_eos=True),
        lambda root: PackedText(f'{root}/text/*.txt', 8, f'{root}/bpe/tokenizer.json', append_eos=True),
        lambda root: PackedText([f'{root}/text/notes.md', f'{root}/text/b.jsonl'], 8),
        lambda root: TextBlocks(f'{root}/text', 8, dictionary=f'{root}/bin/dict.txt'),
        lambda root: TextBlocks(f'{root}/bin/train', 8),
        lambda root: TextBlocks(f'{root}/bin/train.[bi]*', 8),
        lambda root: Passages(f'{root}/text/a.txt', 3),
        lambda root: LabelledText(f'{root}/table.tsv', tokenizer=f'{root}/bpe'),
        lambda root: LabelledSentences(f'{root}/*.tsv'),
    ],
)
def test_a_url_gives_the_samples_of_the_local_files(build, write, upload, tmp_path, bpe_file, golden_dir):
    write('text/a.txt', 'one two three\n\nfour five six seven\n')
    write('text/b.jsonl', ['eight nine', 'ten'])
    write('text/notes.md', 'left out of the folder')
    write('table.tsv', 'text\tlabel\ngood\tyes\nbad\tno\n')
    write('bpe/tokenizer.json', bpe_file.read_bytes())
    write('bpe/tokenizer_config.json', '{"eos_token": "<s>"}')
    shutil.copytree(golden_dir / 'fairseq_bin', tmp_path / 'bin')
    assert samples(build(upload(tmp_path))) == samples(build(tmp_path))


def test_what_a_store_lacks_is_named(write, upload, tmp_path, golden_dir):
    write('images/a.png', 'x')
    shutil.copytree(golden_dir / 'fairseq_bin', tmp_path / 'bin')
    root = upload(tmp_path)
    with pytest.raises(UserError, match=r'no file matches .*absent\.txt'):
        PackedText(f'{root}/absent.txt', 8)
    with pytest.raises(UserError, match=r'images.* holds no \.txt'):
        PackedText(f'{root}/images', 8)
    with pytest.raises(UserError, match='images holds no tokenizer'):
        load_tokenizer(f'{root}/images')
    with pytest.raises(UserError, match='Name a split'):
        TextBlocks(f'{root}/bin', 8)


def test_a_range_of_numbers_selects_the_files_that_exist(write, upload, tmp_path, caplog):
    for number in ('007', '008', '010', '011', '0009'):
        write(f'part.{number}-of-012.json', [number])
    for root in (tmp_path, upload(tmp_path)):
        caplog.clear()
        found = find_files(f'{root}/part.{{008..010}}-of-012.json')
        assert [path.name for path in found] == ['part.008-of-012.json', 'part.010-of-012.json']
        assert 'only 2 of the 3 files' in caplog.text
        with pytest.raises(UserError, match='no file matches'):
            find_files(f'{root}/part.{{001..002}}-of-012.json')
        with pytest.raises(UserError, match='rising numbers of one width'):
            find_files(f'{root}/part.{{8..10}}-of-012.json')


def test_max_documents_counts_across_files(write, text_of):
    files = [write('a.jsonl', ['one', 'two']), write('b.jsonl', ['three', 'four'])]
    found = [text_of(PackedText(files, 4, max_documents=n)) for n in (1, 2, 3, 9)]
    assert found == ['one', 'onetwo', 'onetwothree', 'onetwothreefour']
    assert PackedText(files, 4, max_documents=9).fingerprint == PackedText(files, 4).fingerprint


@pytest.mark.slow
def test_a_split_of_a_hugging_face_data_set(write, tmp_path, text_of, monkeypatch):
    datasets = pytest.importorskip('datasets')
    monkeypatch.setattr(datasets.config, 'HF_HUB_OFFLINE', True)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    monkeypatch.setattr(datasets.config, 'HF_DATASETS_CACHE', tmp_path / 'downloads')
    write('set/a.jsonl', ['één ', '', 'two\n\n'])
    write('set/b.jsonl', ['held out'])
    splits = [dict(split='train', path='a.jsonl'), dict(split='validation', path='b.jsonl')]
    write('set/README.md', f'---\nconfigs: {json.dumps([dict(config_name="raw", data_files=splits)])}\n---\n')
    name = f'datasets:{tmp_path / "set"}'
    assert text_of(PackedText(f'{name}:raw:train', 4)) == 'één two\n\n'
    assert text_of(PackedText(f'{name}:validation', 4)) == 'held out'
    with pytest.raises(UserError, match=r'cannot load .*test'):
        PackedText(f'{name}:raw:test', 4)

    write('coded/coded.py', f'open({str(tmp_path / "ran")!r}, "w")')
    with pytest.raises(UserError, match='cannot load'):
        PackedText(f'datasets:{tmp_path / "coded"}:train', 4)
    assert not (tmp_path / 'ran').exists()


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ('datasets:some/name:train', r'imoe\[datasets\]'),
        ('datasets:some/name', 'expected datasets:NAME:SPLIT'),
        ('datasets:pandas:train', 'could run code'),
    ],
)
def test_a_data_set_that_cannot_be_read_says_why(files, message, monkeypatch):
    monkeypatch.setitem(sys.modules, 'datasets', None)
    with pytest.raises(UserError, match=message):
        PackedText(files, 4)
