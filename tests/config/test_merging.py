import copy
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imoe.config.merging import apply_overrides
from imoe.config.overrides import parse_override
from imoe.errors import UserError

finite = st.floats(allow_nan=False, allow_infinity=False)
texts = st.text() | st.text('\'"\\,=[](){} a')
literals = st.recursive(
    st.none() | st.booleans() | st.integers() | finite | texts,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
names = st.sampled_from('abc')
trees = st.recursive(st.integers(), lambda inner: st.dictionaries(names, inner), max_leaves=6)


@settings(max_examples=200)
@given(literals)
def test_a_python_literal_reads_as_itself(value):
    assert repr(parse_override(f'a.b={value!r}')) == repr(('a.b', value))


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*'[](){},=:\'"\\ a1.', 'dict(', '[1]', 'None'])).map(''.join))
def test_any_text_is_read_or_refused_by_its_key(text):
    try:
        assert parse_override(f'key={text}')[0] == 'key'
    except UserError as error:
        assert str(error).startswith('key: cannot read')


@pytest.mark.parametrize(
    ('text', 'value'),
    [
        ('2e-5', 2e-5),
        ('10_000', 10000),
        ('-inf', -math.inf),
        ('true', True),
        ('null', None),
        ('', ''),
        ('"12"', '12'),
        ('a=b', 'a=b'),
        ("data/bob's text.txt", "data/bob's text.txt"),
        ('data/[ab]*.txt', 'data/[ab]*.txt'),
        ('a.txt,b.txt', ['a.txt', 'b.txt']),
        ('[a.txt]', ['a.txt']),
        ('[(1, x), (2, y)]', [(1, 'x'), (2, 'y')]),
        ('[dict(type=EMAHook, decay=0.9)]', [{'type': 'EMAHook', 'decay': 0.9}]),
        ("__import__('os').getpid()", "__import__('os').getpid()"),
    ],
)
def test_values_need_no_quotes(text, value):
    assert repr(parse_override(f'key={text}')[1]) == repr(value)


@pytest.mark.parametrize(
    'text', ['a', '=1', 'a..b=1', 'a=[1,', 'a=dict(b)', 'a={[1]: 2}', 'a=[x]y[z]', 'a="x']
)
def test_a_malformed_option_is_refused(text):
    with pytest.raises(UserError, match=r'KEY=VALUE|cannot read'):
        parse_override(text)


@given(st.dictionaries(names, trees), st.lists(names, min_size=1, max_size=3), st.integers())
def test_an_override_sets_its_key_and_nothing_else(config, path, value):
    before, expected = copy.deepcopy(config), copy.deepcopy(config)
    section = expected
    for name in path[:-1]:
        if not isinstance(section.get(name), dict):
            section[name] = {}
        section = section[name]
    section[path[-1]] = value
    assert apply_overrides(config, {'.'.join(path): value}, []) == expected
    assert config == before


@pytest.mark.parametrize(
    ('overrides', 'expected'),
    [
        ({'a.list.1.y': 5}, {'x': 1, 'list': (0, {'y': 5, 'z': 3})}),
        ({'a.list.0': 5}, {'x': 1, 'list': (5, {'y': 2, 'z': 3})}),
        ({'a.new': 5, 'a._delete_': True}, {'new': 5}),
        ({'a': {'list': None}, 'a.x': 5}, {'x': 5, 'list': None}),
        ({'a.x': 5, 'a': {'list': None}}, {'x': 5, 'list': None}),
    ],
)
def test_overrides_combine_and_reach_into_lists(overrides, expected):
    assert apply_overrides({'a': {'x': 1, 'list': (0, {'y': 2, 'z': 3})}}, overrides, []) == {'a': expected}


@pytest.mark.parametrize('index', ['2', '-1', 'x', '²'])
def test_a_bad_index_is_named(index):
    with pytest.raises(UserError, match=rf'a\.{index}: a is a list of 2'):
        apply_overrides({'a': [1, 2]}, {f'a.{index}': 0}, [])
