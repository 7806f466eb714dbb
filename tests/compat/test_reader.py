"""The YAML reader and its arithmetic."""

import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from imoe.compat.arithmetic import calculate
from imoe.compat.reader import Repeated, parse_yaml, read_yaml
from imoe.errors import UserError

EVAL = '!!python/object/apply:eval'


def read(text):
    return parse_yaml(text, 'a.yaml').values


@pytest.mark.parametrize(
    ('text', 'value'),
    [
        ('1e-6', 1e-6),
        ('-2E+3', -2000.0),
        ('1.5e3', 1500.0),
        ('.5e1', 5.0),
        ('1.', 1.0),
        ('10_000', 10000),
        ("'1e-6'", '1e-6'),
        ('e5', 'e5'),
        ('1e', '1e'),
        ('2024-13-45', '2024-13-45'),
        ('True', True),
        ('~', None),
        (f'{EVAL} ["160/224"]', 160 / 224),
    ],
)
def test_scalars(text, value):
    assert repr(read(f'key: {text}')) == repr({'key': value})


def test_anchors_and_merge_keys_agree_with_pyyaml_and_give_copies():
    text = 'a: &a {x: 1, y: [2]}\nb: &b {x: 3, z: 4}\nc: {y: 5, <<: [*a, *b]}\nd: *a\ne: {<<: *b, z: 6}'
    values = read(text)
    assert values == yaml.safe_load(text)
    assert values['d']['y'] is not values['a']['y']


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
@pytest.mark.parametrize('newline', ['\n', '\r\n', '\r'])
def test_encodings_and_line_ends(files, encoding, newline):
    text = '# @package _global_\n# 请勿修改\nname: café  # ✓\nlr: 1e-3\n'.replace('\n', newline)
    document = read_yaml(files(a=text.encode(encoding)))
    assert (document.values, document.package) == ({'name': 'café', 'lr': 0.001}, '_global_')


def explosion(item):
    return 'a0: &a0 {x: 1}\n' + ''.join(f'a{n + 1}: &a{n + 1} {item.format(n)}\n' for n in range(18))


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('a: 1\nb: !!python/object/apply:os.getcwd []', 'line 2: the tag !!python/object/apply:os.getcwd'),
        ('a: !!python/name:os.getcwd', 'line 1: the tag'),
        ('!!python/name:os.getcwd a: 1', 'line 1: the tag'),
        ('a: !include b.yaml', 'the tag !include'),
        ('a: !!binary aGk=', 'the tag !!binary'),
        ('a: !!int many', "'many' is not a valid !!int"),
        (f'a: {EVAL} ["print(1)"]', 'line 1: the eval tag takes plain arithmetic'),
        (f'a: {EVAL} ["9**9**9"]', 'exceeds'),
        (f'a: {EVAL} ["1/0"]', 'divides by zero'),
        (f'a: {EVAL} "1/2"', 'one expression in a list'),
        ('a: ' + '9' * 5000, 'digits'),
        ('a: &a [*a]', 'cycle'),
        ('a: &a {<<: *a}', 'cycle'),
        ('a: *b', 'line 1: found undefined alias'),
        ('a: {<<: 3}', '<< takes'),
        (explosion('[*a{0}, *a{0}, *a{0}]'), 'over 50,000 values'),
        (explosion('{{<<: [*a{0}, *a{0}, *a{0}]}}'), 'over 50,000 values'),
        ('a: ' + '[' * 5000, 'nested more than 40 deep'),
        ('a: {x: 1}\nb: 2\na: {y: 1}', 'line 3: duplicate key a, which line 1'),
        ('_BASE_: a\n_BASE_: b', 'line 2: duplicate key _BASE_'),
        ('a:\n\tb: 1', 'not tabs'),
        ('a:\xa01\nb: 2', 'no-break space'),
        ('a: [b:\xa01]', 'no-break space'),
        ('a: 1\n---\nb: 2', 'line 2'),
        ('[1]: 2', 'a key must be'),
        ('- a', 'key: value'),
        ('a: é'.encode('latin-1'), 'Save it as UTF-8'),
        ('#' * 300_000, 'larger than'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_file(files, text, message):
    with pytest.raises(UserError, match=rf'a\.yaml.*{re.escape(message)}'):
        read_yaml(files(a=text))


def test_a_repeated_key_is_never_settled_in_silence():
    document = parse_yaml('a: 1\nb: 1\na: 1\nb: true', 'a.yaml')
    assert document.warnings == [
        'a.yaml, line 3: duplicate key a, which line 1 has already, with the same value.'
    ]
    assert document.values['a'] == 1 and isinstance(document.values['b'], Repeated)


TEXT = st.text().filter(lambda text: not re.match(r'[-+.\d_]+[eE]', text))
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=15,
)


@given(DATA, st.booleans())
def test_what_pyyaml_writes_is_read_back(value, flow):
    data = {'first': value, 'alias': value}
    assert read(yaml.safe_dump(data, default_flow_style=flow).encode()) == data


PIECES = [
    *'a1[]{},\n\t"\'?|=\0',
    ': ',
    '- ',
    '  ',
    '&a ',
    '*a',
    '<<',
    '!!int ',
    '!!float ',
    '0x_',
    '\\U',
    EVAL,
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map(''.join))
def test_any_text_is_read_or_refused(text):
    try:
        read(text)
    except UserError as error:
        assert str(error).startswith('a.yaml')


SUMS = st.recursive(
    st.integers(0, 99).map(str) | st.floats(0.01, 99).map('{:.2f}'.format),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(['+', '-', '*', '/', '//', '%']), inner).map(' '.join),
        inner.map('-({})'.format),
        inner.map('({}) ** 2'.format),
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(SUMS)
def test_arithmetic_equals_pythons(text):
    try:
        expected = eval(text)
    except ZeroDivisionError:
        with pytest.raises(ValueError, match='zero'):
            calculate(text)
    else:
        assert repr(calculate(text)) == repr(expected)


@pytest.mark.parametrize(
    'text',
    [
        '',
        'x',
        'True',
        "'a' * 9",
        '1j',
        '(-1) ** 0.5',
        '1 << 99',
        '1e999',
        '10 ** 31',
        '[1]',
        '1+' * 200 + '1',
    ],
)
def test_arithmetic_takes_nothing_else(text):
    with pytest.raises(ValueError):
        calculate(text)
