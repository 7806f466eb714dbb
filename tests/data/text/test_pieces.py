import gzip
import re
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imoe.data.text.pieces import read_pieces
from imoe.errors import UserError

SAVED_AS = {
    'bom': lambda text: text.encode('utf-8-sig'),
    'bom on each line': lambda text: text.replace('\n', '\n\ufeff').encode('utf-8-sig'),
    'crlf': lambda text: text.replace('\n', '\r\n').encode(),
    'cr': lambda text: text.replace('\n', '\r').encode(),
    'blank lines': lambda text: ('\n \n' + text.replace('\n', '\n\n\t\n')).encode(),
    'no last line end': lambda text: text[:-1].encode(),
    'utf-16': lambda text: text.encode('utf-16'),
    'utf-32': lambda text: text.encode('utf-32'),
    'gzip': lambda text: gzip.compress(text.encode('utf-8-sig')),
    'joined gzip': lambda text: gzip.compress(text[:5].encode()) + gzip.compress(text[5:].encode()),
}


def pieces(path):
    return [(piece.text, piece.ends_document) for piece in read_pieces(path, 'text')]


@pytest.mark.parametrize('form', SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(write, form):
    plain = '  café \n\tb\u2028c\n'
    assert pieces(write('a.txt', SAVED_AS[form](plain))) == [(plain, True)]
    lines = '{"text": "é\\n\\n\u2028"}\n{"text": ""}\n{"id": 1, "text": "b"}\n'
    assert pieces(write('a.JSONL.gz', SAVED_AS[form](lines))) == [('é\n\n\u2028', True), ('b', True)]


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=st.text('aé  \t\n\n\r', max_size=60), length=st.integers(1, 12))
def test_pieces_are_the_lines_that_are_not_blank(write, text, length):
    clean = ''.join(f'{line}\n' for line in re.split('\r\n|\r|\n', text) if line.strip())
    with (
        mock.patch('imoe.data.text.pieces.PIECE_LENGTH', length),
        mock.patch('imoe.storage.reading.BLOCK_LENGTH', length),
    ):
        found = pieces(write('a.txt', text))
        assert found == pieces(write('clean.txt', clean))
    assert ''.join(piece for piece, _ in found) == clean
    assert all(0 < len(piece) <= length for piece, _ in found)
    assert [last for _, last in found] == [index == len(found) - 1 for index in range(len(found))]


@pytest.mark.parametrize(
    ('line', 'problem'),
    [
        (b'{"text": "a"', 'not valid JSON'),
        (b'{"a":' * 100_000, 'not valid JSON'),
        (b'[', 'found a JSON array'),
        (b'{"text": "a"}{"text": "b"}', 'Expected one object to a line'),
        (b'"a"', 'Expected one object to a line'),
        (b'{"Text": "a"}', "no field 'text'.*Did you mean 'Text'"),
        (b'{"text": null}', 'holds null, expected a string'),
        (b'{"text": "\\ud83d"}', 'half of a character'),
    ],
    ids=range(8),
)
def test_a_bad_json_line_is_named(write, line, problem):
    with pytest.raises(UserError, match=rf'a\.jsonl, line 3: .*{problem}'):
        pieces(write('a.jsonl', b'{"text": "a"}\r\n\r\n' + line))


@pytest.mark.parametrize(
    ('bad', 'problem'), [(b'caf\xe9', r'is not UTF-8: .*caf\\xe9'), (b'a\0b', 'holds a NUL')]
)
def test_bad_bytes_far_into_a_file_are_named(write, bad, problem):
    with pytest.raises(UserError, match=rf'a\.txt {problem}'):
        pieces(write('a.txt', b'good\r\n\r\n' * 20_000 + bad + b'\n'))


@pytest.mark.parametrize('damage', [lambda data: data[:-9], lambda data: data[:20] + b'xx' + data[22:]])
def test_a_damaged_gzip_file_is_named(write, damage):
    with pytest.raises(UserError, match=r'a\.txt\.gz'):
        pieces(write('a.txt.gz', damage(gzip.compress(str(list(range(999))).encode()))))
