import json

import pytest
import tokenizers

from imoe.data import LabelledText, TextBlocks, load_tokenizer
from imoe.data.text.vocabulary import EncoderVocabulary
from imoe.errors import ConfigError


def specials(vocabulary):
    return vocabulary.bos_id, vocabulary.pad_id, vocabulary.eos_id, vocabulary.vocab_size


@pytest.fixture
def tokenizer_with(write):
    """A tokenizer of these special tokens, followed by two words."""

    def make(special, **settings):
        vocabulary = {token: index for index, token in enumerate([*special, 'a', 'b'])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token='a'))
        backend.add_special_tokens(special)
        write('tokenizer/tokenizer_config.json', json.dumps(settings))
        return write('tokenizer/tokenizer.json', backend.to_str())

    return make


def test_bytes_get_three_more_ids():
    assert specials(EncoderVocabulary()) == specials(EncoderVocabulary('bytes')) == (256, 257, 258, 259)


@pytest.mark.parametrize(
    ('special', 'settings', 'expected'),
    [
        (['<s>', '<pad>', '</s>', '<unk>'], {}, (0, 1, 2, 6)),
        (['[PAD]', '[UNK]', '[CLS]', '[SEP]'], {}, (2, 0, 3, 6)),
        (['<|endoftext|>'], {}, (3, 4, 0, 5)),
        (['<s>', '</s>'], dict(pad_token='</s>'), (0, 4, 1, 5)),
        (['<s>', '</s>', '_'], dict(pad_token=dict(content='_')), (0, 2, 1, 5)),
    ],
)
def test_a_tokenizers_own_special_tokens_are_used(tokenizer_with, special, settings, expected):
    assert specials(EncoderVocabulary(tokenizer_with(special, **settings))) == expected


def test_symbols_of_a_dictionary(write):
    path = write('dict.txt', '\ufeffa 9\r\nb c 8\r\n#1 7\r\na 1 #fairseq:overwrite\r\n\r\n')
    words = EncoderVocabulary(dictionary=path)
    assert specials(words) == (0, 1, 2, 9)
    assert words.tokenizer.encode('a  #1\tz') == [7, 6, 3]
    assert words.tokenizer.token_id('b c') == 5
    assert EncoderVocabulary(dictionary=write('masked.txt', 'a 9\n<mask> 0\n')).vocab_size == 6


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ('a 9\nb\n', 'line 2: .*a symbol, a space and a count'),
        ('a 9\nb many\n', 'line 2'),
        ('a 9\na 8\n', "line 2: 'a' already has the id 4"),
        ('<unk> 9\n', 'line 1'),
        ('', 'no symbols'),
    ],
)
def test_bad_dictionaries(write, content, message):
    with pytest.raises(ConfigError, match=f'dictionary: .*dict.txt.*{message}'):
        EncoderVocabulary(dictionary=write('dict.txt', content))


def test_fine_tuning_sees_the_ids_of_a_corpus_that_was_encoded_for_fairseq(write, bpe_file):
    sentence = 'return the object'
    own = load_tokenizer(bpe_file).encode(sentence)
    known = sorted(set(own[1:]), reverse=True)
    dictionary = write('dict.txt', ''.join(f'{token} 1\n' for token in known) + 'madeupword0000 0\n')
    expected = [0, 3, *(4 + known.index(token) for token in own[1:]), 2]
    table = write('a.tsv', f'text\tlabel\n{sentence}\t1\n')
    for data in (
        TextBlocks(write('encoded.txt', ' '.join(map(str, own))), 99, dictionary=dictionary),
        TextBlocks(write('raw.txt', sentence), 99, bpe_file, dictionary),
        LabelledText(table, 99, bpe_file, dictionary),
    ):
        assert data[0]['input_ids'].tolist() == expected
        assert specials(data) == (0, 1, 2, len(known) + 6)
    assert data.tokenizer is None, "the tokenizer's own ids are not the model's"


def test_another_dictionary_is_not_served_from_the_cache(write):
    text = write('a.txt', 'ab')
    for content, expected in [('97 1\n98 1', [0, 4, 5, 2]), ('98 1\n97 1', [0, 5, 4, 2])]:
        assert TextBlocks(text, 9, 'bytes', write('dict.txt', content))[0]['input_ids'].tolist() == expected


def test_a_tokenizer_that_does_not_suit_the_dictionary(write, golden_dir, tokenizer_with):
    with pytest.raises(ConfigError, match=r'tokenizer: .*are words'):
        EncoderVocabulary('bytes', golden_dir / 'fairseq_bin' / 'dict.txt')
    with pytest.raises(ConfigError, match=r'tokenizer: has 256 tokens.* 50256'):
        EncoderVocabulary('bytes', write('dict.txt', '13 9\n50256 1\n'))
    with pytest.raises(ConfigError, match="dictionary: the tokenizer already gives fairseq's ids"):
        EncoderVocabulary(tokenizer_with(['<s>', '<pad>', '</s>']), write('dict.txt', '3 9\n'))
