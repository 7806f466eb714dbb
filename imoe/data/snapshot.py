"""Notice what some code changes in a dataset, or in any object that it holds, without reading a sample."""

import functools
import hashlib
import itertools
import logging
import math
import operator
import threading
from collections import deque
from collections.abc import Container, Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# The way to a value: a string is the name of an attribute, and a tuple holds a key or an index.
Step = str | tuple[Any]
Place = tuple[Step, ...]

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_CONSTANTS = (PurePath, Enum, range, np.generic, np.dtype, torch.dtype, torch.device)
_OPAQUE = (*_CONSTANTS, ModuleType, logging.Logger, threading.Thread)
_SMALL = 64  # A container of no more items is always seen whole.


class Missing(Enum):
    """The value of an attribute or key that does not exist."""

    MISSING = 0


MISSING = Missing.MISSING


class Detail(NamedTuple):
    """How much a snapshot looks at. Of what is larger, it takes evenly spaced parts.

    Attributes:
        objects: Objects and containers in all.
        branches: The items of one large container that are looked into.
        items: The items of all large containers. Each gets half of what is left.
        array_bytes: The same for NumPy arrays. Tensors count their changes themselves.
    """

    objects: int
    branches: int
    items: int
    array_bytes: int


QUICK = Detail(objects=2048, branches=8, items=2**13, array_bytes=2**20)
THOROUGH = Detail(objects=2**15, branches=2**14, items=2**21, array_bytes=2**27)


class Change(NamedTuple):
    """``new`` has taken the place of ``old``. If they are one object, its content has changed."""

    place: Place
    old: Any
    new: Any

    @property
    def in_place(self) -> bool:
        return self.old is self.new


class _Attributes:
    """The attributes of one object, as they were."""

    is_whole = True

    def __init__(self, value: Any, place: Place) -> None:
        self.value = value
        self.place = place
        self.seen = attributes_of(value)

    def is_current(self) -> bool:
        return _are_identical(self.seen, attributes_of(self.value))

    def members(self, most: int = 0) -> list[tuple[Step, Any]]:
        return [] if isinstance(self.value, type) else list(self.seen.items())

    def changes(self) -> Iterator[Change]:
        cls = self.value if isinstance(self.value, type) else type(self.value)
        for name, old, new in _differences(self.seen, attributes_of(self.value)):
            fills_cache = old is MISSING and isinstance(getattr(cls, name, None), functools.cached_property)
            if not (fills_cache or name == '__slotnames__'):  # Copying an object leaves that in its class.
                yield Change((*self.place, name), old, new)


