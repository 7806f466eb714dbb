"""The registry, and the check of a config against a signature that it rests on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pytest

from imoe import registry
from imoe.arguments import Fraction, PositiveInt, arguments_of
from imoe.errors import ConfigError, UserError


def window(length: PositiveInt): ...


class Part:
    def __init__(
        self,
        size: PositiveInt,
        share: Fraction = 0.5,
        mode: Literal['min', 'max'] = 'min',
        steps: Sequence[PositiveInt] = (),
        file: Path | None = None,
        window: Annotated[dict, arguments_of(window)] | None = None,
        owner=None,
    ):
        if size == 13:
            raise ConfigError('size', 'is unlucky.')
        self.size, self.owner = size, owner


class Child(Part):
    def __init__(self, colour: str = 'red', **kwargs):
        super().__init__(size=2, **kwargs)


@pytest.fixture
def parts():
    table = registry.Registry('part', 'imoe.errors')
    table.register_module()(Part)
    table.register_module()(Child)
    return table


def test_an_entry_is_built_by_name_or_by_class(parts):
    part = parts.build(dict(type='Part', size=3, share=1, steps=[1], file='a', window=None), owner='me')
    assert (type(part), part.size, part.owner) == (Part, 3, 'me')
    assert parts.build(dict(type=Child, colour='blue', share=0.1)).size == 2


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(type='part'), "a.type: no part is registered as 'part'. Did you mean 'Part'?"),
        (dict(type='os.getpid'), 'a.type: no part is registered'),
        (dict(type=None), 'a.type: is required.'),
        (dict(sise=1), "a.sise: unknown key. Did you mean 'size'?"),
        (dict(type='Child', shar=1), "a.shar: unknown key. Did you mean 'share'?"),
        (dict(owner='you'), 'a.owner: unknown key.'),
        (dict(size=True), 'a.size: found True, expected an integer.'),
        (dict(size=None), 'a.size: found None, expected an integer.'),
        (dict(size=13), 'a.size: is unlucky.'),
        (dict(share=float('nan')), 'a.share: found nan, expected a number from 0 to 1.'),
        (dict(mode='mean'), "a.mode: found 'mean', expected one of 'min', 'max'."),
        (dict(steps='12'), "a.steps: found '12', expected a list."),
        (dict(steps=[1, 0]), 'a.steps[1]: found 0, expected an integer of 1 or more.'),
        (dict(window={}), 'a.window.length: is required.'),
    ],
)
def test_a_mistake_is_named_by_its_whole_key(parts, arguments, message):
    with pytest.raises(ConfigError) as raised:
        parts.build(dict(type='Part', size=1) | arguments, 'a', owner='me')
    assert str(raised.value).startswith(message)


def test_checking_builds_nothing(parts):
    assert parts.check(dict(type='Part', size=13), 'a') is None


def test_a_name_is_replaced_only_on_request(parts):
    with pytest.raises(UserError, match=r"'Part' is already registered.*force=True"):
        parts.register_module('Part')(Child)
    parts.register_module('Part', force=True)(Child)
    assert parts.get('Part') is Child
