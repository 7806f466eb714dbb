"""Notice what some code changes in a dataset, or in any object that it holds, without reading a sample."""

import functools
import itertools
import operator
import zlib
from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from imoe.data.places import MISSING, OPAQUE, Place, Step, attributes_of, slots_of

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES = (list, tuple, deque)
SETS = (set, frozenset)
SMALL = 64  # A container of no more items is always seen whole.


class Detail(NamedTuple):
    """How much a snapshot looks at. Of what is larger, it takes evenly spaced parts.

    Attributes:
        objects: Objects and containers in all.
        branches: The items of one large container that are looked into.
        items: The items of all large containers. Each gets half of what is left.
        array_bytes: The same for NumPy arrays. Tensors count their changes themselves.
        checksums: Whether the items that are not looked into are compared by a checksum of their content.
    """

    objects: int
    branches: int
    items: int
    array_bytes: int
    checksums: bool = False


QUICK = Detail(objects=2048, branches=8, items=2**13, array_bytes=2**20)
THOROUGH = Detail(objects=2**15, branches=2**14, items=2**26, array_bytes=2**32, checksums=True)


class Change(NamedTuple):
    """``new`` has taken the place of ``old``. If they are one object, its content has changed."""

    place: Place
    old: Any
    new: Any

    @property
    def in_place(self) -> bool:
        return self.old is self.new


class AttributesNode:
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


class ItemsNode:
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

    def values(self) -> Iterable[Any]:
        return self.seen.values() if isinstance(self.seen, dict) else self.seen

    def members(self, most: int = 0) -> list[tuple[Step, Any]]:
        """All, or at most so many."""
        stride = -(-len(self.seen) // most) if most else 1
        if isinstance(self.value, dict):
            pairs = itertools.islice(self.seen.items(), 0, None, stride)
            return [((key,), item) for key, item in pairs if type(key) in SCALARS]
        if isinstance(self.value, SETS):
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


class _Records:
    """Checksums of the items of a large container that were not looked into, such as annotations."""

    def __init__(self, container: ItemsNode, known: Container[int]) -> None:
        self._container = container
        kinds = {type(item) for item in container.values()}
        mutable = {kind for kind in kinds - SCALARS - {tuple} if not issubclass(kind, OPAQUE)}
        self._items = [item for item in container.values() if type(item) in mutable and id(item) not in known]
        self._known = known
        self._checksums = [_record_checksum(item, known) for item in self._items]

    def changes(self) -> Iterator[Change]:
        pairs = zip(self._items, self._checksums, strict=True)
        changed = {id(item) for item, checksum in pairs if _record_checksum(item, self._known) != checksum}
        container = self._container
        members = container.members() if 0 < len(changed) <= THOROUGH.branches else []
        found = [
            Change((*container.place, step), item, item) for step, item in members if id(item) in changed
        ]
        if len({id(change.new) for change in found}) < len(changed):  # Too many to record one by one.
            found = [Change(container.place, container.value, container.value)]
        yield from found


class ArrayNode:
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
        return self.value.shape, None if is_constant else _array_checksum(
            spaced(self.value, self._most_bytes)
        )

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

    def __init__(self, root: Any, detail: Detail, excluded: Collection[int] = ()) -> None:
        self.places: dict[int, Place] = {}
        self.nodes: list[AttributesNode | ItemsNode | ArrayNode] = []
        self._items_left = detail.items
        self._bytes_left = detail.array_bytes
        first: deque[tuple[Place, Any]] = deque([((), root)])
        later: deque[tuple[Place, Any]] = deque()  # A million annotations must not crowd out the pipeline.
        while (first or later) and len(self.places) < detail.objects:
            place, value = (first or later).popleft()
            if id(value) in self.places or id(value) in excluded or isinstance(value, OPAQUE):
                continue
            self.places[id(value)] = place
            for node in self._nodes_of(value, place):
                self.nodes.append(node)
                is_large = isinstance(node, ItemsNode) and node.size > SMALL
                members = node.members(detail.branches if is_large else 0)
                inside = [((*place, step), item) for step, item in members if type(item) not in SCALARS]
                (later if is_large else first).extend(inside)
        large = [node for node in self.nodes if isinstance(node, ItemsNode) and node.size > SMALL]
        known = {*self.places, *excluded}
        self._records = [_Records(node, known) for node in large] if detail.checksums else []

    def _nodes_of(self, value: Any, place: Place) -> Iterator[AttributesNode | ItemsNode | ArrayNode]:
        if isinstance(value, np.ndarray | Tensor):
            most = max(self._bytes_left // 2, 16 * SMALL)
            self._bytes_left -= min(value.nbytes, most) if isinstance(value, np.ndarray) else 0
            yield ArrayNode(value, place, most)
            return
        if isinstance(value, (dict, *SEQUENCES, *SETS)):
            most = max(self._items_left // 2, SMALL)
            self._items_left -= min(len(value), most) if len(value) > SMALL else 0
            yield ItemsNode(value, place, most)
        if type(value).__dictoffset__ or slots_of(value):
            yield AttributesNode(value, place)

    def objects(self) -> list[Any]:
        """Those that were looked into."""
        return [node.value for node in self.nodes]

    def is_current(self) -> bool:
        return all(node.is_current() for node in self.nodes) and not self._changed_records()

    def changes(self) -> list[Change]:
        """What differs now. A container precedes its items."""
        changes = [change for node in self.nodes if not node.is_current() for change in node.changes()]
        return sorted(changes + self._changed_records(), key=lambda change: len(change.place))

    def _changed_records(self) -> list[Change]:
        return [change for records in self._records for change in records.changes()]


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


def spaced(array: np.ndarray, most_bytes: int) -> np.ndarray:
    stride = -(-array.nbytes // most_bytes)
    # Elements that lie apart take far longer to copy than a block.
    return array if stride <= 1 else array.flat[:: 32 * stride + 1]


def _array_checksum(array: np.ndarray) -> int:
    is_plain = array.flags.c_contiguous and array.dtype.kind in 'biuf'  # It need not be copied.
    return zlib.crc32(array if is_plain else array.tobytes())  # type: ignore[arg-type]


def _record_checksum(record: Any, known: Container[int], depth: int = 4) -> int:
    """Of its content, to that depth. The ``known`` objects are compared elsewhere."""
    if not depth or id(record) in known:
        return id(record)
    if isinstance(record, dict):
        values: Iterable[Any] = dict.values(record)
    elif isinstance(record, (*SEQUENCES, *SETS)):
        values = record
    elif isinstance(record, np.ndarray | Tensor):
        return hash((id(record), ArrayNode(record, (), 2**12).seen))
    elif isinstance(record, (type, *OPAQUE)):
        return id(record)
    else:
        values = [id(record), *attributes_of(record).values()]
    parts = [each if type(each) in SCALARS else _record_checksum(each, known, depth - 1) for each in values]
    return hash(tuple(parts))
