"""Read the documents of one file, in pieces of bounded size.

A file of plain text is one document; JSON lines hold one to a line. How a file was saved (compression,
byte-order mark, line ends, blank lines) has no effect on the pieces.
"""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from imoe.errors import UserError, suggest

JSON_SUFFIXES = ('.jsonl', '.ndjson', '.json')

# A tokenizer needs some hundred bytes per character while it works, so it never gets more than this.
PIECE_LENGTH = 1 << 16

_DECODER = json.JSONDecoder(strict=False)  # json.loads would build one for each line.
_BLANK_LINES = re.compile(r'\n\s*\n')
_LAST_WORD_GAP = re.compile(r'.*\w(?= \w)', re.DOTALL)
_UNDECODABLE = '\udc80'
_SIGNS_OF_BINARY = {_UNDECODABLE: 'not UTF-8', '\0': 'holds a NUL character'}
_SURROGATE = re.compile('[\ud800-\udfff]')
_ENCODINGS = {  # UTF-32 comes first, because its mark starts like that of UTF-16.
    codecs.BOM_UTF32_LE: 'utf-32',
    codecs.BOM_UTF32_BE: 'utf-32',
    codecs.BOM_UTF16_LE: 'utf-16',
    codecs.BOM_UTF16_BE: 'utf-16',
}
codecs.register_error('imoe.mark', lambda error: (_UNDECODABLE, getattr(error, 'end', 0)))


class Piece(NamedTuple):
    """Part of a document, and how many bytes of the file have been read so far."""

    text: str
    ends_document: bool
    position: int


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: ``.json`` for ``a.JSON.gz``."""
    return Path(path.name.lower().removesuffix('.gz')).suffix


def is_json_lines(path: Path) -> bool:
    return suffix_of(path) in JSON_SUFFIXES


def read_pieces(path: Path, text_key: str, by_line: bool = False) -> Iterator[Piece]:
    """The text of ``path``. Empty documents are left out; a bad line raises ``UserError``.

    Args:
        by_line: Give each line, stripped, as if it were a document, and an empty one after each paragraph.
    """
    with _opened(path) as (file, stream):
        documents: Iterable[Iterable[str]]
        if is_json_lines(path):
            texts = _json_texts(stream, path, text_key)
            documents = (text.split('\n') if by_line else [text] for text in texts)
        else:
            documents = [_plain_lines(stream, path) if by_line else _plain_blocks(stream, path)]
        for parts in documents:
            for text, is_last in _cut_lines(parts) if by_line else _cut(parts):
                yield Piece(text, is_last, file.tell())


def stream_lines(path: Path) -> Iterator[str]:
    """All lines of a file of any size, each with its line end."""
    with _opened(path) as (_, stream):
        yield from _plain_lines(stream, path)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[io.BufferedReader, TextIO]]:
    try:
        with path.open('rb') as file, _decode(file) as stream:
            yield file, stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f'{path} is a truncated or damaged gzip file: {error}.') from None
    except OSError as error:
        raise UserError(f'cannot read {path}: {error.strerror}.') from None


def _decode(file: io.BufferedReader) -> TextIO:
    """The file as text with Unix line ends. Bad bytes are marked, to be reported with their line."""
    binary: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b'\x1f\x8b') else file
    start = binary.peek(4)
    encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), 'utf-8')
    return io.TextIOWrapper(binary, encoding, errors='imoe.mark')


def _check_text(text: str, path: Path, first_line: int) -> None:
    for sign, problem in _SIGNS_OF_BINARY.items():
        if (place := text.find(sign)) >= 0:
            line = first_line + text.count('\n', 0, place)
            raise UserError(
                f'{path}, line {line}: {problem}. Expected UTF-8 text, either gzipped or not compressed.'
            )


def _plain_blocks(stream: TextIO, path: Path) -> Iterator[str]:
    """The lines that are not blank, each with its line end. Read by the block: a line may be huge."""
    line, started = 1, False
    # White space waits here until it is known whether its line is blank. The made-up line end
    # lets blank lines at the top match like any others.
    pending = '\n'
    while block := stream.read(PIECE_LENGTH):
        _check_text(block, path, line)
        line += block.count('\n')
        # Files that were joined together have byte-order marks further down too.
        text = _BLANK_LINES.sub('\n', (pending + block).replace('\n\ufeff', '\n'))
        body = text.rstrip()
        pending = text[len(body) :]
        if body:
            yield body if started else body[1:]
            started = True
    if started:
        yield pending.partition('\n')[0] + '\n'


def _plain_lines(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(stream, 1):
        if _UNDECODABLE in line or '\0' in line:  # A call for each line would cost more than reading it.
            _check_text(line, path, number)
        yield line.lstrip('\ufeff')


def _json_texts(stream: TextIO, path: Path, text_key: str) -> Iterator[str]:
    for number, line in enumerate(stream, 1):
        if not (line := line.lstrip('\ufeff').strip()):
            continue
        _check_text(line, path, number)
        try:
            text = _parse(line, text_key)
        except UserError as error:
            raise UserError(f'{path}, line {number}: {error}') from None
        yield text


def parse_object(line: str, text_key: str) -> dict[str, Any]:
    """One JSON line. ``text_key`` serves as the example in messages."""
    expected = f'Expected one object to a line, such as {{"{text_key}": "..."}}.'
    if line.startswith('['):
        raise UserError(f"found a JSON array. {expected} jq -c '.[]' converts an array.")
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f'not valid JSON ({getattr(error, "msg", error)}). {expected}') from None
    if not isinstance(record, dict):
        raise UserError(f'found {line:.40}. {expected}')
    return record


def _parse(line: str, text_key: str) -> str:
    record = parse_object(line, text_key)
    if text_key not in record:
        raise UserError(f'no field {text_key!r}; text_key selects another. {suggest(text_key, record)}')
    text = record[text_key]
    if not isinstance(text, str):
        raise UserError(f'field {text_key!r} holds {json.dumps(text):.40}, expected a string.')
    return check_characters(text, text_key)


def check_characters(text: str, text_key: str) -> str:
    """Refuse what JSON can spell but no tokenizer takes."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise UserError(f'field {text_key!r} holds {half.group()!a}, which is half of a character.')
    return text


def _cut_lines(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    for filled, paragraph in itertools.groupby(map(str.strip, lines), bool):
        if filled:
            for line in paragraph:
                yield from _cut([line])
            yield '', True


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Cut one document into pieces, and flag the last.

    Cuts fall just before the space between two words, where the usual tokenizers split anyway. They depend on
    the text alone, not on the blocks that it came in.
    """
    text = ''
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PIECE_LENGTH:
            limit = start + PIECE_LENGTH
            gap = _LAST_WORD_GAP.match(text, start, limit)
            stop = gap.end() if gap else text.rfind('\n', start, limit) + 1 or limit
            yield text[start:stop], False
            start = stop
        text = text[start:]
    if text:
        yield text, True
