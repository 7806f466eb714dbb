"""Read one YAML file into plain data, in bounded time and without running anything in it.

PyYAML parses. The values are built here, since its own constructors expand without limit and keep the last of
two equal keys in silence.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from imoe.arguments import join_keys
from imoe.compat.arithmetic import calculate
from imoe.errors import UserError, suggest
from imoe.limits import MOST_DIGITS
from imoe.storage.reading import read_text

SUFFIXES = ('.yaml', '.yml')
MOST_VALUES = 50_000
DEEPEST = 40
_MOST_BYTES = 2**18
_LONGEST_NAME = 1024  # As YAML allows a key on one line.
_TAG = 'tag:yaml.org,2002:'
_SCALARS = {_TAG + name for name in ('null', 'bool', 'int', 'float', 'str')}
_INVISIBLE = {'\t': 'Use spaces, not tabs', '\xa0': 'Replace the no-break space with a plain one'}
_INCLUDE_KEYS = ('_BASE_', 'base_config', 'defaults')


class Repeated(NamedTuple):
    """The last of a key's differing values. Only the format knows whether the choice matters."""

    value: Any
    problem: str


@dataclass
class Document:
    """A file's content.

    Attributes:
        aliases: Pairs of dotted keys: where a value is written, and where an alias repeats it.
        package: What a leading ``# @package`` comment names.
    """

    values: Any
    aliases: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    package: str | None = None


def is_yaml(path: str | os.PathLike) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def read_yaml(path: Path, origin: str = '') -> Document:
    """The file, whose top level must be a mapping. ``origin`` says who named it, should it be missing."""
    try:
        if not path.is_file():
            siblings = [file.name for file in path.parent.glob('*') if file.suffix in SUFFIXES]
            hint = f' {suggest(path.name, siblings)}' if siblings else ''
            raise UserError(f'{path}{origin}: no such config file.{hint}')
        with path.open('rb') as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f'{path}{origin}: cannot be read: {error.strerror}.') from None
    document = parse_yaml(data, str(path))
    document.values = {} if document.values is None else document.values
    if not isinstance(document.values, dict):
        raise UserError(f'{path}: found {document.values!r:.60}, expected lines of the form "key: value".')
    return document


def parse_yaml(data: bytes | str, name: str) -> Document:
    """``name`` stands for the text in messages."""
    check_size(data, name)
    text = data if isinstance(data, str) else read_text(name, data)
    check_size(text, name)  # It may have been compressed.
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = f' ({error.context}, line {error.context_mark.line + 1})' if error.context_mark else ''
        line = mark.line if mark else 0
        nearby = ''.join(str(mark and mark.buffer).splitlines()[max(line - 1, 0) : line + 1])
        hint = ''.join(f' {cure}.' for char, cure in _INVISIBLE.items() if char in nearby)
        raise UserError(f'{name}, line {line + 1}: {error.problem}{context}.{hint}') from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        detail = str(error).splitlines()[0]
        raise UserError(f'{name}: is not YAML text ({detail}).') from None
    builder = _ValueBuilder(loader, name)
    values = None if root is None else builder.build(root, '', ())
    return Document(values, builder.aliases, builder.warnings, _package(text))


def check_size(content: bytes | str, name: str) -> None:
    if len(content) > _MOST_BYTES:
        raise UserError(f'{name}: is larger than a config may be, {_MOST_BYTES // 1024} KiB.')


def _package(text: str) -> str | None:
    for line in filter(None, map(str.strip, text.splitlines())):
        if not line.startswith('#'):
            break
        if found := re.match(r'#\s*@package\s+(\S+)', line):
            return found[1]
    return None


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > DEEPEST:
            problem = f'is nested more than {DEEPEST} deep'
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# YAML 1.1 wants a point and a signed exponent, and so takes 1e-6 for text.
_Loader.add_implicit_resolver(
    _TAG + 'float',
    re.compile(r'[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)[eE][-+]?[0-9]+$'),
    list('-+.0123456789'),
)


