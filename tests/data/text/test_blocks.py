import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.data import Loader, PackedText, TextBlocks
from imoe.data.text.blocks import cut_at_lines
from imoe.errors import ConfigError, UserError

MODES = ['none', 'complete', 'complete_doc', 'eos']
START, PAD, END = 256, 257, 258


def rows(data):
    return [row['input_ids'].tolist() for row in data]


def spelt(data):
    return [''.join({START: '^', END: '$'}.get(token, chr(token)) for token in row) for row in rows(data)]


def binarise(prefix, lines, code=8, dtype='<u2'):
    lengths = np.array([len(line) for line in lines], '<i4')
    starts = (np.cumsum(lengths, dtype='<i8') - lengths) * np.dtype(dtype).itemsize
    header = b'MMIDIDX\0\0' + struct.pack('<QBQ', 1, code, len(lines))
    prefix.with_suffix('.idx').write_bytes(header + lengths.tobytes() + starts.tobytes())
    prefix.with_suffix('.bin').write_bytes(np.array([i for line in lines for i in line], dtype).tobytes())


@pytest.fixture
def corpus(golden_dir, tmp_path):
    """A copy of the files that fairseq wrote."""
    for path in (golden_dir / 'fairseq_bin').iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    return tmp_path


@pytest.mark.parametrize(
    ('mode', 'lengths'),
    [
        ('none', [17, 17, 17, 12]),
        (None, [17, 17, 17, 12]),
        ('complete', [8, 17, 2, 21, 16]),
        ('complete_doc', [8, 17, 21, 16]),
        ('eos', [8, 13, 5, 2, 21, 9, 8]),
    ],
)
def test_fairseqs_blocks_from_its_files_and_from_their_text(corpus, mode, lengths, caplog):
    data = TextBlocks(corpus / 'train', 17, mode=mode)
    assert [row['lengths'] for row in data] == [n for n in lengths if n <= 17]
    assert ('Left out 20 of 59 tokens' in caplog.text) == (21 in lengths)
    assert rows(data)[0][:8] == [0, 4, 15, 20, 6, 10, 5, 2]
    assert (data.vocab_size, data.bos_id, data.pad_id, data.eos_id) == (41, 0, 1, 2)
    assert rows(TextBlocks(corpus / 'train.txt', 17, dictionary=corpus / 'dict.txt', mode=mode)) == rows(data)


def test_text_gives_fairseqs_files_byte_for_byte(corpus):
    lines = rows(TextBlocks(corpus / 'train.txt', 99, dictionary=corpus / 'dict.txt', mode='eos'))
    binarise(corpus / 'ours', [line[1:] for line in lines])
    for suffix in ('bin', 'idx'):
        assert (corpus / f'ours.{suffix}').read_bytes() == (corpus / f'train.{suffix}').read_bytes()


def plain_loop(lengths, room, mode):
    blocks, position, is_open = [], 0, False
    for length in lengths:
        if mode == 'complete_doc' and length == 1:
            is_open = False
        elif is_open and mode != 'eos' and blocks[-1][1] + length <= room:
            blocks[-1][1] += length
        else:
            blocks.append([position, length])
            is_open = True
        position += length
    return blocks


@pytest.mark.parametrize('mode', MODES[1:])
@given(stretches=st.lists(st.lists(st.integers(1, 7), max_size=12), max_size=5), room=st.integers(1, 12))
def test_cuts_equal_a_plain_loop_however_the_lines_arrive(mode, stretches, room):
    starts, lengths, lost = cut_at_lines([np.array(part, np.int32) for part in stretches], room, mode)
    expected = plain_loop([n for part in stretches for n in part], room, mode)
    assert np.stack([starts, lengths], 1).tolist() == [block for block in expected if block[1] <= room]
    assert lost == sum(length for _, length in expected if length > room)


