import json

import huggingface_hub
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from imoe.data.text import load_tokenizer
from imoe.errors import UserError

BYTES = load_tokenizer('bytes')
TEXT = 'def décode(s) :\n\treturn "猫" , s\0'


@given(st.text())
@example(''.join(map(chr, range(300))))
def test_bytes_are_utf8(text):
    assert BYTES.encode(text) == list(text.encode())
    assert BYTES.decode(text.encode()) == text


def test_bytes_decode_whatever_a_model_gives():
    assert (BYTES.vocab_size, BYTES.eos_id) == (256, None)
    assert BYTES.decode([97, 255, 300, 98]) == 'a\ufffdb'


def test_saved_settings_do_not_alter_a_corpus(bpe_file, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(bpe_file))
    expected = backend.encode(TEXT, add_special_tokens=False).ids
    backend.enable_truncation(3)
    backend.enable_padding(length=99)
    backend.model.dropout = 0.9
    backend.save(str(tmp_path / 'tokenizer.json'))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(TEXT) == expected
    assert tokenizer.decode(expected) == TEXT
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (backend.get_vocab_size(), 1)


@pytest.mark.parametrize('eos', ['<s>', {'content': '<s>'}])
def test_a_hub_name_brings_its_settings(bpe_file, write, monkeypatch, eos):
    contents = {
        'tokenizer.json': bpe_file.read_bytes(),
        'tokenizer_config.json': json.dumps({'eos_token': eos}),
    }
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', lambda repo, name: write(name, contents[name]))
    assert load_tokenizer('someone/model').eos_id == 0


@pytest.mark.parametrize('kind', ['bytes', 'bpe'])
def test_imoe_and_transformers_load_what_is_saved(kind, bpe_file, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = BYTES if kind == 'bytes' else load_tokenizer(bpe_file)
    tokenizer.save(tmp_path)
    (tmp_path / 'config.json').write_text('{"model_type": "mixtral"}')
    ids = tokenizer.encode(TEXT)
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(TEXT) == theirs.encode(TEXT, add_special_tokens=False) == ids
    assert ours.decode(ids) == theirs.decode(ids) == TEXT
    assert ours.vocab_size == len(theirs) == tokenizer.vocab_size
    assert ours.eos_id == theirs.eos_token_id == tokenizer.eos_id


def test_mistakes(write, tmp_path, monkeypatch):
    def offline(repo, name):
        raise ConnectionError('no network')

    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', offline)
    for name, problem in [
        (write('vocab.json', '{"a": 0}'), r'vocab\.json is not a tokenizer'),
        (tmp_path, r'holds no tokenizer\.json'),
        ('absent/tokenizer.json', r'no such file\.$'),
        ('byte', "expected 'bytes'.*no network"),
    ]:
        with pytest.raises(UserError, match=problem):
            load_tokenizer(name)


def test_the_home_of_an_unknown_user_is_a_missing_file():
    with pytest.raises(UserError, match='There is no such file'):
        load_tokenizer('~nobody-of-that-name/tokenizer.json')
