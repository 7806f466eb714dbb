"""What a config's source text says without being run: its bases, and the names that it sets and reads."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from imoe.errors import UserError, suggest


@dataclass
class Source:
    """One config file."""

    path: Path
    bases: list['Source']
    assigned: set[str]
    read: set[str]

    def lineage(self) -> list['Source']:
        """All the files that this one inherits from, then itself."""
        return [source for base in self.bases for source in base.lineage()] + [self]


def read_source(path: Path, heirs: tuple[Path, ...] = ()) -> Source:
    """Parse ``path`` and its bases. ``heirs`` are the files that led here."""
    if path.resolve() in [heir.resolve() for heir in heirs]:
        raise UserError('_base_ goes round in a cycle: ' + ' -> '.join(map(str, (*heirs, path))))
    tree = _parse(path, f' (named in _base_ of {heirs[-1]})' if heirs else '')
    bases = [read_source(path.parent / base, (*heirs, path)) for base in _base_names(tree, path)]
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == '_base_':
            read.add(node.attr)
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == '_base_':
            read.add(ast.unparse(node.slice).strip('\'"'))
        elif isinstance(node, ast.alias):  # An import is no setting, even if nothing uses it.
            read.add(node.asname or node.name)
    return Source(path, bases, assigned, read)


def _parse(path: Path, origin: str) -> ast.Module:
    if not path.is_file():
        siblings = [file.name for file in path.parent.glob('*.py')]
        hint = f' {suggest(path.name, siblings)}' if siblings else ''
        raise UserError(f'{path}{origin}: no such config file.{hint}')
    if path.suffix != '.py':  # MMEngine's YAML reader would run whatever code the file names.
        raise UserError(f'{path}{origin}: a config is a Python file, ending in .py.')
    try:
        text = path.read_text(encoding='utf-8-sig')
        return ast.parse(re.sub(r'\{\{\s*\$[^{}]*\}\}', '0', text), str(path))  # {{$VARIABLE:default}}
    except UnicodeDecodeError:
        raise UserError(f'{path}: is not UTF-8 text. Save it as UTF-8.') from None
    except SyntaxError as error:
        raise UserError(f'{path}, line {error.lineno}: {error.msg}') from None
    except (OSError, ValueError) as error:
        raise UserError(f'{path}: cannot be read: {error}') from None


def _base_names(tree: ast.Module, path: Path) -> list[str]:
    found = [
        node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == '_base_'
    ]
    try:
        (value,) = [ast.literal_eval(node) for node in found] or [[]]
    except ValueError:
        value = None
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f'{path}: set _base_ once, to a path or a list of paths, written out as strings.')
    return [re.sub(r'\{\{\s*fileDirname\s*\}\}', '.', name) for name in names]