@pytest.mark.parametrize(
    ('mode', 'expected'),
    [
        ('none', ['^ab$c$$de', '^f$g$$hi$']),
        ('complete', ['^ab$c$$', '^def$g$$', '^hi$']),
        ('complete_doc', ['^ab$c$', '^def$g$', '^hi$']),
        ('eos', ['^ab$', '^c$', '^$', '^def$', '^g$', '^$', '^hi$']),
    ],
)
def test_blank_lines_json_lines_and_files_all_end_documents(write, mode, expected, monkeypatch):
    monkeypatch.setattr('imoe.data.text.blocks.LINES_AT_ONCE', 2)
    for files in (
        write('plain.txt', 'ab\nc\n\ndef\ng\n\nhi\n'),
        write('windows.txt', '\ufeff\r\n ab \r\nc\r\n \r\n\r\ndef\r\ng\r\n\r\nhi'),
        write('all.jsonl', ['ab\nc', '', 'def\ng\n\nhi\n']),
        [
            write('1.txt', 'ab\nc'),
            write('2.txt', '\n'),
            write('3.jsonl', ['def\ng', 'hi']),
            write('4.txt', ''),
        ],
    ):
        assert spelt(TextBlocks(files, 9, mode=mode)) == expected


def test_a_line_longer_than_a_piece_stays_one_line(write):
    line = 'some words ' * 7000 + 'end'
    assert spelt(TextBlocks(write('a.txt', f'{line}\nb'), 100_000, mode='eos')) == [f'^{line}$', '^b$']


def test_the_cache_keeps_lines_and_documents_apart(write, bpe_file, cache):
    path = write('a.txt', 'one\ntwo\n')
    packed = PackedText(path, 50, bpe_file, append_eos=True)
    encode, end = packed.tokenizer.encode, packed.tokenizer.eos_id
    assert rows(TextBlocks(path, 50, bpe_file)) == [[0, *encode('one'), end, *encode('two'), end]]
    made = {file: file.stat().st_mtime_ns for file in cache.glob('*.lines')}
    TextBlocks(path, 9, bpe_file, mode='eos')
    assert len(made) == 1 and made == {file: file.stat().st_mtime_ns for file in cache.glob('*.lines')}


def test_batches_are_padded_and_seeds_follow_the_position(write):
    data = TextBlocks(write('a.txt', 'abc\nd\n'), 8, mode='eos')

    def batches(start, count, **options):
        return [
            u.micro_batches[0].data for u in Loader(data, 2, shuffle=False, **options).updates(start, count)
        ]

    first, second = batches(0, 2)
    assert first['input_ids'].tolist() == [[START, 97, 98, 99, END], [START, 100, END, PAD, PAD]]
    assert first['lengths'].tolist() == [5, 3]
    assert {value.dtype for value in first.values()} == {torch.int64}
    assert len({*first['seed'].tolist(), *second['seed'].tolist()}) == 4
    torch.testing.assert_close(batches(2, 1, num_workers=1), [second])


def test_a_pickle_holds_no_tokens(corpus):
    binarise(corpus / 'big', [[7] * 99_999 + [2]])
    data = TextBlocks(corpus / 'big', 50_000)
    expected, pickled = rows(data), pickle.dumps(data)
    assert len(pickled) < 2000 and rows(pickle.loads(pickled)) == expected


def test_the_fingerprint_follows_the_rows(corpus):
    def fingerprint(lines, name='a', seq_len=5, **options):
        binarise(corpus / name, lines)
        return TextBlocks(corpus / name, seq_len, **options).fingerprint

    lines = [[5, 2], [6, 2], [7, 8, 2]]
    assert fingerprint(lines) == fingerprint(lines, 'b')
    changed = [fingerprint([[5, 2], [9, 2], [7, 8, 2]]), fingerprint(lines, seq_len=6)]
    assert len({*changed, *(fingerprint(lines, mode=mode) for mode in ('none', 'complete', 'eos'))}) == 5


