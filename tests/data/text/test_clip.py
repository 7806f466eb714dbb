import gzip
import json
import pickle

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from imoe.data import load_tokenizer, read_class_names
from imoe.data.text import Tokenizer
from imoe.errors import UserError

MERGES = [('c', 'a'), ('ca', 't</w>'), ('t', 'a'), ("'", 's</w>'), ('Ã', '©')]
TEXT = '#version: 0.2\n' + ''.join(f'{left} {right}\n' for left, right in MERGES)


@pytest.fixture(scope='module')
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp('clip') / 'merges.txt.gz'
    path.write_bytes(gzip.compress(TEXT.encode()))
    return load_tokenizer(path)


@pytest.fixture(scope='module')
def oracle():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(f'{symbol}</w>' for symbol in alphabet), *map(''.join, MERGES)]
    vocabulary = {token: index for index, token in enumerate([*tokens, '<|startoftext|>', '<|endoftext|>'])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=MERGES)


@pytest.fixture(scope='module')
def real(shared):
    return load_tokenizer(shared / 'data/clip-bpe/bpe_simple_vocab_16e6.txt.gz')


@pytest.mark.golden
def test_the_original_ids(real, golden_dir):
    cases = json.loads((golden_dir / 'uni_perceiver_data.json').read_text(encoding='utf-8'))['tokenizer']
    assert [real.encode(case['text']) for case in cases] == [case['ids'] for case in cases]
    assert (real.vocab_size, real.bos_id, real.eos_id, real.token_id('<|spe|>')) == (
        49411,
        49406,
        49407,
        49410,
    )


def test_pickled_kinetics_names_give_their_ids_again(real, shared, tmp_path):
    names = read_class_names(shared / 'data/video/label_map_k400.txt')
    ids = [real.encode(f'{name} <|endoftext|>') for name in names]
    (tmp_path / 'k400.pkl').write_bytes(pickle.dumps({'data': list(map(torch.tensor, ids))}))
    found = read_class_names(tmp_path / 'k400.pkl', real)
    assert [[*real.encode(name), real.eos_id] for name in found] == ids
    assert (len(found), found[1]) == (400, 'air drumming')


@given(text=st.lists(st.sampled_from([*"cAt é12,.'s\n(🙂", 'cat']), max_size=20).map(''.join))
def test_any_text_is_cut_as_transformers_cuts_it(small, oracle, text):
    assert small.encode(text) == oracle.encode(text, add_special_tokens=False)


def test_every_source_gives_the_same_tokenizer(small, oracle, tmp_path):
    (tmp_path / 'merges.txt').write_bytes(TEXT.replace('\n', '\r\n').encode())
    oracle.save_pretrained(tmp_path / 'hub')
    small.save(tmp_path / 'saved')
    others = [load_tokenizer(tmp_path / name) for name in ('merges.txt', 'hub', 'saved')]
    for other in [*others, Tokenizer.from_text(small.to_text())]:
        assert other.encode('CafÃ© &amp;amp; cat <|spe|>') == [*small.encode('café & cat'), 521]
        assert (other.bos_id, other.eos_id, other.vocab_size) == (517, 518, 522)


def test_the_byte_tokenizer_is_stored_as_text_too():
    assert Tokenizer.from_text(load_tokenizer('bytes').to_text()).encode('Café ') == list('Café '.encode())


def test_another_text_file_is_refused(tmp_path):
    (tmp_path / 'names.txt').write_text('sea lion\nair drumming\n')
    with pytest.raises(UserError, match=r"names\.txt is not CLIP's merges file"):
        load_tokenizer(tmp_path / 'names.txt')
