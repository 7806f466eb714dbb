import json
import random
import re
from collections import defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.checkpoint import check_state, tree
from imoe.errors import UserError
from tests.checkpoint.toys import assert_same, every_kind

keys = st.text('a/#%1', max_size=3) | st.integers(-1, 2)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.floats(width=32).map(torch.tensor),
)
trees = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner)
)


def round_trip(value):
    tensors = {}
    text = json.dumps(tree.encode(value, 'state', tensors), allow_nan=False)
    return tree.decode(json.loads(text), lambda key, _: tensors.pop(key))


@given(trees)
def test_any_tree_comes_back_exactly(value):
    assert_same(round_trip(value), value)


def test_every_kind_and_the_random_generators_come_back_exactly():
    value = [
        every_kind(),
        random.getstate(),
        np.random.get_state(),
        np.random.default_rng(0).bit_generator.state,
    ]
    assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    'bad',
    [
        object(),
        Path('a'),
        defaultdict(list),
        namedtuple('Pair', 'a b')(1, 2),
        {1.5: 0},
        {True: 0},
        np.array([None]),
        torch.eye(2).to_sparse(),
    ],
)
def test_other_values_are_refused_by_path(bad):
    with pytest.raises(UserError, match=re.escape("MyHook['history'][1]: ")):
        check_state({'history': [0, bad]}, 'MyHook')


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UserError, match='contains itself'):
        check_state(loop, 'MyHook')
