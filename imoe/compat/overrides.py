"""``--set KEY=VALUE``, with the keys of a foreign file."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from imoe.compat.reader import DEEPEST, Document, check_size, parse_yaml
from imoe.compat.table import Keys, Table
from imoe.compat.tree import ABSENT, find, merged, within
from imoe.config.settings import KEYS
from imoe.errors import ConfigError, UserError


def parse_sets(sets: Sequence[str]) -> dict[str, Any]:
    """The values, read as YAML, by key. A key keeps its ``+``, and the last of two equal keys counts."""
    values: dict[str, Any] = {}
    for text in sets:
        key, equals, value = (part.strip() for part in text.partition('='))
        key = re.sub(r'\[(\d+)\]', r'.\1', key)
        if not equals or not all(key.lstrip('+').split('.')):
            raise UserError(f'--set: found {text!r:.200}, expected KEY=VALUE with a key of the YAML file.')
        if key.count('.') >= DEEPEST:
            raise UserError(f'--set {key:.60}...: is nested more than {DEEPEST} deep.')
        check_size(text, f'--set {key:.60}')
        values.pop(key, None)
        # Only brackets and quotes make structure, so that a path may hold ': ' or ' #'.
        structured = value.startswith(('[', '{', '"', "'", '!!'))
        plain = value and all(char.isalnum() or char in '+-._~' for char in value) and value.strip('-.')
        values[key] = parse_yaml(value, f'--set {key}').values if structured or plain else value
    return values


def apply_set(document: Document, key: str, value: Any, table: Table) -> Any:
    """Set a key, and return what it held. As when the file is edited, the aliases of its anchor follow."""
    adding, key = key.startswith('+'), key.lstrip('+')
    old = find(document.values, key)
    if old is ABSENT and not adding and (hint := Keys(document.values, table).spelling_hint(key)):
        if (top := key.partition('.')[0]) in KEYS and Keys(document.values, table).spelling_hint(top):
            hint = "It is one of imoe's own, which --cfg-options takes."
        raise ConfigError(key, f'unknown key in --set. {hint}')
    copies = {alias + key[len(anchor) :] for anchor, alias in document.aliases if within(key, anchor)}
    _put(document.values, key, value)
    for target in sorted(copies):
        if find(document.values, target) == old:  # Otherwise the copy has been given a value of its own.
            _put(document.values, target, copy.deepcopy(value))
    return None if old is ABSENT else old


def _put(section: Any, key: str, value: Any) -> None:
    parts = key.split('.')
    for depth, name in enumerate(parts):
        parent = '.'.join(parts[:depth])
        index: Any = name
        if isinstance(section, list):
            if name not in map(str, range(len(section))):
                raise ConfigError(key, f'{parent} is a list of {len(section)}; count its items from 0.')
            index = int(name)
        elif not isinstance(section, dict):
            raise ConfigError(key, f'cannot be set, since {parent} is {section!r:.60} and not a section.')
        elif section.get(name) is None:
            section[name] = {} if depth < len(parts) - 1 else None
        if depth == len(parts) - 1:
            section[index] = merged(section[index], value)
        section = section[index]
