import random

import pytest

from imoe.data.files.records import read_json
from imoe.errors import UserError
from imoe.storage import reading
from imoe.storage.reading import read_text


@pytest.mark.parametrize('length', [1, 2, 3, 1 << 16])
def test_lines_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, length):
    monkeypatch.setattr(reading, 'BLOCK_LENGTH', length)
    draw = random.Random(0)
    for _ in range(50):
        written = [''.join(draw.choices('aé \f', k=draw.randrange(5))) for _ in range(draw.randint(1, 9))]
        text = draw.choice(['\n', '\n\ufeff']).join(written)
        (path := tmp_path / 'list.txt').write_bytes(text.encode())
        with reading.open_file(path) as file:
            assert list(reading.text_lines(file, path)) == written


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16-le', 'utf-16-be', 'utf-32-le', 'utf-32-be'])
def test_a_mark_tells_the_encoding(tmp_path, encoding):
    (path := tmp_path / 'list.txt').write_bytes('\ufeffé\r\nb\r\r\nc\rd'.encode(encoding))
    assert read_text(path) == 'é\nb\nc\nd'


def test_a_repeated_key_of_a_document_is_named(tmp_path):
    (path := tmp_path / 'a.json').write_text('{"a": {"0": "cat", "0": "cat"}}')
    assert read_json(path) == {'a': {'0': 'cat'}}
    path.write_text('{"a": {"0": "cat", "1": "cow", "0": "dog"}}')
    with pytest.raises(UserError, match=r"a\.json.*the key '0' is repeated, with 'cat' and 'dog'"):
        read_json(path)


@pytest.mark.parametrize('text', ['{', '[' * 100_000], ids=['cut short', 'too deep'])
def test_a_bad_document_is_named(tmp_path, text):
    (path := tmp_path / 'a.json').write_text(text)
    with pytest.raises(UserError, match=r'a\.json.*this is not JSON'):
        read_json(path)
