"""Nested sections and lists, and the dotted keys that lead into them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from imoe.arguments import join_keys

ABSENT: Any = object()
T = TypeVar('T')


def entries(value: Any) -> Mapping[str, Any]:
    """What is in a section or a list, by name. Nothing for any other value."""
    if isinstance(value, list | tuple):
        return {str(number): item for number, item in enumerate(value)}
    return value if isinstance(value, Mapping) else {}


def find(value: Any, key: str) -> Any:
    """What stands under a dotted key, or ``ABSENT``."""
    for name in key.split('.'):
        value = entries(value).get(name, ABSENT)
    return value


def within(key: str, section: str) -> bool:
    """Whether ``key`` is ``section``, or lies in it."""
    return f'{key}.'.startswith(f'{section}.')


def overlap(first: str, second: str) -> bool:
    return within(first, second) or within(second, first)


class KeyIndex(Generic[T]):
    """Items by dotted key, for finding those that ``overlap`` a key without trying them all."""

    def __init__(self, items: Iterable[tuple[str, T]]) -> None:
        self._at: dict[str, list[T]] = defaultdict(list)
        self._inside: dict[str, list[T]] = defaultdict(list)
        for key, item in items:
            self._at[key].append(item)
            for section in _parents(key):
                self._inside[section].append(item)

    def overlapping(self, key: str) -> list[T]:
        outer = [item for name in [*_parents(key), key] for item in self._at.get(name, [])]
        return outer + self._inside.get(key, [])


def _parents(key: str) -> list[str]:
    return [key[:end] for end, char in enumerate(key) if char == '.']


def without_defaults(section: Mapping[str, Any], /, **defaults: Any) -> dict[str, Any]:
    """``section`` without the values that are None or equal imoe's ``defaults``."""
    return {name: value for name, value in section.items() if value not in (None, defaults.get(name))}


def merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: merged(old.get(name), value) for name, value in new.items()}


def map_leaves(value: Any, change: Callable[[str, Any], Any], key: str = '') -> Any:
    """A copy of ``value`` with ``change(dotted key, leaf)`` in place of each leaf."""
    if isinstance(value, dict):
        return {name: map_leaves(item, change, join_keys(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, join_keys(key, str(n))) for n, item in enumerate(value)]
    return change(key, value)
