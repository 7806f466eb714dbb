"""Write a config as Python source that reads back equal, and compare two configs."""

import itertools
import keyword
import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from imoe.arguments import join_keys
from imoe.config.imports import private_folder
from imoe.config.nesting import check_nesting
from imoe.errors import ConfigError

_WIDTH = 100


def dump_config(config: Config | Mapping[str, Any]) -> str:
    """The source of a file that stands alone and gives ``config``."""
    check_nesting(dict(config.items()))
    imports: set[str] = set()
    lines = [f'{name} = {_format(value, name, imports, 0, len(name) + 3)}' for name, value in config.items()]
    return '\n'.join([*import_lines(imports), *lines, ''])


def import_lines(modules: set[str]) -> list[str]:
    """The statements by which a config in any folder imports these modules."""
    folders = sorted({folder for module in modules if (folder := private_folder(module))})
    search = ['import sys', f'sys.path += {_format(folders, "", modules, 0, 12)}'] if folders else []
    return [*search, *(f'import {module}' for module in sorted(modules))]


def to_plain(value: Any, key: str = '') -> Any:
    """``value`` as plain data: paths become strings, and classes and functions their dotted names."""
    if isinstance(value, Mapping):
        return {name: to_plain(item, join_keys(key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_plain(item, key) for item in value]
    scalar = _scalar(value)
    return '.'.join(_importable(value, key)) if scalar is NotImplemented else scalar


def is_name(key: Any) -> bool:
    """Whether a key can be written as a variable, or as an argument of ``dict``."""
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def _format(value: Any, key: str, imports: set[str], indent: int, used: int) -> str:
    """``used`` is the width of what already stands on the line."""
    if isinstance(value, Mapping):
        named = all(map(is_name, value))
        opening, closing = ('dict(', ')') if named else '{}'
        labels = {n: f'{n}=' if named else f'{_format(n, key, imports, indent, 0)}: ' for n in value}
        items = [(labels[n], join_keys(key, str(n)), v) for n, v in value.items()]
    elif isinstance(value, list | tuple | range):
        opening, closing = '()' if isinstance(value, tuple) else '[]'
        items = [('', key, item) for item in value]
    else:
        return format_leaf(value, key, imports)
    inner = indent + 4
    parts = [label + _format(v, k, imports, inner, inner + len(label)) for label, k, v in items]
    line = opening + ', '.join(parts) + (',' if opening == '(' and len(parts) == 1 else '') + closing
    if '\n' not in line and used + len(line) <= _WIDTH:
        return line
    return '\n'.join([opening, *(f'{" " * inner}{part},' for part in parts), ' ' * indent + closing])


def format_leaf(value: Any, key: str, imports: set[str]) -> str:
    """A class or a function is named through its module, which is added to ``imports``."""
    scalar = _scalar(value)
    if scalar is NotImplemented:
        module, name = _importable(value, key)
        module = _outermost(module, name, value)
        imports.add(module)
        return f'{module}.{name}'
    if isinstance(scalar, float) and not math.isfinite(scalar):
        return f"float('{scalar}')"
    return repr(scalar).replace('{{', r'{\x7b')  # MMEngine would take the braces for a placeholder.


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else NotImplemented


def _importable(value: Any, key: str) -> tuple[str, str]:
    """The module and name under which ``value``, such as a class or a torch dtype, can be imported."""
    module = getattr(value, '__module__', None) or type(value).__module__
    name = getattr(value, '__name__', None) or repr(value).rpartition('.')[2]
    if getattr(sys.modules.get(module), name, None) is not value:
        raise ConfigError(
            key,
            f'found {value!r}, which cannot be saved with the run. A config holds numbers, strings, lists, '
            'dicts, and classes or functions that it imports from a module.',
        )
    return module, name


def _outermost(module: str, name: str, value: Any) -> str:
    """The first package on the way to ``module`` that has the value. ``torch.optim`` hides its modules."""
    packages = itertools.accumulate(module.split('.'), join_keys)
    return next(package for package in packages if getattr(sys.modules.get(package), name, None) is value)
