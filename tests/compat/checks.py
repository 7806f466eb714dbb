"""What must hold for every translator."""

import copy
import json
from pathlib import Path

from imoe.compat.translation import compose, translate
from imoe.errors import UserError


def other_values(value):
    """Values of the same kind, of which a key should accept at least one."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [other for other in (value * 2, value + 1, value // 2, value - 1, 2) if other != value]
    if isinstance(value, float):
        return [value / 2, value * 2] if value else [0.25]
    if isinstance(value, str):
        return [value + 'x']
    if isinstance(value, list) and value:
        return [*([*value[:-1], last] for last in other_values(value[-1])), value[:-1]]
    if isinstance(value, dict) and value:
        return [{**value, name: other} for name, item in value.items() for other in other_values(item)]
    return [2, 0.25, 'x', True, ['x']]


def assert_every_mapped_key_matters(path, sets=(), alternatives=None, world_size=1):
    """Change each mapped key of the file in turn, and require another native config.

    A key of which imoe has only one value must be refused by name instead. A key that cannot change alone,
    such as a width that others must equal, may be refused too, but must then be listed in ``alternatives``.

    Args:
        alternatives: The value to try, by key, where a guess will not do. ``*`` stands for a list's index.
    """
    composed = compose(Path(path), sets, world_size)
    original = translate(copy_of(composed), world_size, str(path))
    mapped, failures = original.report.having('mapped'), []
    assert mapped
    for entry in mapped:
        pattern = '.'.join('*' if part.isdigit() else part for part in entry.key.split('.'))
        given = [alternatives[key] for key in (entry.key, pattern) if key in (alternatives or {})][:1]
        outcomes = []
        for value in given or other_values(entry.value):
            try:
                if ', through ' in entry.detail:  # It acts while the file is composed.
                    changed = compose(Path(path), [*sets, f'{entry.key}={json.dumps(value)}'], world_size)
                else:
                    changed = copy_of(composed, entry.key, value)
                config = translate(changed, world_size, 'file').config
            except UserError as error:
                if (entry.fixed or given) and entry.key in str(error):
                    break
                outcomes.append(f'{value!r} is refused: {error}')
            else:
                if config != original.config:
                    break
                outcomes.append(f'{value!r} changes nothing')
        else:
            failures.append(f'{entry.key} = {entry.value!r}: {outcomes[0]}')
    assert not failures, '\n'.join(failures)


def copy_of(composed, key=None, value=None):
    section = values = copy.deepcopy(composed.values)
    if key:
        *parents, last = key.split('.')
        for name in parents:
            section = section[int(name) if isinstance(section, list) else name]
        section[int(last) if isinstance(section, list) else last] = value
    return composed._replace(values=values)
