"""What a config's source text says without being run: its bases, and the names that it sets and reads."""

import ast
import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imoe.config.shipped import PREFIX, shipped_path, suggest_shipped
from imoe.errors import UserError, suggest
from imoe.limits import MOST_CONFIG_FILES
from imoe.logs import logger

_SCOPES = (
    ast.FunctionDef,
    ast.ClassDef,
    ast.Lambda,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)


@dataclass
class Source:
    """One config file.

    Attributes:
        mmengine_form: If it inherits in a way that only MMEngine's reader knows, what a native one would do.
    """

    path: Path
    bases: list['Source']
    assigned: set[str]
    read: set[str]
    mmengine_form: str = ''

    def lineage(self) -> list['Source']:
        """All the files that this one inherits from, then itself."""
        return [source for base in self.bases for source in base.lineage()] + [self]


def read_source(path: Path) -> Source:
    """Parse ``path`` and its bases."""
    return _read(path, {}, [])


def _read(path: Path, heirs: dict[Path, Path], opened: list[Path]) -> Source:
    """``heirs`` are the files that led here, by their resolved paths. ``opened`` are all so far."""
    chain = [*heirs.values(), path]
    if path.resolve() in heirs:
        raise UserError('_base_ goes round in a cycle: ' + ' -> '.join(map(str, chain)))
    opened.append(path)
    if len(opened) > MOST_CONFIG_FILES:
        raise UserError(
            f'{chain[0]}: with _base_ it has more than {MOST_CONFIG_FILES} files, which is the limit.'
        )
    source = Source(path, [], set(), set())
    try:
        tree = _parse(path, f' (named in _base_ of {chain[-2]})' if heirs else '')
        _refuse_unread_forms(tree, path)
        names = _base_names(tree, path) + _imported_bases(tree, source)
        _scan(tree, source, frozenset())
    except (RecursionError, MemoryError):  # The latter is how Python's parser says the same.
        raise UserError(f'{path}: an expression in it is nested too deep for Python to read.') from None
    for key in repeated_keys(tree):
        logger.warning(
            f'{path}, line {key.lineno}: the key {key.value!r} is given twice. The last one counts.'
        )
    for name in [name for name in names if '::' in name and not name.startswith(PREFIX)]:
        source.mmengine_form = f"{path}: {name} is not imoe's. A base in a package starts with {PREFIX}."
        names.remove(name)
    heirs = heirs | {path.resolve(): path}
    source.bases = [_read(_base_path(name, path), heirs, opened) for name in names]
    return source


def repeated_keys(tree: ast.AST) -> Iterator[ast.Constant]:
    """Those that a ``{...}`` gives a second time. Python keeps the last without a word."""
    literals = [node for node in ast.walk(tree) if isinstance(node, ast.Dict)]
    for literal in literals:
        seen = set()
        for key in literal.keys:
            if isinstance(key, ast.Constant):
                if key.value in seen:
                    yield key
                seen.add(key.value)


def _base_path(name: str, heir: Path) -> Path:
    """The file that an item of ``_base_`` in ``heir`` stands for."""
    if name.startswith(PREFIX):
        return shipped_path(name, f' (named in _base_ of {heir})')
    return heir.parent / name