def test_a_split_takes_its_numbered_parts_of_any_type(corpus):
    binarise(corpus / 'part', [[5, 6, 2]])
    binarise(corpus / 'part1', [], 4, '<i4')
    binarise(corpus / 'part2', [[7, 2], [8, 2]], 10, '<u8')
    binarise(corpus / 'part4', [[9, 2]], 7, '<f8')
    assert rows(TextBlocks(corpus / 'part', 5)) == [[0, 5, 6, 2, 7], [0, 2, 8, 2]]
    assert rows(TextBlocks(corpus / 'part', 6, mode='complete')) == [[0, 5, 6, 2, 7, 2], [0, 8, 2]]
    assert rows(TextBlocks(corpus / 'part.idx', 5)) == [[0, 5, 6, 2]]
    assert rows(TextBlocks(f'{corpus}/part*', 20)) == [[0, 5, 6, 2, 7, 2, 8, 2, 9, 2]]


@pytest.mark.parametrize('name', ['train.bin', 'train.idx'])
def test_every_truncation_is_named(corpus, name):
    whole = (corpus / name).read_bytes()
    for size in range(len(whole)):
        (corpus / name).write_bytes(whole[:size])
        with pytest.raises(ConfigError, match=f'files: .*{name} is truncated'):
            TextBlocks(corpus / 'train', 17)


@pytest.mark.parametrize(
    ('name', 'offset', 'content', 'message'),
    [
        ('train.idx', 0, b'TNTIDX', 'not an index that fairseq'),
        ('train.idx', 9, b'\2', 'version 2'),
        ('train.idx', 17, b'\x0b', 'id type 11'),
        ('train.idx', 17, b'\x09', 'line 2 has 12 tokens from byte 14, expected .* 28'),
        ('train.idx', 26, b'\xff' * 4, 'line 1 has -1 tokens'),
        ('train.idx', 110, b'\0', "damaged, or not fairseq's"),
        ('train.bin', 118, b'\0\0', 'belongs to another index'),
        ('train.bin', 4, b'\x28\0', 'token 2: found the id 40, but the dictionary ends at 39'),
    ],
)
def test_inconsistent_files(corpus, name, offset, content, message):
    with (corpus / name).open('r+b') as file:
        file.seek(offset)
        file.write(content)
    with pytest.raises(ConfigError, match=f'{name}.*{message}'):
        TextBlocks(corpus / 'train', 17)


def test_an_id_between_the_samples_is_refused_when_read(corpus):
    binarise(corpus / 'big', [[7] * 5000 + [99] + [7] * 999_999 + [2]])
    data = TextBlocks(corpus / 'big', 1001)
    with pytest.raises(UserError, match=r'big\.bin, token 5,000'):
        data[5]


@pytest.mark.parametrize('name', ['train.bin', 'train.idx', 'dict.txt'])
def test_a_missing_file_is_named(corpus, name):
    (corpus / name).unlink()
    with pytest.raises(ConfigError, match=f'read .*{name}'):
        TextBlocks(corpus / 'train', 17)


def test_mistakes_in_arguments(corpus, write):
    for message, files, options in [
        ("files: .*Name a split, such as '.*train'", corpus, {}),
        ('files: .*only .bin files or only text', [corpus / 'train', corpus / 'train.txt'], {}),
        ('files: found no text', write('empty.txt', '\n'), {}),
        (r'files: found \[\]', [], {}),
        (r'bad\.txt is not UTF-8: .*a\\n\\xe9', write('bad.txt', b'a\n\xe9\n'), {}),
        ('tokenizer: .*hold ids', corpus / 'train', dict(tokenizer='bytes')),
        ('text_key', corpus / 'train.txt', dict(text_key='body')),
        ('seq_len: .*all lines are longer', corpus / 'train.txt', dict(mode='eos')),
    ]:
        with pytest.raises(ConfigError, match=message):
            TextBlocks(files, 8, **options)
