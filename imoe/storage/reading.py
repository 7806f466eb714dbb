"""The one way to open a user's file that may be compressed, and to read it as text."""

import bz2
import functools
import gzip
import io
import json
import logging
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imoe.errors import UserError
from imoe.storage.cache import repair
from imoe.storage.files import read_bytes
from imoe.storage.paths import Location, is_url

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

logger = logging.getLogger('imoe')

BLOCK_LENGTH = 1 << 16
MOST_LINE_LENGTH = 1 << 28
MOST_EXPANSION = 100  # Real text shrinks 3 to 20 times.
FREE_EXPANSION_BYTES = 256 << 20

_NOT_TEXT = {
    rb'PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|\.spreadsheet)|\xd0\xcf\x11\xe0': (
        'an Excel or other office file. Save it as CSV or text, in UTF-8'
    ),
    rb'PK\x03\x04': 'a zip archive. Unpack it, and name the files in it',
    rb'.{257}ustar *\0': 'a tar archive. Unpack it, and name the files in it',
    rb'7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18': 'a 7z, RAR or LZ4 file. Unpack it first',
    rb'PAR1\x15': 'a Parquet file, which is read only as it is and only for corpora, tables and captions',
    rb'ARROW1\0|\xff{4}': "an Arrow file. Convert it to Parquet, or load it as 'datasets:NAME:SPLIT'",
}
_SAVE_AS = 'Save it as UTF-8 text.'
_LFS_POINTER = rb'version https://git-lfs\S+\s+oid '
_WEB_PAGE = rb'(?i)\s*(<!doctype html|<html|<\?xml[^>]*>\s*<error>)'
_DATA_SUFFIX = re.compile(r'\.(json\w*|ndjson|[ct]sv|parquet|ya?ml|tar|gz|zstd?|xz|bz2)')


@contextmanager
def open_file(path: Location, only_start: bool = False) -> Iterator[io.BufferedReader]:
    """The bytes of a local file or a URL as they are. What goes wrong in reading them names the file.

    A copy in the cache is verified first: all of it, unless the caller looks only at its start.
    """
    try:
        if not is_url(path):
            repair(path, 0, BLOCK_LENGTH if only_start else None)
        cannot_seek = is_url(path) or Path(path).is_fifo()
        with _in_memory(read_bytes(path)) if cannot_seek else open(path, 'rb') as file:
            yield file
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from None
    except MemoryError:
        raise UserError(f'{path} does not fit in memory. Split it into smaller files.') from None


@contextmanager
def decompressed(file: io.BufferedReader, name: Location) -> Iterator['io.BufferedReader[Any]']:
    """The content of an open file. Its first bytes tell gzip, zstd, xz or bzip2, whatever it is called."""
    if start_reader := match_signature(file.peek(512), _DECOMPRESSORS):
        with io.BufferedReader(_GuardedDecompressor(file, name, start_reader)) as content:
            yield content
    else:
        check_download(file, name)
        yield file


def text_blocks(
    file: io.BufferedReader, name: Location, newline: str | None = None, allow_nul: bool = False
) -> Iterator[str]:
    """The text of an open file, compressed or not, a block at a time. ``newline`` is that of ``open``."""
    with decompressed(file, name) as binary:
        if advice := match_signature(binary.peek(512), _NOT_TEXT):
            raise UserError(f'{name} is {advice}.')
        text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)), newline=newline)
        # An array of token ids would pass for UTF-16 or UTF-32 without a byte-order mark.
        is_binary = text.encoding.endswith(('-le', '-be'))
        try:
            while block := text.read(BLOCK_LENGTH):
                if is_binary or ('\0' in block and not allow_nul):
                    raise UserError(f'{name} holds a NUL byte, so it is binary or not UTF-8. {_SAVE_AS}')
                yield block
        except UnicodeDecodeError as error:
            around = error.object[max(error.start - 30, 0) : error.end + 30]
            raise UserError(f'{name} is not UTF-8: {error.reason} in {around!r}. {_SAVE_AS}') from None
        text.detach()  # Or it would close the caller's file.


