import random

import pytest

from imoe.data.files import lines
from imoe.data.files.records import read_json
from imoe.errors import UserError


@pytest.mark.parametrize('block', [1, 3, 1 << 16])
def test_lines_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(lines, 'BLOCK_LENGTH', block)
    draw, path = random.Random(0), tmp_path / 'list.txt'
    for _ in range(50):
        written = [''.join(draw.choices('aé \f', k=draw.randrange(5))) for _ in range(draw.randint(1, 9))]
        path.write_bytes(draw.choice(['\n', '\r\n', '\r']).join(written).encode())
        assert list(lines.iterate_lines(path)) == lines.read_lines(path) == written


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16-le', 'utf-16-be', 'utf-32-le', 'utf-32-be'])
def test_a_mark_tells_the_encoding(tmp_path, encoding):
    (path := tmp_path / 'list.txt').write_bytes('\ufeffé\r\nb'.encode(encoding))
    assert lines.read_lines(path) == ['é', 'b'] and list(lines.stream_lines(path)) == ['é', 'b']


@pytest.mark.parametrize('end', [b'\n', b'\r\n', b'\r'])
def test_a_bad_byte_is_named(tmp_path, end):
    (path := tmp_path / 'list.txt').write_bytes(end.join([b'a', b'b', b'caf\xe9']))
    with pytest.raises(UserError, match=r"list\.txt is not UTF-8: found b'\\xe9'"):
        lines.read_lines(path)


@pytest.mark.parametrize('text', ['{', '[' * 100_000], ids=['cut short', 'too deep'])
def test_a_bad_document_is_named(tmp_path, text):
    (path := tmp_path / 'a.json').write_text(text)
    with pytest.raises(UserError, match=r'a\.json.*this is not JSON'):
        read_json(path)
