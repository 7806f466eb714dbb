"""Hydra's composition: the ``defaults`` list, its groups, and ``# @package``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imoe.arguments import join_keys
from imoe.compat.bases import Composer
from imoe.compat.reader import SUFFIXES, Document, read_yaml
from imoe.errors import UserError

_SELF = '_self_'


def with_groups(path: Path, choices: Mapping[str, Any]) -> tuple[Document, set[str]]:
    """The file with those of its ``defaults``.

    Args:
        choices: What the command line sets. A group's name swaps its file, or adds the group.

    Returns:
        The document, and those keys of ``choices`` that were taken as groups.
    """
    names = {key.lstrip('+'): option for key, option in choices.items() if not isinstance(option, dict)}
    groups = _HydraComposer(path.parent, names)
    groups.add_file(path, '', '', ())
    for group, option in names.items():
        if group not in groups.used and isinstance(option, str) and os.path.isdir(path.parent / group):
            file = _option_file(path.parent / group, option)
            if file.parent == path.parent / group and os.path.isfile(file):
                groups.add_file(file, group, group.replace('/', '.'), (path,))
                groups.used.add(group)
    return groups.document, {key for key in choices if key.lstrip('+') in groups.used & names.keys()}


def main_file_of(path: Path) -> Path | None:
    """The config, if any, whose ``defaults`` list names the folder of ``path`` as a group."""
    folder = path.resolve().parent
    for file in sorted(file for file in folder.parent.glob('*.y*ml') if file.suffix in SUFFIXES)[:20]:
        try:
            defaults = read_yaml(file).values.get('defaults')
        except UserError:
            continue
        if isinstance(defaults, list) and any(isinstance(d, dict) and folder.name in d for d in defaults):
            return file
    return None


def _option_file(folder: Path, option: str) -> Path:
    names = [option] if option.endswith(SUFFIXES) else [option + suffix for suffix in SUFFIXES]
    return next((folder / name for name in names if os.path.isfile(folder / name)), folder / names[0])


class _HydraComposer(Composer):
    def __init__(self, root: Path, choices: Mapping[str, Any]) -> None:
        super().__init__()
        self.root = root
        self.choices = choices
        self.overrides: dict[str, Any] = {}
        self.used: set[str] = set()

    def add_file(
        self, path: Path, group: str, package: str, parents: tuple[Path, ...], placed: bool = False
    ) -> None:
        """Merge a file of ``group`` under ``package``, or where its header says unless it is ``placed``."""
        file = self.read(path, parents, 'defaults')
        if file.package and not placed:
            words = {'_global_': '', '_group_': group.replace('/', '.'), '_name_': path.stem}
            package = '.'.join(filter(None, (words.get(part, part) for part in file.package.split('.'))))
        entries = file.values.pop('defaults', None) or []
        if not isinstance(entries, list):
            raise UserError(f'{path}: defaults: found {entries!r:.60}, expected a list.')
        entries = [_parse_default(entry, path) for entry in entries]
        overrides = {_group_path(group, name): option for word, name, option in entries if word == 'override'}
        self.overrides = overrides | self.overrides
        if ('', '', _SELF) not in entries:
            entries.append(('', '', _SELF))
        for word, name, option in entries:
            if (name, option) == ('', _SELF):
                self.add(file, package)
            elif word != 'override' and name.lstrip('/').split('/')[0] != 'hydra':  # Its logging, launcher...
                self.add_entry(word, name, option, group, package, (*parents, path))
        for name in overrides.keys() - self.used:
            if name.split('/')[0] != 'hydra' and not group:
                raise UserError(f'{path}: defaults overrides the group {name}, which no defaults list names.')

    def add_entry(
        self, word: str, name: str, option: Any, group: str, package: str, parents: tuple[Path, ...]
    ) -> None:
        key = _group_path(group, name)
        if name:
            option = self.choices.get(key, self.overrides.get(key, option))
            self.used.add(key)
            name, at, target = name.partition('@')
        else:  # A file rather than a group, such as `- base` or `- model/large`.
            option, at, target = option.partition('@')
            name, slash, option = option.rpartition('/')
            name = name or slash
        if option == '???':
            raise UserError(f'{parents[-1]}: defaults leaves {key} open. Choose with --set {key}=NAME.')
        inner = target if at else name.strip('/').replace('/', '.')
        if inner.startswith('_global_'):
            package, inner = '', inner.removeprefix('_global_').lstrip('.')
        package = package if inner in ('', '_here_') else join_keys(package, inner)
        group = _group_path(group, name)
        if option is None:
            return
        for choice in option if isinstance(option, list) else [option]:
            path = _option_file(self.root / group, str(choice))
            if word != 'optional' or os.path.isfile(path):
                self.add_file(path, group, package, parents, placed=bool(at))


def _parse_default(entry: Any, path: Path) -> tuple[str, str, Any]:
    """An item of ``defaults`` as (``optional``, ``override`` or nothing; the group, if any; the option)."""
    if isinstance(entry, str):
        return '', '', entry
    if isinstance(entry, dict) and len(entry) == 1:
        ((label, option),) = entry.items()
        word, _, name = label.rpartition(' ')
        if name and word in ('', 'optional', 'override') and isinstance(option, str | int | list | None):
            return word, name, option
    raise UserError(f'{path}: defaults: found {entry!r:.60}, expected _self_, a file name or "group: name".')


def _group_path(group: str, name: str) -> str:
    return (name if name.startswith('/') else f'{group}/{name}').strip('/')
