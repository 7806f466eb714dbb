"""Whatever a release has made public is still there, and whatever is public is on record."""

import importlib
import pkgutil

import pytest

import imoe
from tests.released import surface


@pytest.fixture(scope='module')
def found():
    return surface.survey()


def test_nothing_on_record_is_broken(found):
    assert surface.breaks(surface.read(), found) == []


def test_everything_public_is_on_record(found):
    record = surface.read()
    new = [name for name in found if found[name] != record.get(name, 'absent')]
    assert new == [], 'If these are to be promised for ever, run: python -m tests.released.surface'


def test_every_package_states_its_public_names():
    packages = [module.name for module in pkgutil.iter_modules(imoe.__path__, 'imoe.') if module.ispkg]
    assert [name for name in packages if not hasattr(importlib.import_module(name), '__all__')] == []


@pytest.mark.parametrize(
    ('now', 'problem'),
    [
        (['a', 'b=1', '*', 'd=0', 'c=2'], None),
        (['a=0', 'b=1', 'd=0', '*', 'c=2', '**others'], None),
        (['a', '*', 'c=2'], 'b is gone'),
        (['a', 'b=3', '*', 'c=2'], 'the default of b was 1 and is 3'),
        (['a', 'b=1', '*', 'c'], 'the default of c was 2 and is None'),
        (['a', 'd=0', 'b=1', '*', 'c=2'], 'b was number 2 and is number 3'),
        (['a', '*', 'b=1', 'c=2'], 'b was number 2 and is given by name'),
        (['a', 'b=1', '*', 'c=2', 'd'], 'd is new and required'),
    ],
)
def test_what_counts_as_a_break(now, problem):
    lines = surface.breaks({'f': ['a', 'b=1', '*', 'c=2'], 'g': None}, {'f': now})
    assert lines == ['g is gone', *([f'f: {problem}'] if problem else [])]
