import json

import pytest
from PIL import Image


@pytest.fixture
def folder(tmp_path):
    """Holds pics/0.png to pics/2.png, whose pixels all equal their number."""
    (tmp_path / 'pics').mkdir()
    for number in range(3):
        Image.new('L', (4, 4), number).save(tmp_path / f'pics/{number}.png')
    return tmp_path


@pytest.fixture
def write(folder):
    """Writes text as it is, a tuple as JSON lines, and anything else as JSON."""

    def write(name, content):
        if isinstance(content, tuple):
            content = ''.join(json.dumps(record) + '\n' for record in content)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return folder / name

    return write


@pytest.fixture
def pairs():
    """The number of each sample's picture, and its captions."""
    return lambda data: [
        (round(float(data.pipeline.denormalize(s['pixels']).mean())), s['captions']) for s in data
    ]
