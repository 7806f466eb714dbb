"""Lay one config over another, as a child file or the command line does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from imoe.arguments import join_keys
from imoe.config.nesting import check_nesting
from imoe.errors import ConfigError

DELETE = '_delete_'


class TypeChange(NamedTuple):
    """A section that was given another type, and the keys that it kept from the old one."""

    key: str
    old_type: Any
    kept: list[str]


def merge(new: Any, old: Any, changes: list[TypeChange], key: str = '') -> Any:
    """``old`` updated by ``new``. Dicts merge unless ``new`` says ``_delete_=True``; all else is replaced."""
    if type(new) in (list, tuple):
        return type(new)(merge(item, None, changes) for item in new)
    if not isinstance(new, Mapping):
        return new
    old = old if isinstance(old, Mapping) and not new.get(DELETE) else {}
    for selector in ('type', 'policy'):
        if selector in old and new.get(selector, old[selector]) != old[selector]:
            changes.append(TypeChange(key, old[selector], [name for name in old if name not in new]))
    merged = {
        name: merge(value, old.get(name), changes, join_keys(key, str(name)))
        for name, value in new.items()
        if name != DELETE
    }
    return {**old, **merged}


def apply_overrides(config: dict[str, Any], overrides: Mapping[str, Any], changes: list[TypeChange]) -> dict:
    """``config`` with dotted keys set. A number in a key picks an item of a list."""
    check_nesting(overrides)
    tree = _Branch()
    for dotted, value in overrides.items():
        *parents, last = dotted.split('.')
        branch = tree
        for name in parents:
            if not isinstance(branch.get(name, {}), Mapping):
                raise ConfigError(dotted, f'cannot be set, since {name} is itself being set to a value.')
            branch[name] = _Branch(branch.get(name, {}))
            branch = branch[name]
        earlier = branch.get(last)
        if isinstance(earlier, _Branch) and isinstance(value, Mapping):
            value = _Branch({**earlier, **value})
        branch[last] = value
    return merge(_fill_lists(tree, config, ''), config, changes)


class _Branch(dict):
    """A dict that stands for a dot in a key."""


def _fill_lists(new: Any, old: Any, key: str) -> Any:
    """Turn each branch that addresses a list into the whole new list."""
    if not isinstance(new, _Branch):
        return new
    if isinstance(old, list | tuple):
        items = list(old)
        for name, value in new.items():
            if not (name.isdecimal() and int(name) < len(items)):
                raise ConfigError(
                    f'{key}.{name}', f'{key} is a list of {len(items)}; count its items from 0.'
                )
            item = items[int(name)]
            items[int(name)] = merge(_fill_lists(value, item, f'{key}.{name}'), item, [])
        return type(old)(items)
    old = old if isinstance(old, Mapping) else {}
    return {name: _fill_lists(value, old.get(name), join_keys(key, name)) for name, value in new.items()}
