"""A snapshot notices a change wherever it is made, and the change can be made again from its place."""

import functools
import random
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from imoe.data.object_hash import describe
from imoe.data.places import fill, find, put, spell
from imoe.data.snapshot import QUICK, THOROUGH, Snapshot


class Slotted:
    __slots__ = ('value',)


def dataset():
    class Own:
        shared = 1

        @functools.cached_property
        def derived(self):
            return object()

    own, slotted, factor = Own(), Slotted(), 1

    def set_factor(value):
        nonlocal factor
        factor = value

    own.parts = OrderedDict(a=[SimpleNamespace(p=1)], b=(slotted, {1}, deque([1])))
    own.partial, own.set_factor, own.module = functools.partial(max, key=None), set_factor, torch.nn.Dropout()
    own.array, own.tensor, own.itself = np.zeros(5), torch.zeros(5), own
    own.annotations = [{'label': 0} for _ in range(5000)]
    return own


CHANGES = {
    ".parts['a'][0].p": lambda data: setattr(data.parts['a'][0], 'p', 2),
    ".parts['b'][0].value": lambda data: setattr(data.parts['b'][0], 'value', 2),
    ".parts['b'][1]": lambda data: data.parts['b'][1].add(2),
    ".parts['b'][2]": lambda data: data.parts['b'][2].append(2),
    ".parts['a']": lambda data: data.parts.pop('a'),
    ".partial.keywords['key']": lambda data: data.partial.keywords.update(key=1),
    '.set_factor.__closure__[0].cell_contents': lambda data: data.set_factor(2),
    '.module.training': lambda data: data.module.eval(),
    '.__class__.shared': lambda data: setattr(type(data), 'shared', 2),
    '.array': lambda data: data.array.put(3, 1),
    '.tensor': lambda data: data.tensor[2:].add_(1),
    '.annotations': lambda data: random.Random(0).shuffle(data.annotations),
}


@pytest.mark.parametrize('place', CHANGES)
def test_a_change_is_found_and_can_be_made_in_a_twin(place):
    data, twin = dataset(), dataset()
    snapshot = Snapshot(data, QUICK)
    assert snapshot.is_current() and data.derived and twin.derived
    CHANGES[place](data)
    (change,) = snapshot.changes()
    assert spell(change.place) == place
    if change.in_place:
        fill(find(twin, change.place), change.new)
    else:
        put(find(twin, change.place[:-1]), change.place[-1], change.new)
    assert describe(twin, {}) == describe(data, {})


def test_only_a_thorough_snapshot_sees_one_label_among_thousands():
    data = dataset()
    quick, thorough = Snapshot(data, QUICK), Snapshot(data, THOROUGH)
    assert len(quick.places) < 100
    data.annotations[1237]['label'] = 1
    assert [spell(change.place) for change in thorough.changes()] == [".annotations[1237]['label']"]


@pytest.mark.slow
def test_a_thorough_snapshot_sees_one_changed_entry_of_large_data():
    data = SimpleNamespace(labels=[0] * 1_300_000, targets=[0] * 1_300_000, pixels=np.zeros(2**26 + 9, 'u1'))
    data.boxes = [{'instances': [{'label': 0}]} for _ in range(20_000)]
    data.records = [SimpleNamespace(weight=1.0) for _ in range(20_000)]
    snapshot = Snapshot(data, THOROUGH)
    assert snapshot.is_current()
    data.targets[1237] = data.pixels[1237] = data.boxes[19_999]['instances'][0]['label'] = 1
    data.records[1237].weight = 0.5
    found = {spell(change.place) for change in snapshot.changes()}
    assert found == {'.targets', '.pixels', '.boxes[19999]', '.records[1237]'}


def test_a_place_leads_into_no_module_or_class():
    data = SimpleNamespace(module=random, kind=random.Random)
    for place in [('module', '_inst'), ('module',), ('kind', 'seed')]:
        with pytest.raises(LookupError):
            find(data, place)
