"""Oversized YAML and overrides are refused by name."""

import gzip
import random

import pytest

from imoe.compat import translate_file
from imoe.compat.tree import KeyIndex, overlap
from imoe.errors import UserError
from tests.compat.test_uni_perceiver_defaults import BARE


@pytest.mark.parametrize(
    ('content', 'sets', 'words'),
    [
        (BARE, ['+x=' + '[' * 3000], '--set .x, line 1: is nested more than 40 deep'),
        (BARE, ['+' + 'a.' * 3000 + 'a=1'], r'--set .a\.a.*is nested more than 40 deep'),
        (BARE, ['OUTPUT_DIR=' + 'a/' * 2**18], '--set OUTPUT_DIR: is larger than a config may be'),
        (BARE, ['MODEL.BERT.NUM_HIDDEN_LAYERS=10000000'], 'NUM_HIDDEN_LAYERS: found 10000000'),
        (BARE, ['MOE.NUM_EXPERTS=10000000'], 'NUM_EXPERTS: .* up to 65,536 experts'),
        (BARE + '? ' + 'a.' * 3000 + '\n: 1', [], 'a.yaml, line .* more than 1,024 characters'),
        (BARE + ''.join(f'k{n}: 1\n' for n in range(150)), [], 'k99: unknown key.*\n  and 50 more'),
        (gzip.compress(b'#' * 2**19, mtime=0), [], 'a.yaml: is larger than a config may be'),
    ],
    ids=['deep value', 'deep key', 'long value', 'layers', 'experts', 'long name', 'many keys', 'compressed'],
)
def test_refusals(tmp_path, content, sets, words):
    (tmp_path / 'a.yaml').write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=words):
        translate_file(tmp_path / 'a.yaml', sets)


def test_the_index_finds_what_trying_every_key_finds():
    draw = random.Random(0)
    keys = ['.'.join(draw.choices(['a', 'ab', 'b'], k=draw.randint(1, 4))) for _ in range(60)]
    index = KeyIndex((key, key) for key in keys[:30])
    for key in keys:
        assert sorted(index.overlapping(key)) == sorted(other for other in keys[:30] if overlap(key, other))