class _ValueBuilder:
    """Turns nodes into values. Each alias becomes a copy, and counts as one."""

    def __init__(self, loader: _Loader, name: str) -> None:
        self.loader = loader
        self.name = name
        self.aliases: list[tuple[str, str]] = []
        self.warnings: list[str] = []
        self.anchor_keys: dict[yaml.Node, str] = {}
        self.size = 0

    def build(self, node: yaml.Node, key: str, outer: tuple[yaml.Node, ...]) -> Any:
        self.size += 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)
        if self.size > MOST_VALUES:
            self.refuse(node, f'with its aliases written out, the file holds over {MOST_VALUES:,} values')
        if node in outer:
            self.refuse(node, 'this anchor holds an alias of itself, which is a cycle')
        if len(outer) >= DEEPEST:
            self.refuse(node, f'is nested more than {DEEPEST} deep')
        if self.anchor_keys.setdefault(node, key) != key:
            self.aliases.append((self.anchor_keys[node], key))
        outer = (*outer, node)
        if node.tag == _TAG + 'python/object/apply:eval':
            return self.arithmetic(node)
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + 'map':
            return self.mapping(node, key, outer)
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + 'seq':
            return [self.build(item, join_keys(key, str(n)), outer) for n, item in enumerate(node.value)]
        return self.scalar(node)

    def scalar(self, node: yaml.Node) -> Any:
        tag = node.tag.replace(_TAG, '!!')
        if isinstance(node, yaml.ScalarNode) and tag in ('!!timestamp', '!!value'):  # A date, or a lone =.
            return node.value
        if not (isinstance(node, yaml.ScalarNode) and node.tag in _SCALARS):
            self.refuse(node, f'the tag {tag} is not accepted: a config holds plain data, and runs no code')
        if not node.style and (':\xa0' in node.value or node.value.strip('\xa0') != node.value):
            self.refuse(node, f'found {node.value!r:.60}. ' + _INVISIBLE['\xa0'])
        if tag in ('!!int', '!!float') and len(node.value) > MOST_DIGITS:
            self.refuse(node, f'this number has more than {MOST_DIGITS} digits')
        try:
            return self.loader.construct_object(node)
        except (ValueError, LookupError):
            self.refuse(node, f'{node.value!r:.60} is not a valid {tag}')

    def arithmetic(self, node: yaml.Node) -> int | float:
        if not (isinstance(node, yaml.SequenceNode) and [type(n) for n in node.value] == [yaml.ScalarNode]):
            self.refuse(node, 'the eval tag takes one expression in a list, such as ["160/224"]')
        text = node.value[0].value
        try:
            return calculate(text)
        except ValueError as error:
            self.refuse(node, f'the eval tag takes plain arithmetic, not {text!r:.60}: {error}')

    def mapping(self, node: yaml.MappingNode, key: str, outer: tuple[yaml.Node, ...]) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for label, item in node.value:
            if not isinstance(label, yaml.ScalarNode):
                self.refuse(label, 'a key must be a plain name')
            name = label.value
            if len(name) > _LONGEST_NAME:
                self.refuse(label, f'this key has more than {_LONGEST_NAME:,} characters')
            if label.tag == _TAG + 'merge' and name not in lines:
                sources = item.value if isinstance(item, yaml.SequenceNode) else [item]
                for source in reversed(sources):
                    if source.tag != _TAG + 'map' or not isinstance(source, yaml.MappingNode):
                        self.refuse(label, '<< takes an alias of a section, or a list of them')
                    inherited |= self.build(source, key, outer)
            else:
                if label.tag != _TAG + 'merge':
                    self.scalar(label)  # For its tag.
                value = self.build(item, join_keys(key, name), outer)
                own[name] = self.repeat(label, lines[name], own.get(name), value) if name in lines else value
            lines[name] = label.start_mark.line + 1
        return inherited | own

    def repeat(self, label: yaml.Node, line: int, earlier: Any, value: Any) -> Any:
        problem = f'duplicate key {label.value}, which line {line} has already'
        if repr(earlier) == repr(value):
            self.warnings.append(f'{self.place(label)}: {problem}, with the same value.')
            return value
        if label.value in _INCLUDE_KEYS or any(isinstance(v, dict | list) for v in (earlier, value)):
            self.refuse(label, f'{problem}. Keep one')
        return Repeated(value, f'{self.place(label)}: {problem}')

    def place(self, node: yaml.Node) -> str:
        return f'{self.name}, line {node.start_mark.line + 1}'

    def refuse(self, node: yaml.Node, problem: str) -> NoReturn:
        raise UserError(f'{self.place(node)}: {problem}.') from None