def text_lines(file: io.BufferedReader, name: Location) -> Iterator[str]:
    """The lines of an open file, without line ends or the byte-order marks that joining files leaves."""
    unfinished: list[str] = []
    for block in text_blocks(file, name):
        first, *others = block.replace('\n\ufeff', '\n').split('\n')
        unfinished.append(first)
        if others:
            yield ''.join(unfinished).lstrip('\ufeff')
            unfinished = [others.pop()]
            yield from others
        elif sum(map(len, unfinished)) > MOST_LINE_LENGTH:
            raise UserError(f'{name} has a line of more than {MOST_LINE_LENGTH:,} characters, the limit.')
    yield ''.join(unfinished).lstrip('\ufeff')


def read_text(path: Location, content: bytes | None = None, allow_nul: bool = False) -> str:
    """All the text of a local file or a URL, or of ``content`` that came from there, with Unix line ends."""
    with open_file(path) if content is None else _in_memory(content) as file:
        text = ''.join(text_blocks(file, path, '', allow_nul))
        # Python's csv module ends lines in \r\r\n on Windows.
        return text.replace('\r\r\n', '\n').replace('\r\n', '\n').replace('\r', '\n')


def check_download(file: io.BufferedReader, name: Location) -> None:
    """Refuse what a failed download leaves in the place of a file."""
    start = file.peek(512)[:512]
    if re.match(_LFS_POINTER, start):
        raise UserError(f'{name} is a Git LFS pointer, without the content. Run: git lfs pull')
    if re.match(_WEB_PAGE, start):
        problem = 'is a web page, such as a failed download leaves. Check the URL, and that you have access.'
        suffix = os.path.splitext(name)[1].lower()
        if _DATA_SUFFIX.fullmatch(suffix):
            raise UserError(f'{name} {problem}')
        if suffix in ('.txt', '') and (folder := os.path.dirname(name)) not in _folders_of_pages:
            _folders_of_pages.add(folder)  # It may be a corpus of web pages, for which one warning will do.
            logger.warning(f'{name} {problem} It is read as plain text.')


_folders_of_pages: set[str] = set()


def check_expansion(content_bytes: int, file_bytes: int, name: Location) -> None:
    if content_bytes > max(FREE_EXPANSION_BYTES, MOST_EXPANSION * file_bytes):
        raise UserError(
            f'{name} expands to more than {FREE_EXPANSION_BYTES >> 20} MiB and {MOST_EXPANSION} times its '
            'size, which is the limit. If that is real data, store it without compression.'
        )


class _GuardedDecompressor(io.RawIOBase):
    """Passes on what a library decompresses, and names the file if it is damaged or a decompression bomb."""

    def __init__(self, file: io.BufferedReader, name: Location, start_reader: Callable[[Any], Any]) -> None:
        self._file, self._name = file, name
        self._start_reader = start_reader
        self._reader = start_reader(file)
        self._measured = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._reader.readinto(buffer)
            if not count and self._file.read(1):  # bz2 and lzma stop quietly at a damaged later stream.
                raise EOFError('the compressed data ends before the file does')
            if not self._measured and self._reader.tell() > MOST_EXPANSION * self._file.tell():
                self._measure()
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(f'{self._name} is a truncated or damaged compressed file: {error}.') from None
        return count

    def _measure(self) -> None:
        """Decompress the whole file in advance, which finds a bomb long before its reader would."""
        position = self._file.tell()
        self._file.seek(0)
        with self._start_reader(self._file) as reader:
            while reader.read(1 << 20):
                check_expansion(reader.tell(), self._file.tell(), self._name)
        self._file.seek(position)
        self._measured = True


_LONG_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}  # For files made with zstd --long=31.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb'\x1f\x8b': gzip.open,
    # pzstd starts with a skippable frame.
    rb'\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18': functools.partial(zstd.open, options=_LONG_WINDOW),
    rb'\xfd7zXZ\0': lzma.open,
    rb'BZh[1-9](1AY&SY|\x17rE8P\x90)': bz2.open,
}


def match_signature(content: bytes, table: dict[bytes, Any], length: int = 512) -> Any:
    """The value of the first pattern in ``table`` that the first ``length`` bytes match, or None."""
    start = content[:length]
    return next((value for pattern, value in table.items() if re.match(pattern, start, re.DOTALL)), None)


def _in_memory(content: bytes) -> io.BufferedReader:
    return io.BufferedReader(io.BytesIO(content))