def _scan(node: ast.AST, source: Source, local: frozenset[str], changed: bool = False) -> None:
    """Note the top-level names under ``node``. Changing a value in place sets its name, and reads nothing."""
    changed = changed or isinstance(getattr(node, 'ctx', None), ast.Store)
    if name := _variable(node):
        if name not in local:
            (source.assigned if changed else source.read).add(name)
        return
    if isinstance(node, _SCOPES):
        local |= _names_set(node) | {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
    # Imports, classes and loop variables are no settings, even if nothing uses them.
    if isinstance(node, ast.alias | ast.ClassDef):
        source.read.add(getattr(node, 'asname', None) or node.name)
    elif isinstance(node, ast.For):
        source.read |= _names_set(node.target) - local
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # Such as model.update(...).
        _scan(node.value.func, source, local, isinstance(node.value.func, ast.Attribute))
        node = ast.List([*node.value.args, *(keyword.value for keyword in node.value.keywords)], ast.Load())
    for child in ast.iter_child_nodes(node):
        _scan(child, source, local, changed and child is getattr(node, 'value', None))


def _variable(node: ast.AST) -> str | None:
    """The name in ``name``, ``_base_.name`` or ``_base_['name']``."""
    if isinstance(node, ast.Attribute | ast.Subscript) and ast.unparse(node.value) == '_base_':
        return node.attr if isinstance(node, ast.Attribute) else ast.unparse(node.slice).strip('\'"')
    return node.id if isinstance(node, ast.Name) else None


def _names_set(tree: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _refuse_unread_forms(tree: ast.Module, path: Path) -> None:
    for node in tree.body:
        if isinstance(node, ast.AnnAssign) and node.value is None:
            raise UserError(
                f'{path}, line {node.lineno}: {ast.unparse(node)!r} sets nothing. Use =, not a colon.'
            )


def _imported_bases(tree: ast.Module, source: Source) -> list[str]:
    """The files that ``with read_base()`` imports by relative names. It notes the form in ``source``."""
    names = []
    for block in tree.body:
        if isinstance(block, ast.With) and 'read_base' in ast.unparse(block.items[0]):
            advice = "instead of read_base(), use _base_ = ['file.py']."
            source.mmengine_form = f'{source.path}, line {block.lineno}: {advice}'
            for node in block.body:
                if isinstance(node, ast.ImportFrom) and node.level and node.module:
                    names.append('../' * (node.level - 1) + node.module.replace('.', '/') + '.py')
    return [name for name in names if (source.path.parent / name).is_file()]  # MMEngine reports the others.


def _parse(path: Path, origin: str) -> ast.Module:
    if not path.is_file():
        raise UserError(f'{path}{origin}: no such config file. {_nearest(path, bool(origin))}'.rstrip())
    if path.suffix != '.py':  # MMEngine's YAML reader would run whatever code the file names.
        advice = 'Run imoe convert-config on it.' if origin else 'imoe.compat.load_config reads YAML.'
        hint = f' {advice}' if path.suffix in ('.yaml', '.yml') else ''
        raise UserError(f'{path}{origin}: a config is a Python file, ending in .py.{hint}')
    try:
        text = path.read_text(encoding='utf-8-sig')
        return ast.parse(re.sub(r'\{\{\s*\$[^{}]*\}\}', '0', text), str(path))  # {{$VARIABLE:default}}
    except UnicodeDecodeError:
        raise UserError(f'{path}: is not UTF-8 text. Save it as UTF-8.') from None
    except SyntaxError as error:
        place = f'{path}, line {error.lineno}' if error.lineno else path
        raise UserError(f'{place}: {error.msg}') from None
    except (OSError, ValueError) as error:
        raise UserError(f'{path}: cannot be read: {error}') from None


def _nearest(path: Path, as_base: bool) -> str:
    """A sentence about what may have been meant: a file of the user's rather than a shipped one."""
    siblings = [file.name for file in (path if path.is_dir() else path.parent).glob('*.py')]
    is_near = path.is_dir() or difflib.get_close_matches(path.name, siblings, cutoff=0.75)
    if not is_near and (shipped := suggest_shipped(path, as_base)):
        return shipped
    if siblings:
        return suggest(path.name, siblings)
    return '' if as_base else '`imoe configs` lists the shipped ones.'


def _base_names(tree: ast.Module, path: Path) -> list[str]:
    found = [
        node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == '_base_'
    ]
    try:
        (value,) = [_literal(node) for node in found] or [[]]
    except (ValueError, TypeError):
        value = None
    names = value if isinstance(value, list) else [value]
    elsewhere = not found and '_base_' in _names_set(tree)  # Under an if, say, where MMEngine does not look.
    if elsewhere or not all(isinstance(name, str) for name in names):
        raise UserError(f'{path}: set _base_ once, at the top level, to a string or a list of strings.')
    return [re.sub(r'\{\{\s*fileDirname\s*\}\}', '.', name) for name in names]


def _literal(node: ast.expr) -> Any:
    """Published configs join a long name from parts, with ``+``."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _literal(node.left) + _literal(node.right)
    return list(map(_literal, node.elts)) if isinstance(node, ast.List) else ast.literal_eval(node)
