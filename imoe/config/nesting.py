"""Refuse a config that is too deep or too large, before anything copies or prints it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from imoe.errors import ConfigError
from imoe.limits import DEEPEST_CONFIG, MOST_CONFIG_VALUES, MOST_DIGITS

TOO_DEEP = f'is nested more than {DEEPEST_CONFIG} levels deep, which is the limit.'

_TOO_LONG = 10**MOST_DIGITS


class _Extent(NamedTuple):
    depth: int
    values: int
    of: Any = None  # Kept alive, so that no other value gets its id.


def check_nesting(config: Mapping[str, Any]) -> None:
    """Raise ``ConfigError`` if a value is past a limit. Each dot in a top-level key counts as a level."""
    measured: dict[int, _Extent] = {}
    for key, value in config.items():
        _measure(value, str(key).split('.'), measured)


def shortened(path: Sequence[Any]) -> str:
    """The start of a key that may have thousands of parts."""
    return '.'.join(map(str, path[:4])) + ('...' if len(path) > 4 else '')


def _measure(value: Any, path: list[Any], measured: dict[int, _Extent]) -> _Extent:
    """A value that stands in many places counts in each, but is walked only once."""
    extent = measured.get(id(value), _Extent(depth=0, values=1))
    if len(path) + extent.depth > DEEPEST_CONFIG:
        raise ConfigError(shortened(path), TOO_DEEP)
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        raise ConfigError(shortened(path), f'has more than {MOST_DIGITS} digits, which is the limit.')
    if isinstance(value, range):
        extent = _Extent(depth=1, values=len(value[: MOST_CONFIG_VALUES + 1]))
    elif isinstance(value, Mapping | list | tuple) and id(value) not in measured:
        items: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, Mapping) else enumerate(value)
        depth, values = 0, 1
        for name, item in items:
            inner = _measure(item, [*path, name], measured)
            depth = max(depth, inner.depth + 1)
            values += inner.values
        extent = measured[id(value)] = _Extent(depth, values, of=value)
    if extent.values > MOST_CONFIG_VALUES:
        raise ConfigError(
            shortened(path), f'holds more than {MOST_CONFIG_VALUES:,} values, which is the limit.'
        )
    return extent
