import gzip
import json
import pickle
from pathlib import Path

import pytest
import tokenizers
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imoe.data.text import PackedText, pieces
from imoe.errors import ConfigError
from imoe.registry import DATASETS


def tokens_of(rows):
    return [token for row in rows for token in row['input_ids'][: row['lengths']].tolist()]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shards=st.lists(st.lists(st.text(max_size=9), max_size=4), max_size=4), seq_len=st.integers(2, 12))
def test_rows_match_a_plain_loop(write, shards, seq_len):
    shards = [['ab'], *shards]
    rows = PackedText([write(f'{i}.jsonl', shard) for i, shard in enumerate(shards)], seq_len)
    text = ''.join(document for shard in shards for document in shard)
    stream = list(text.encode())
    expected = [stream[start : start + seq_len] for start in range(0, len(stream), seq_len)]
    assert len(rows) == len(expected)
    for row, ids in zip(rows, expected, strict=True):
        padding = seq_len - len(ids)
        assert {name: value.tolist() for name, value in row.items()} == dict(
            input_ids=ids + [0] * padding, labels=ids + [-100] * padding, lengths=len(ids)
        )
        assert {value.dtype for value in row.values()} == {torch.int64}
    assert rows.fingerprint == PackedText(write('whole.jsonl', [text]), seq_len).fingerprint


@pytest.mark.parametrize('append_eos', [False, True])
def test_long_documents_get_the_tokens_of_the_whole_text(write, bpe_file, monkeypatch, append_eos):
    monkeypatch.setattr(pieces, 'PIECE_LENGTH', 1000)
    documents = ['short', Path(json.decoder.__file__).read_text(), '猫 two']
    backend = tokenizers.Tokenizer.from_file(str(bpe_file))
    expected = [backend.encode(text, add_special_tokens=False).ids + [1] * append_eos for text in documents]
    rows = PackedText(write('a.jsonl', documents), 64, bpe_file, append_eos=append_eos)
    assert tokens_of(rows) == [token for ids in expected for token in ids]
    assert rows.vocab_size == backend.get_vocab_size()


def test_ids_beyond_16_bits(write, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 0, 'b': 65_536}, 'a'))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    rows = PackedText(write('a.txt', 'b a b'), 2, write('words.json', backend.to_str()))
    assert (tokens_of(rows), rows.vocab_size) == ([65_536, 0, 65_536], 65_537)


def test_the_fingerprint_follows_the_rows(write, bpe_file):
    a, b = write('a.txt', 'one\n'), write('b.txt', 'two\n')
    fingerprint = PackedText([a, b], 4).fingerprint
    assert PackedText(write('c.gz', gzip.compress(b'one\r\n\r\ntwo')), 4).fingerprint == fingerprint
    others = [
        PackedText([b, a], 4),
        PackedText([a, b], 5),
        PackedText([a, b], 4, bpe_file),
        PackedText([a, write('d.txt', 'twp\n')], 4),
        PackedText([write('e.jsonl', ['\0']), a, b], 4),
    ]
    assert len({fingerprint, *(rows.fingerprint for rows in others)}) == 6


def test_a_pickle_holds_neither_tokens_nor_tokenizer(write, bpe_file):
    rows = PackedText(write('a.txt', 'some words\n' * 2000), 512, bpe_file)
    expected = tokens_of(rows)
    assert len(pickle.dumps(rows)) < 1000
    copy = pickle.loads(pickle.dumps(rows))
    assert tokens_of(copy) == expected
    assert copy.tokenizer.decode(expected) == 'some words\n' * 2000


def test_text_key(write, text_of):
    path = write('a.jsonl', '{"text": "one", "body": "two"}')
    assert [text_of(PackedText(path, 4, text_key=key)) for key in ('text', 'body')] == ['one', 'two']


@pytest.mark.parametrize(
    ('content', 'options', 'key'),
    [
        ('\n \n', {}, 'files'),
        (b'\xff', {}, 'files'),
        ('abc', dict(files=3), 'files'),
        ('abc', dict(seq_len=1), 'seq_len'),
        ('abc', dict(tokenizer='./absent'), 'tokenizer'),
        ('abc', dict(append_eos=True), 'append_eos'),
        ('abc', dict(text_key='body'), 'text_key'),
    ],
)
def test_a_mistake_names_its_key(write, content, options, key):
    config = dict(type='PackedText', files=str(write('a.txt', content)), seq_len=4) | options
    with pytest.raises(ConfigError) as caught:
        DATASETS.build(config, 'train_data.dataset')
    assert caught.value.key == f'train_data.dataset.{key}'


def test_an_empty_file_is_pointed_out(write, caplog):
    PackedText([write('a.txt', 'abc'), write('b.txt', '')], 4)
    assert 'No text in 1 of 2 files' in caplog.text
    assert 'b.txt' in caplog.text


def test_wikitext(shared, text_of):
    path = shared / 'data/wikitext-2/valid.txt'
    with path.open(encoding='utf-8') as lines:
        assert text_of(PackedText(path, 4096)) == ''.join(line for line in lines if line.strip())
