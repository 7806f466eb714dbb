"""A config that is too deep or too large is refused by key or file, wherever it comes from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import imoe
from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.cli import main
from imoe.config import dump_config, load_config, nesting
from imoe.config.overrides import parse_override
from imoe.errors import ConfigError, UserError
from tests.toys import toy_config, train

TOO_DEEP = 'nested more than 100 levels deep'


def nested(depth, wrap=lambda value: {'a': value}):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize('depth', [101, 3000])
@pytest.mark.parametrize(
    ('start', 'opening', 'middle', 'closing'),
    [
        ('extra.a=', '[', '1', ']'),
        ('extra.a=', '(', '1', ',)'),
        ('extra.a=', 'dict(a=', '1', ')'),
        ('extra.a=', '{"a":', '1', '}'),
        ('extra.a', '.a', '=1', ''),
    ],
)
def test_a_deep_option_is_refused(capsys, start, opening, middle, closing, depth):
    option = start + opening * depth + middle + closing * depth
    assert main(['train', 'moe_lm/quickstart', '--dry-run', '--cfg-options', option]) == 2
    message = capsys.readouterr().err
    assert message.startswith('error: extra.a') and TOO_DEEP in message and len(message) < 200


@pytest.mark.parametrize(
    ('source', 'message'),
    [
        ('extra = ' + '[' * 3000 + ']' * 3000, 'deep.py, line 1: too many nested'),
        ('extra = dict(a=' + '-' * 3000 + '1)', 'deep.py: .*nested too deep'),
        ('extra = dict(a=' + '1+' * 3000 + '1)', 'deep.py: .*nested too deep'),
        ('extra = {}\nfor _ in range(3000): extra = dict(a=extra)', f'extra.a.*{TOO_DEEP}'),
        ('extra = {}\nfor _ in range(100): extra = dict(a=extra)', f'extra.a.*{TOO_DEEP}'),
        ('extra = {}\nextra["a"] = extra', f'extra.a.*{TOO_DEEP}'),
        ('_rows = []\nfor _ in range(60): _rows = [_rows, _rows]', '_rows.0.*more than 10,000,000 values'),
        ('extra = dict(steps=range(10**30))', 'extra.steps: holds more than 10,000,000 values'),
        ('total_iters = 10**5000', 'total_iters: has more than 100 digits'),
    ],
    ids=['brackets', 'signs', 'sum', 'loop', 'just past', 'itself', 'shared', 'range', 'digits'],
)
def test_a_file_past_a_limit_is_refused(tmp_path, source, message):
    (tmp_path / 'deep.py').write_text(source)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / 'deep.py')


@pytest.mark.parametrize(('files', 'copies'), [(300, 1), (40, 2)], ids=['chain', 'doubling'])
def test_too_many_bases_are_refused(tmp_path, files, copies):
    (tmp_path / '0.py').write_text('')
    for number in range(1, files + 1):
        (tmp_path / f'{number}.py').write_text(f'_base_ = {[f"{number - 1}.py"] * copies}')
    with pytest.raises(UserError, match=f'{files}.py: with _base_ it has more than 256 files'):
        load_config(tmp_path / f'{files}.py')


@pytest.mark.slow
def test_the_longest_chain_of_bases_is_read(tmp_path):
    (tmp_path / '1.py').write_text('seed = 7')
    for number in range(2, 257):
        (tmp_path / f'{number}.py').write_text(f'_base_ = "{number - 1}.py"')
    assert load_config(tmp_path / '256.py').seed == 7


@pytest.mark.parametrize(
    'use',
    [imoe.train, lambda config: imoe.train(**config), build_runner, dump_config],
    ids=['dict', 'keywords', 'builder', 'dump'],
)
@pytest.mark.parametrize(
    ('extra', 'message'),
    [
        (lambda: nested(3000), TOO_DEEP),
        (lambda: {'a': nested(60, lambda value: [value, value])}, 'more than 10,000,000 values'),
    ],
    ids=['deep', 'doubling'],
)
def test_a_dict_from_python_is_refused(tmp_path, use, extra, message):
    with pytest.raises(ConfigError, match=f'^extra.a.*{message}'):
        use(toy_config(tmp_path / 'run', extra=extra()))
    assert not (tmp_path / 'run').exists()


def test_the_deepest_config_trains_and_is_saved(tmp_path):
    train(tmp_path, total_iters=1, extra=nested(99))
    assert Checkpoint(tmp_path).state(at='config')['extra'] == nested(99)


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return max((1 + depth_of(item) for item in items), default=0)


def containers(inner):
    shared = inner.map(lambda value: [value, [value]])
    return st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from('ab'), inner) | shared


@given(st.recursive(st.integers(0, 9), containers, max_leaves=12), st.integers(1, 6))
def test_the_depth_is_that_of_a_plain_count(value, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nesting, 'DEEPEST_CONFIG', limit)
        if depth_of({'extra': value}) <= limit:
            nesting.check_nesting({'extra': value})
        else:
            with pytest.raises(ConfigError, match='nested'):
                nesting.check_nesting({'extra': value})


@pytest.mark.parametrize('value', ['dict(x=1, x=2)', '{"x": 1, "x": 2}', '[{"a": {"x": 1, "x": 2}}]'])
def test_an_option_that_repeats_a_key_is_refused(value):
    with pytest.raises(ConfigError, match=r"^extra: 'x' is given twice"):
        parse_override(f'extra={value}')


def test_a_file_that_repeats_a_key_is_warned_of(tmp_path, caplog):
    (tmp_path / 'twice.py').write_text("extra = {\n'x': 1,\n'x': 2}")
    assert load_config(tmp_path / 'twice.py').extra == {'x': 2}
    assert "twice.py, line 3: the key 'x' is given twice" in caplog.text
