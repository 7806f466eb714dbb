"""The one way to open a user's file that may be compressed, and to read it as text."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from imoe.errors import UserError
from imoe.storage.files import read_bytes
from imoe.storage.paths import Location, is_url

BLOCK_LENGTH = 1 << 16
MAX_EXPANSION = 100  # Text shrinks 3 to 20 times.
FREE_EXPANSION_BYTES = 256 << 20


@contextmanager
def _open_zstd(file: io.BufferedReader) -> Iterator[Any]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    long_window = {zstd.DecompressionParameter.window_log_max: 31}  # For files made with zstd --long=31.
    try:
        with zstd.open(file, options=long_window) as content:
            yield content
    except zstd.ZstdError as error:
        raise OSError(error) from None


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb'\x1f\x8b': gzip.open,
    rb'\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18': _open_zstd,
    rb'\xfd7zXZ\0': lzma.open,
    rb'BZh[1-9](1AY&SY|\x17rE8P\x90)': bz2.open,
}
_NOT_TEXT = {
    rb'PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|\.spreadsheet)|\xd0\xcf\x11\xe0': (
        'an Excel or other office file. Save it as CSV or text, in UTF-8'
    ),
    rb'PK\x03\x04': 'a zip archive. Unpack it, and name the files in it',
    rb'.{257}ustar( +)?\0': 'a tar archive. Unpack it, and name the files in it',
    rb'7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18': 'a 7z, RAR or LZ4 file. Unpack it first',
    rb'PAR1\x15': 'a Parquet file, which is not read here. Save it as text',
    rb'ARROW1\0|\xff{4}': "an Arrow file. Convert it to Parquet, or load it as 'datasets:NAME:SPLIT'",
    rb'version https://git-lfs\S+\s+oid ': 'a Git LFS pointer, without the content. Run: git lfs pull',
}


@contextmanager
def open_file(path: Location) -> Iterator[io.BufferedReader]:
    """The bytes of a local file or a URL as they are. What goes wrong in reading them names the file."""
    try:
        with _in_memory(read_bytes(path)) if is_url(path) else open(path, 'rb') as file:
            yield file
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from None
    except MemoryError:
        raise UserError(f'{path} does not fit in memory. Split it into smaller files.') from None


@contextmanager
def decompressed(file: io.BufferedReader, name: Location) -> Iterator[Any]:
    """The content of an open file. Its first bytes tell gzip, zstd, xz or bzip2, whatever it is called."""
    decompress = _by_start(file, _DECOMPRESSORS)
    if decompress is None:
        yield file
        return
    try:
        # Decompressing alone is quick, so this finds a bomb long before its reader would.
        with decompress(file) as trial:
            while trial.read(BLOCK_LENGTH) and trial.tell() > MAX_EXPANSION * (file.tell() - (1 << 18)):
                _check_expansion(trial, file, name)
        file.seek(0)
        with decompress(file) as content:
            yield content
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f'{name} is a truncated or damaged compressed file: {error}.') from None


def text_blocks(file: io.BufferedReader, name: Location, newline: str | None = None) -> Iterator[str]:
    """The text of an open file, compressed or not, a block at a time. ``newline`` is that of ``open``."""
    with decompressed(file, name) as binary:
        if advice := _by_start(binary, _NOT_TEXT):
            raise UserError(f'{name} is {advice}.')
        text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)), newline=newline)
        try:
            while block := text.read(BLOCK_LENGTH):
                # Without a byte-order mark, UTF-16 and UTF-32 cannot be told from an array of token ids.
                if '\0' in block or text.encoding.endswith(('-le', '-be')):
                    raise UserError(
                        f'{name} holds a NUL byte, so it is binary or not UTF-8. Save it as UTF-8.'
                    )
                _check_expansion(binary, file, name)
                yield block
        except UnicodeDecodeError as error:
            bad = error.object[error.start : error.end]
            around = error.object[max(error.start - 30, 0) : error.end + 30]
            raise UserError(f'{name} is not UTF-8: found {bad!r} in {around!r}. Save it as UTF-8.') from None
        if binary is not file and file.read(
            1
        ):  # bz2 and lzma stop quietly at a later stream whose start is damaged.
            raise UserError(f'{name} is damaged: its compressed data breaks off before the end of the file.')
        text.detach()  # Or it would close the caller's file.


def read_text(path: Location, content: bytes | None = None) -> str:
    """All the text of a local file or a URL, or of ``content`` that came from there, with Unix line ends."""
    with open_file(path) if content is None else _in_memory(content) as file:
        text = ''.join(text_blocks(file, path, newline=''))
        # Python's csv module ends lines in \r\r\n on Windows.
        return text.replace('\r\r\n', '\n').replace('\r\n', '\n').replace('\r', '\n')


def _in_memory(content: bytes) -> io.BufferedReader:
    return io.BufferedReader(io.BytesIO(content))


def _by_start(file: Any, table: dict[bytes, Any]) -> Any:
    start = file.peek(512)[:512]
    return next((value for pattern, value in table.items() if re.match(pattern, start, re.DOTALL)), None)


def _check_expansion(content: Any, file: io.BufferedReader, name: Location) -> None:
    if content is not file and content.tell() > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.tell()):
        raise UserError(
            f'{name} expands to more than {FREE_EXPANSION_BYTES >> 20} MiB and {MAX_EXPANSION} times its '
            'size, which is the limit. If that is real data, decompress it first.'
        )
