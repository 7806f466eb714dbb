"""How generic code asks for an optional contract, and that the manual lists them all."""

import inspect
from pathlib import Path

import pytest

from imoe import protocols
from imoe.protocols import HasFingerprint, HasTeacher, InitializesByBlock, offers

PROTOCOLS = [
    name for name, value in vars(protocols).items() if protocols.Protocol in getattr(value, '__bases__', ())
]


def instance_with(**members):
    return type('Toy', (), members)()


def test_it_takes_every_method_of_a_protocol_and_of_its_parents():
    assert offers(instance_with(blocks=list, reset_parameters=list), InitializesByBlock)
    assert not offers(instance_with(blocks=list), InitializesByBlock)
    assert not offers(instance_with(reset_parameters=list), InitializesByBlock)


def test_a_missing_attribute_does_not_silently_switch_a_method_off():
    assert offers(instance_with(teacher_pairs=list), HasTeacher)


def test_an_attribute_may_be_forwarded_but_not_none():
    inner = instance_with(fingerprint='abc')
    assert offers(instance_with(__getattr__=lambda self, name: getattr(inner, name)), HasFingerprint)
    assert not offers(instance_with(fingerprint=None), HasFingerprint)


@pytest.mark.parametrize('name', PROTOCOLS)
def test_each_protocol_is_public_and_has_a_row_with_its_members(name):
    protocol = getattr(protocols, name)
    page = Path(__file__).parents[1].joinpath('docs/protocols.md').read_text(encoding='utf-8')
    (row,) = (line for line in page.splitlines() if line.startswith(f'| `{name}` |'))
    members = [member for member in (*dir(protocol), *inspect.get_annotations(protocol)) if member[0] != '_']
    assert [member for member in members if f'`{member}' not in row] == []
    assert name in protocols.__all__
