"""The Python file of a conversion."""

import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from imoe.compat.writer import write_source
from imoe.config import load_config

PIPELINE = [dict(type='Resize', size=256), dict(type='CenterCrop', size=224)]
DATASET = dict(root='data/imagenet', pipeline=PIPELINE, image_size=224)
CONFIG = dict(
    seed=0,
    work_dir='w' * 100,
    model=dict(type='Net', image_size=224, betas=(0.9,), eps=1e-6, big=1e16, steps=100000, top=float('inf')),
    train_data=dict(dataset=dict(DATASET, split='train'), batch_size=8),
    val_data=dict(dataset=dict(DATASET, split='val'), batch_size=8),
    extra={'a-b': ["it's", "\"''", '{{fileDirname}}', '请' * 60], 'class': {}, 1: list(range(50))},
)
NOTES = {'Assumptions': ['{{$UNSET}}\nimport nothing ' + 'word ' * 40]}


def test_the_file_loads_equal_and_ruff_leaves_it_alone(tmp_path):
    source = write_source(CONFIG, 'From a.yaml with encoding=none.', NOTES)
    (tmp_path / 'a.py').write_text(source, encoding='utf-8')
    assert load_config(tmp_path / 'a.py').to_dict() == CONFIG
    command = [sys.executable, '-m', 'ruff', 'format', '--stdin-filename', 'configs/a.py']
    assert subprocess.run(command, input=source, capture_output=True, encoding='utf-8').stdout == source


def test_what_is_repeated_is_written_once():
    source = write_source(CONFIG, '', {})
    assert [source.count(text) for text in ('CenterCrop', 'data/imagenet', 'image_size=image_size')] == [
        1,
        1,
        3,
    ]
    assert source.index('# Model') < source.index('# Data') < source.index('# Runtime')


NAMES = st.sampled_from(['model', 'dict', 'float', 'root', 'root_2', '_base_', 'type', 'for', 'é', 'a b'])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just('a/' * 20),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=12,
)


@given(DATA, DATA)
def test_any_plain_data_is_read_back(first, second):
    config = dict(model=dict(root=first, a=second), train_data=dict(root=second, a=second), extra=first)
    found = {}
    exec(write_source(config, '', {}), found)
    assert repr({key: found[key] for key in config}) == repr(config)
