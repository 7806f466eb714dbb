import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from imoe.config import dump_config, load_config
from imoe.errors import ConfigError

awkward = ['{{fileDirname}}', '{{$HOME:x}}', '{{{_base_.a}}}', 'class', 'self', 'items', 'a.b', 'x' * 120]
texts = st.text(max_size=8) | st.sampled_from(awkward)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(texts | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(value=values)
@example(value=[math.inf, -math.inf, math.nan, {text: text for text in awkward}])
def test_a_dump_reloads_equal(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / 'dumped.py'
    config = {'extra': {'value': value}}
    path.write_text(dump_config(config), encoding='utf-8')
    assert repr(load_config(path).to_dict()) == repr(config)


def test_classes_dtypes_paths_and_numpy_numbers_are_saved(write):
    text = dump_config(
        {'extra': {'v': [torch.nn.GELU, torch.bfloat16, math.sqrt, Path('a'), np.float32(0.5)]}}
    )
    expected = {'extra': {'v': [torch.nn.GELU, torch.bfloat16, math.sqrt, 'a', 0.5]}}
    assert load_config(write('dumped.py', text)).to_dict() == expected


def test_a_dump_finds_a_class_that_lay_beside_the_original(write):
    write('project/own_parts.py', 'class Part: pass')
    search_path = list(sys.path)
    config = load_config(write('project/a.py', 'from own_parts import Part', 'model = dict(type=Part)'))
    dumped = write('work/config.py', dump_config(config))
    sys.path[:] = search_path
    del sys.modules['own_parts']
    assert load_config(dumped).model.type.__name__ == 'Part'


@pytest.mark.parametrize('value', [lambda: 1, {1}, torch.ones(1)])
def test_what_cannot_be_saved_is_named(value):
    with pytest.raises(ConfigError, match=r'(?s)extra\.a: .* cannot be saved'):
        dump_config({'extra': {'a': [value]}})


def test_a_class_whose_package_hides_its_module_reads_back():
    variables = {}
    exec(dump_config(dict(optimizer=dict(type=torch.optim.Adam))), variables)
    assert variables['optimizer']['type'] is torch.optim.Adam
