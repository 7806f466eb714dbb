import random

import pytest

from imoe.data import lines


@pytest.mark.parametrize('block', [0, 1, 3, 1 << 16])
def test_lines_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(lines, '_BLOCK', block)
    draw, path = random.Random(0), tmp_path / 'list.txt'
    for _ in range(50):
        written = [''.join(draw.choices('aé \f', k=draw.randrange(5))) for _ in range(draw.randint(1, 9))]
        path.write_bytes(draw.choice(['\n', '\r\n', '\r']).join(written).encode())
        assert list(lines.iterate_lines(path)) == lines.read_lines(path) == written