class _Items:
    """The items of one container, as they were."""

    def __init__(self, value: Any, place: Place, most: int) -> None:
        self.value = value
        self.place = place
        self.size = len(value)
        self.is_whole = self.size <= most
        self._most = most
        self._stride = max(1, -(-self.size // most)) if isinstance(value, list | tuple) else 1
        self.seen = self._read()

    def _read(self) -> Any:
        if isinstance(self.value, list | tuple):
            return list(self.value[:: self._stride])
        if isinstance(self.value, dict):
            return dict(itertools.islice(dict.items(self.value), self._most))
        return list(itertools.islice(self.value, self._most))

    def is_current(self) -> bool:
        return len(self.value) == self.size and _are_identical(self.seen, self._read())

    def members(self, most: int = 0) -> list[tuple[Step, Any]]:
        """All, or at most so many."""
        stride = -(-len(self.seen) // most) if most else 1
        if isinstance(self.value, dict):
            pairs = itertools.islice(self.seen.items(), 0, None, stride)
            return [((key,), item) for key, item in pairs if type(key) in SCALARS]
        if isinstance(self.value, _SETS):
            return []
        return [((index * self._stride,), self.seen[index]) for index in range(0, len(self.seen), stride)]

    def changes(self) -> Iterator[Change]:
        if isinstance(self.value, dict) and self.is_whole:
            now = dict(dict.items(self.value))
            kept = [key for key in self.seen if key in now]
            if kept == list(now)[: len(kept)] and SCALARS.issuperset(map(type, self.seen | now)):
                for key, old, new in _differences(self.seen, now):
                    yield Change((*self.place, (key,)), old, new)
                return
        yield Change(self.place, self.value, self.value)


class _Array:
    """The content of one array or tensor, as it was."""

    is_whole = False

    def __init__(self, value: np.ndarray | Tensor, place: Place, most_bytes: int) -> None:
        self.value = value
        self.place = place
        self._most_bytes = most_bytes
        self.seen = self._read()

    def _read(self) -> tuple:
        if isinstance(self.value, Tensor):  # What workers write to shared memory does not count.
            return (None if self.value.is_inference() else self.value._version,)
        is_constant = not self.value.flags.writeable  # It may be a file, which is better left unread.
        return self.value.shape, b'' if is_constant else _spaced(self.value, self._most_bytes).tobytes()

    def is_current(self) -> bool:
        return self.seen == self._read()

    def members(self, most: int = 0) -> list[tuple[Step, Any]]:
        return []

    def changes(self) -> Iterator[Change]:
        yield Change(self.place, self.value, self.value)


class Snapshot:
    """All that can be reached from ``root``, by reference. Checking it is far cheaper than making it.

    Args:
        excluded: The ids of objects that are not looked into.

    Attributes:
        places: Where each object was first met, by its id.
    """

    def __init__(self, root: Any, detail: Detail, excluded: Container[int] = ()) -> None:
        self.places: dict[int, Place] = {}
        self._nodes: list[_Attributes | _Items | _Array] = []
        self._items_left = detail.items
        self._bytes_left = detail.array_bytes
        first: deque[tuple[Place, Any]] = deque([((), root)])
        later: deque[tuple[Place, Any]] = deque()  # A million annotations must not crowd out the pipeline.
        while (first or later) and len(self.places) < detail.objects:
            place, value = (first or later).popleft()
            if id(value) in self.places or id(value) in excluded or isinstance(value, _OPAQUE):
                continue
            self.places[id(value)] = place
            for node in self._nodes_of(value, place):
                self._nodes.append(node)
                is_large = isinstance(node, _Items) and node.size > _SMALL
                members = node.members(detail.branches if is_large else 0)
                inside = [((*place, step), item) for step, item in members if type(item) not in SCALARS]
                (later if is_large else first).extend(inside)

    def _nodes_of(self, value: Any, place: Place) -> Iterator[_Attributes | _Items | _Array]:
        if isinstance(value, np.ndarray | Tensor):
            most = max(self._bytes_left // 2, 16 * _SMALL)
            self._bytes_left -= min(value.nbytes, most) if isinstance(value, np.ndarray) else 0
            yield _Array(value, place, most)
            return
        if isinstance(value, (dict, *_SEQUENCES, *_SETS)):
            most = max(self._items_left // 2, _SMALL)
            self._items_left -= min(len(value), most) if len(value) > _SMALL else 0
            yield _Items(value, place, most)
        if type(value).__dictoffset__ or _slots_of(value):
            yield _Attributes(value, place)

    def is_current(self) -> bool:
        return all(node.is_current() for node in self._nodes)

    def changes(self) -> list[Change]:
        """What differs now, from the root on."""
        return [change for node in self._nodes if not node.is_current() for change in node.changes()]


def stable_hash(value: Any, names: Mapping[int, str]) -> str:
    """``describe`` for a checkpoint. An object with ``built_from`` counts by that text alone.

    imoe's own objects have it, so that a later release, in which they may hold other things, can resume.
    """
    objects = [node for node in Snapshot(value, THOROUGH, names)._nodes if isinstance(node, _Attributes)]
    texts = {id(node.value): node.seen.get('built_from') for node in objects}
    return describe(value, {**names, **{key: text for key, text in texts.items() if isinstance(text, str)}})[
        0
    ]


def describe(value: Any, names: Mapping[int, str]) -> tuple[str, bool]:
    """A hash that is equal for objects that were made alike, and whether it covers all that they hold.

    Args:
        names: By id, what stands for an object that is not to be looked into.
    """
    digest = hashlib.blake2b(_token(value, names).encode(), digest_size=8)
    is_complete = _is_transparent(value)
    snapshot = Snapshot(value, THOROUGH, names)
    for node in snapshot._nodes:
        if isinstance(node.value, type):
            continue
        members = node.members()
        tokens: list[Any] = [(step, _token(item, names)) for step, item in members]
        if isinstance(node, _Array):
            tokens = [node.value.shape, _content(node.value)]
            is_complete &= math.prod(node.value.shape) <= _SMALL
        elif isinstance(node.value, _SETS):  # Their order differs between processes.
            tokens = sorted(_token(item, names) for item in node.value)
        else:
            is_complete &= node.is_whole and len(members) == len(node.seen)
            is_complete &= all(_is_transparent(item) for _, item in members)
        digest.update(repr((node.place, tokens)).encode())
    return digest.hexdigest(), is_complete and len(snapshot.places) < THOROUGH.objects


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its ``__dict__`` and its slots, and its class. No property is run."""
    if isinstance(value, type):
        return dict(vars(value))
    own = _slots_of(value)
    found = dict(vars(value), __class__=type(value)) if type(value).__dictoffset__ else {}
    for name, descriptor in own.items():
        try:
            found[name] = descriptor.__get__(value)
        except (AttributeError, ValueError):  # It is empty.
            continue
    return found


def find(root: Any, place: Place) -> Any:
    """The value at a place. Raises ``LookupError`` or ``TypeError`` if there is none.

    A place may come from a stranger's checkpoint, so like a snapshot it leads into no module or class.
    """
    for step in place:
        if isinstance(root, type):
            raise LookupError(step)
        root = attributes_of(root)[step] if isinstance(step, str) else root[step[0]]
        if isinstance(root, _OPAQUE):
            raise LookupError(step)
    return root


def put(holder: Any, step: Step, value: Any) -> None:
    """Set an attribute or an item, or with ``MISSING`` remove it. No property is run."""
    if not isinstance(step, str):
        items, key = holder, step[0]
    elif isinstance(holder, type) or step in _slots_of(holder):
        base: Any = type if isinstance(holder, type) else object
        if value is MISSING:
            base.__delattr__(holder, step)
        else:
            base.__setattr__(holder, step, value)
        return
    else:
        items, key = vars(holder), step
    if value is MISSING:
        items.pop(key, None)
    else:
        items[key] = value


def fill(target: Any, content: Any) -> None:
    """Give an array or a container other content, for all that hold it."""
    if isinstance(target, np.ndarray | Tensor):
        with torch.no_grad():
            target[...] = content
    else:
        target.clear()
        (target.extend if isinstance(target, list | deque) else target.update)(content)


def is_within(place: Place, others: Container[Place]) -> bool:
    """Whether it is one of the others, or lies inside one."""
    return any(place[:length] in others for length in range(len(place) + 1))


def spell(place: Place) -> str:
    """A place as it is written in Python."""
    return ''.join(f'.{step}' if isinstance(step, str) else f'[{step[0]!r}]' for step in place)


def _slots_of(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    return _slots_of_class(cls)


@functools.cache
def _slots_of_class(cls: type) -> dict[str, Any]:
    """They also hold the arguments of a partial, the object of a method and the variables of a closure."""
    if cls is CellType:
        return {'cell_contents': vars(cls)['cell_contents']}
    if cls is FunctionType:
        return {name: vars(cls)[name] for name in ('__closure__', '__defaults__', '__kwdefaults__')}
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return {
        name: member
        for name, member in members
        if isinstance(member, MemberDescriptorType) and name not in ('__dict__', '__vectorcalloffset__')
    }


def _are_identical(old: Any, new: Any) -> bool:
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return not isinstance(old, dict) or all(map(operator.is_, old.values(), new.values()))


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for key in old | new:
        before, after = old.get(key, MISSING), new.get(key, MISSING)
        is_equal = type(before) is type(after) and type(after) in SCALARS and before == after
        if not (before is after or is_equal):
            yield key, before, after


def _spaced(array: np.ndarray, most_bytes: int) -> np.ndarray:
    stride = -(-array.nbytes // most_bytes)
    # Elements that lie apart take far longer to copy than a block.
    return array if stride <= 1 else array.flat[:: 32 * stride + 1]


def _content(array: np.ndarray | Tensor) -> str:
    if isinstance(array, Tensor):
        if array.layout != torch.strided or array.is_nested or array.is_meta:
            return ''
        array = array.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return '' if array.dtype.hasobject else hashlib.blake2b(_spaced(array, 2**24).tobytes()).hexdigest()


def _token(value: Any, names: Mapping[int, str]) -> str:
    if type(value) in SCALARS or isinstance(value, _CONSTANTS):
        return repr(value)
    if id(value) in names:
        return names[id(value)]
    if type(value) is tuple:  # A saved config may have a list in its place.
        return 'list'
    named = value if isinstance(value, type | FunctionType) else type(value)
    return named.__qualname__


def _is_transparent(value: Any) -> bool:
    """Whether all of its state can be seen. That of a random generator or a lambda cannot."""
    if isinstance(value, FunctionType):
        return False
    seen_whole = (*_CONSTANTS, dict, *_SEQUENCES, *_SETS, np.ndarray, Tensor, type)
    if type(value) in SCALARS or isinstance(value, seen_whole):
        return True
    return type(value).__new__ is object.__new__ and bool(attributes_of(value))
