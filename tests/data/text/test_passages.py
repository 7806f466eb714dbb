import gzip
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.data import Loader, Passages
from imoe.data.text import passages
from imoe.errors import ConfigError

documents = st.lists(st.text('aé \n\n', max_size=20), min_size=1, max_size=3)


@given(documents.filter(lambda texts: ''.join(texts).strip()), st.integers(1, 9))
def test_equals_a_plain_loop(tmp_path_factory, texts, words):
    folder = tmp_path_factory.mktemp('corpus')
    for number, text in enumerate(texts):
        (folder / f'{number}.txt').write_bytes(text.encode())
    lines = [line.strip() for text in texts for line in text.split('\n') if line.strip()]
    expected = []
    for start in range(len(lines)):
        text = lines[start]
        while len(text.split()) < words:
            start += 1
            text += ' ' + lines[start % len(lines)]
        expected.append(text)
    with mock.patch.object(passages, '_LINES_AT_ONCE', 2):
        assert [sample['texts'] for sample in Passages(folder, words)] == expected


def test_signs_and_digits_are_words_and_the_end_mark_is_not(write):
    path = write('a.txt', "It's 42!\nnext\n")
    assert Passages(path, 5)[0]['texts'] == "It's 42!"
    assert Passages(path, 6, append_eos=True)[0]['texts'] == "It's 42! <|endoftext|> next <|endoftext|>"


def test_any_source_gives_the_same(write):
    sources = [
        write('a.gz', gzip.compress('one\r\n\r\ntwo'.encode('utf-16'))),
        write('a.jsonl', ['one', 'two']),
    ]
    first, second = (Passages(source, 2) for source in sources)
    assert [s['texts'] for s in first] == [s['texts'] for s in second] == ['one two', 'two one']
    assert first.fingerprint == second.fingerprint != Passages(sources[0], 3).fingerprint


def test_a_batch_follows_from_its_position(write):
    loader = Loader(Passages(write('a.txt', 'one\ntwo\n'), 1), 2, by_epoch=False, shuffle=False)
    first, second = (batches[0].data for batches, *_ in loader.updates(0, 2))
    (resumed,) = (batches[0].data for batches, *_ in loader.updates(2, 1))
    assert first['texts'] == second['texts'] == ['one', 'two']
    assert len({*first['seeds'].tolist(), *second['seeds'].tolist()}) == 4
    assert torch.equal(resumed['seeds'], second['seeds'])


def test_mistakes(write):
    with pytest.raises(ConfigError, match='files: found no text'):
        Passages(write('a.txt', '\n \n'))
    with pytest.raises(ConfigError, match='text_key'):
        Passages(write('b.txt', 'one'), text_key='body')
