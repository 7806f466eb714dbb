import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import numpy as np
import pytest
import zstandard
from PIL import Image

from imoe.errors import UserError
from imoe.storage import reading
from imoe.storage.reading import decompressed, open_file, read_text

TEXT = ''.join(f'línea {random.Random(number).random()}\n' for number in range(3000))
COMPRESSORS = dict(gzip=gzip.compress, zstd=zstandard.compress, xz=lzma.compress, bz2=bz2.compress)
each_compressor = pytest.mark.parametrize('compress', COMPRESSORS.values(), ids=COMPRESSORS)


@pytest.fixture
def read(tmp_path):
    def read(content, name='a'):
        (tmp_path / name).write_bytes(content)
        return read_text(tmp_path / name)

    return read


@each_compressor
@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'utf-32'])
def test_compression_is_told_by_content_and_streams_may_be_joined(read, compress, encoding):
    data = TEXT.encode(encoding)
    assert read(compress(data)) == TEXT
    assert read(compress(data[:1]) + compress(b'') + compress(data[1:])) == TEXT


def test_zstd_with_a_long_window_or_a_skippable_frame(read):
    parameters = zstandard.ZstdCompressionParameters(window_log=30, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    data = stream.compress(TEXT.encode()) + stream.flush()
    assert zstandard.get_frame_parameters(data).window_size == 1 << 30
    assert read(data) == read(b'\x50\x2a\x4d\x18\x02\0\0\0ab' + data) == TEXT


@each_compressor
def test_a_file_that_is_cut_anywhere_is_refused(read, compress):
    data = compress(TEXT.encode())
    for length in [12, len(data) - 1, *random.Random(0).sample(range(12, len(data)), 8)]:
        with pytest.raises(UserError, match=r'a\.txt is a truncated or damaged'):
            read(data[:length], 'a.txt')


@each_compressor
def test_a_damaged_later_stream_is_not_taken_for_the_end(read, compress):
    data = compress(TEXT.encode())
    with pytest.raises(UserError, match='truncated or damaged'):
        read(data + b'??' + data[2:])


@each_compressor
def test_a_bomb_is_refused_before_its_content_is_handed_on(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(reading, 'FREE_EXPANSION_BYTES', 40 << 20)
    megabyte, path, handed_on = compress(b'a\n' * (1 << 19)), tmp_path / 'bomb', 0
    path.write_bytes(megabyte * 400)
    with (
        pytest.raises(UserError, match='bomb expands to more than 40 MiB and 100 times'),
        open_file(path) as file,
        decompressed(file, path) as content,
    ):
        while block := content.read(1 << 16):
            handed_on += len(block)
    assert handed_on < 20 << 20


@each_compressor
def test_real_text_of_any_size_and_small_repetitive_text_are_no_bombs(read, monkeypatch, compress):
    repetitive = 'the cat\n' * 300_000 + TEXT
    assert read(compress(repetitive.encode())) == repetitive
    monkeypatch.setattr(reading, 'FREE_EXPANSION_BYTES', 0)
    assert read(compress(TEXT.encode())) == TEXT


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), 'w') as archive:
        archive.writestr(name, TEXT)
    return buffer.getvalue()


def tarred(form):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode='w', format=form) as archive:
        archive.addfile(tarfile.TarInfo('a.txt'))
    return buffer.getvalue()


def picture(form):
    Image.new('RGB', (8, 8), (97, 98, 99)).save(buffer := io.BytesIO(), form)
    return buffer.getvalue()


NOT_TEXT = {
    'zip': (zipped('a.txt'), 'zip archive. Unpack'),
    'xlsx': (zipped('[Content_Types].xml'), 'Excel.* CSV'),
    'tar': (tarred(tarfile.GNU_FORMAT), 'tar archive. Unpack'),
    'tar.gz': (gzip.compress(tarred(tarfile.PAX_FORMAT)), 'tar archive. Unpack'),
    'arrow': (b'ARROW1\0\0\xff\xff\xff\xff', 'Arrow file. Convert it to Parquet'),
    'lfs': (b'version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n', 'git lfs pull'),
    'html': (b'\n<!DOCTYPE html>\n<title>404</title>', 'web page'),
    's3': (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', 'web page'),
    'uint16 that decodes as UTF-16': (np.array([97, 20000, 20001, 20002], '<u2').tobytes(), 'binary'),
    'uint16 that decodes as UTF-8': (np.array([0x4142, 0x4344, 97, 98], '<u2').tobytes(), 'binary'),
    'uint32': (np.array([97, 98, 99], '<u4').tobytes(), 'binary'),
    'png': (picture('PNG'), 'not UTF-8'),
    'bmp': (picture('BMP'), 'not UTF-8'),
    'latin-1': (b'one\ncaf\xe9\n', r"not UTF-8: invalid continuation byte in b'one\\ncaf\\xe9"),
    'Mac Roman': (b'one\rtwo\rcaf\x8e\r', r'not UTF-8: .*caf\\x8e'),
    'UTF-16 cut short': ('one'.encode('utf-16')[:-1], 'truncated data'),
}


@pytest.mark.parametrize(('content', 'advice'), NOT_TEXT.values(), ids=NOT_TEXT)
def test_what_is_not_text_gets_its_own_advice(read, content, advice):
    with pytest.raises(UserError, match=rf'a\.jsonl.*{advice}'):
        read(content, 'a.jsonl')


@pytest.mark.parametrize('text', ['BZh9 is no bzip2', 'PAR1 and PK', 'a', 'ab', ''])
def test_text_that_starts_like_another_format_is_text(read, text):
    assert read(text.encode()) == text


def test_web_pages_may_be_a_corpus(read, caplog):
    assert read(b'<html>', 'a.html') == '<html>'
    assert not caplog.text
    assert read(b'<html>', 'a.txt') == read(b'<html>', 'b.txt') == '<html>'
    assert caplog.text.count('is a web page') == 1
