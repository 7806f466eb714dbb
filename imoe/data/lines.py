"""The lines of a list or a table, however an editor or a spreadsheet saved it."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator

from imoe.errors import UserError
from imoe.storage import read_bytes

DELIMITERS = '\t;,|'
BLANK = DELIMITERS + ' "\xa0\x1a\ufeff'

_BLOCK = 1 << 16
_MARKS = {codecs.BOM_UTF32_LE: 'utf-32', codecs.BOM_UTF16_LE: 'utf-16', codecs.BOM_UTF16_BE: 'utf-16'}


def read_lines(path: str | os.PathLike) -> list[str]:
    """The lines of a text file in UTF-8, or in UTF-16 with its mark, with any line ending, gzipped or not."""
    return _read_text(path).split('\n')


def iterate_lines(path: str | os.PathLike) -> Iterator[str]:
    """The same lines, a few at a time. All at once they take several times the memory of their text."""
    text, start = _read_text(path), 0
    while (end := text.find('\n', start + _BLOCK)) >= 0:
        yield from text[start:end].split('\n')
        start = end + 1
    yield from text[start:].split('\n')


def _read_text(path: str | os.PathLike) -> str:
    try:
        data = read_bytes(path)
        data = gzip.decompress(data) if data.startswith(b'\x1f\x8b') else data
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f'{path} is a truncated or damaged gzip file: {error}.') from None
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from None
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), 'utf-8-sig')
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b'\n', 0, error.start) + 1
        raise UserError(f'{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.') from None
    if '\0' in text:
        line = text.count('\n', 0, text.index('\0')) + 1
        raise UserError(f'{path}, line {line}: found a zero byte. Save the file as UTF-8 text.')
    return text.replace('\r\r\n', '\n').replace('\r\n', '\n').replace('\r', '\n')
