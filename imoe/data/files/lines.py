"""The lines of a text file, however an editor or a spreadsheet saved it.

A file may be gzipped, have any line ends, and be in UTF-8, or in UTF-16 or UTF-32 with its mark.
"""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from imoe.errors import UserError
from imoe.storage import Location, read_bytes

DELIMITERS = '\t;,|'
BLANK = DELIMITERS + ' "\xa0\x1a\ufeff'

_BLOCK = 1 << 16
_UNDECODABLE = '\udc80'
_SIGNS_OF_BINARY = {_UNDECODABLE: 'not UTF-8', '\0': 'holds a NUL character'}
_ENCODINGS = {  # UTF-32 comes first, because its mark starts like that of UTF-16.
    codecs.BOM_UTF32_LE: 'utf-32',
    codecs.BOM_UTF32_BE: 'utf-32',
    codecs.BOM_UTF16_LE: 'utf-16',
    codecs.BOM_UTF16_BE: 'utf-16',
}
codecs.register_error('imoe.mark', lambda error: (_UNDECODABLE, getattr(error, 'end', 0)))


def read_text(path: Location) -> str:
    """All of a file, which may be a URL, with Unix line ends."""
    with _explained(path), _decode(io.BufferedReader(io.BytesIO(read_bytes(path))), newline='') as stream:
        text = stream.read().removeprefix('\ufeff')
    text = text.replace('\r\r\n', '\n').replace('\r\n', '\n').replace('\r', '\n')
    check_text(text, path, 1)
    return text


def read_lines(path: Location) -> list[str]:
    return read_text(path).split('\n')


def iterate_lines(path: Location) -> Iterator[str]:
    """The same lines, a few at a time. All at once they take several times the memory of their text."""
    text, start = read_text(path), 0
    while (end := text.find('\n', start + _BLOCK)) >= 0:
        yield from text[start:end].split('\n')
        start = end + 1
    yield from text[start:].split('\n')


def stream_lines(path: Path) -> Iterator[str]:
    """The lines of a local file of any size, each with its line end."""
    with open_text(path) as (_, stream):
        yield from checked_lines(stream, path)


@contextmanager
def open_text(path: Path) -> Iterator[tuple[io.BufferedReader, TextIO]]:
    """A local file, and its text. Bad bytes are only marked, for ``check_text`` to report with their line."""
    with _explained(path), path.open('rb') as file, _decode(file) as stream:
        yield file, stream


def checked_lines(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(stream, 1):
        if _UNDECODABLE in line or '\0' in line:  # A call for each line would cost more than reading it.
            check_text(line, path, number)
        yield line.lstrip('\ufeff')


def check_text(text: str, path: Location, first_line: int) -> None:
    for sign, problem in _SIGNS_OF_BINARY.items():
        if (place := text.find(sign)) >= 0:
            line = first_line + text.count('\n', 0, place)
            raise UserError(f'{path}, line {line}: {problem}. Save the file as UTF-8 text, plain or gzipped.')


@contextmanager
def _explained(path: Location) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f'{path} is a truncated or damaged gzip file: {error}.') from None
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from None


def _decode(file: io.BufferedReader, newline: str | None = None) -> TextIO:
    binary: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b'\x1f\x8b') else file
    start = binary.peek(4)
    encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), 'utf-8')
    return io.TextIOWrapper(binary, encoding, errors='imoe.mark', newline=newline)
