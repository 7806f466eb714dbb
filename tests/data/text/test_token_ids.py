"""Token ids and stored definitions are the same with every release of ``tokenizers``.

tools/check_install.sh runs this file alone, with the newest release, so it uses no other test code.
"""

import hashlib
import json
import pickle

import pytest

from imoe.data.text import load_tokenizer
from imoe.data.text.fairseq_file import Dictionary

MERGES = "#version: 0.2\nc a\nca t</w>\nt a\n' s</w>\nÃ ©\n"


@pytest.fixture
def clip(tmp_path):
    (tmp_path / 'merges.txt').write_text(MERGES, encoding='utf-8')
    return load_tokenizer(tmp_path / 'merges.txt')


@pytest.fixture
def words(tmp_path):
    (tmp_path / 'dict.txt').write_text('the 9\ncafé 5\nthe 2 #fairseq:overwrite\n', encoding='utf-8')
    return Dictionary(tmp_path / 'dict.txt').word_tokenizer()


@pytest.fixture
def llama(tmp_path):
    """SentencePiece with byte fallback, saved with settings that must not reach a corpus."""
    tokens = ['<unk>', '<s>', '</s>', *(f'<0x{byte:02X}>' for byte in range(256)), '▁', 'a', 'b', '▁a', '▁ab']
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    spaces = dict(type='Replace', pattern=dict(String='▁'), content=' ')
    first_space = dict(type='Strip', content=' ', start=1, stop=0)
    padding = dict(direction='Right', pad_to_multiple_of=None, pad_id=0, pad_type_id=0, pad_token='<unk>')
    definition = dict(
        version='1.0',
        truncation=dict(direction='Right', max_length=2, strategy='LongestFirst', stride=0),
        padding=dict(strategy=dict(Fixed=32), **padding),
        added_tokens=[dict(id=index, content=token, **flags) for index, token in enumerate(tokens[:3])],
        pre_tokenizer=dict(type='Metaspace', replacement='▁', prepend_scheme='first', split=False),
        decoder=dict(
            type='Sequence', decoders=[spaces, dict(type='ByteFallback'), dict(type='Fuse'), first_space]
        ),
        model=dict(
            type='BPE',
            dropout=0.99,
            unk_token='<unk>',
            byte_fallback=True,
            vocab={token: index for index, token in enumerate(tokens)},
            merges=[['▁', 'a'], ['▁a', 'b']],
        ),
    )
    (tmp_path / 'tokenizer.json').write_text(json.dumps(definition))
    return load_tokenizer(tmp_path)


@pytest.fixture
def raw():
    return load_tokenizer('bytes')


@pytest.mark.parametrize(
    ('kind', 'text', 'ids', 'decoded', 'sizes'),
    [
        ('raw', 'a é\0', [97, 32, 195, 169, 0], 'a é\0', (256, None)),
        ('clip', "Cat's éta <|spe|>", [513, 515, 516, 83, 320, 521], "cat 's éta <|spe|>", (522, 518)),
        ('words', 'the  café dog', [6, 5, 3], 'the café <unk>', (7, 2)),
        ('llama', 'ab aé</s>', [263, 262, 198, 172, 2], 'ab aé</s>', (264, 2)),
    ],
)
def test_ids_and_text(request, kind, text, ids, decoded, sizes):
    loaded = request.getfixturevalue(kind)
    for tokenizer in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert tokenizer.encode(text) == ids
        assert [row.tolist() for row in tokenizer._encode_many([text, ''])] == [ids, []]
        assert tokenizer.decode([*ids, 9999]) == decoded
        assert (tokenizer.vocab_size, tokenizer.eos_id) == sizes


@pytest.mark.parametrize(
    ('kind', 'digest'),
    [('raw', 'a392c4a454514617'), ('clip', '321bc064561e4106'), ('words', '4aa87e2fe0e7f72c')],
)
def test_definitions_are_those_that_released_token_caches_were_made_with(request, tmp_path, kind, digest):
    request.getfixturevalue(kind).save(tmp_path / 'saved')
    assert hashlib.sha256((tmp_path / 'saved/tokenizer.json').read_bytes()).hexdigest().startswith(digest)
