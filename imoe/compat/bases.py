"""Files that inherit from others: Uni-Perceiver's ``_BASE_`` and MindFormers' ``base_config``."""

import ast
import json
import warnings
from pathlib import Path
from typing import Any

from imoe.arguments import join_keys
from imoe.compat.reader import Document, read_yaml
from imoe.compat.tree import merged
from imoe.errors import UserError

_MOST_FILES = 64


class Composer:
    """Merges files into ``document``, each over those before it: sections merge, and all else is replaced."""

    def __init__(self) -> None:
        self.document = Document({})
        self._count = 0

    def read(self, path: Path, parents: tuple[Path, ...], include_key: str) -> Document:
        """``parents`` are the files that led here, by their key ``include_key``."""
        self._count += 1
        if self._count > _MOST_FILES:
            raise UserError(f'{parents[0]}: {include_key} brings in more than {_MOST_FILES} files.')
        file = read_yaml(path, f' (named in {include_key} of {parents[-1]})' if parents else '')
        if any(path.samefile(other) for other in parents):
            raise UserError(
                f'{include_key} goes round in a cycle: ' + ' -> '.join(map(str, (*parents, path)))
            )
        return file

    def add(self, file: Document, package: str = '') -> None:
        """Merge ``file`` under the dotted key ``package``."""
        values = file.values
        for name in reversed(package.split('.') if package else []):
            values = {name: values}
        self.document.values = merged(self.document.values, values)
        self.document.aliases += [(join_keys(package, a), join_keys(package, b)) for a, b in file.aliases]
        self.document.warnings += file.warnings


def with_bases(path: Path, key: str) -> Document:
    """The file over those that its ``key`` names, relative to itself."""
    composer = Composer()

    def add(path: Path, parents: tuple[Path, ...]) -> None:
        file = composer.read(path, parents, key)
        named = file.values.pop(key, None) or []
        for base in named if isinstance(named, list) else [named]:
            if not isinstance(base, str) or '\0' in base:
                raise UserError(f'{path}: {key}: found {base!r:.60}, expected the name of a file.')
            add(path.parent / (Path(base).expanduser() if base.startswith('~/') else base), (*parents, path))
        composer.add(file)

    add(path, ())
    return composer.document


def python_literal(value: Any) -> Any:
    """Uni-Perceiver reads a string such as ``'(0.9, 0.95)'`` or ``'None'`` as a Python literal."""
    if not isinstance(value, str) or len(value) > 2000:
        return value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            return json.loads(json.dumps(ast.literal_eval(value)))  # Tuples become lists; sets are refused.
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return value
