"""Write a translated config as Python that a person can edit, in the style of imoe's own configs."""

import builtins
import math
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from imoe.compat.tree import entries
from imoe.config.dump import format_leaf, import_lines, is_name
from imoe.config.settings import KEYS

_WIDTH = 110
_SECTIONS = {
    'Model': 'custom_imports default_scope model model_transforms load_from',
    'Data': 'train_data val_data test_data',
    'Optimisation': 'optimizer optimizer_config auto_scale_lr lr_config is_lr_accumulation '
    'gradient_accumulation_steps fp16 bf16',
    'Length, evaluation and records': 'by_iter total_iters max_iter total_epochs eval_iter_period '
    'eval_epoch_period eval_begin checkpoint_config log_config log_level custom_hooks',
}
_DATA = _SECTIONS['Data'].split()


def write_source(config: Mapping[str, Any], origin: str, notes: Mapping[str, Sequence[str]]) -> str:
    """The text of a file that gives ``config``, under a comment with the rest."""
    writer = _Writer(config)
    placed = {key: title for title, keys in _SECTIONS.items() for key in keys.split()}
    sections: dict[str, list[str]] = {title: [] for title in (*_SECTIONS, 'Runtime')}
    for key in dict.fromkeys([*(key for key in placed if key in config), *config]):
        sections[placed.get(key, 'Runtime')].append(writer.statement(key, config[key]))
    sections = {'Values that are used more than once': writer.definitions, **sections}
    blocks = ['\n'.join([f'# {title}', *lines]) for title, lines in sections.items() if lines]
    imports = '\n'.join(import_lines(writer.imports))
    return '\n\n'.join(filter(None, [_header(origin, notes), imports, *blocks])) + '\n'


def _header(origin: str, notes: Mapping[str, Sequence[str]]) -> str:
    def comment(text: str, first: str = '# ', rest: str = '# ') -> list[str]:
        # MMEngine takes double braces for a placeholder, even in a comment.
        text = re.sub(r'\{(?=\{)', '{ ', ''.join(char if char.isprintable() else ' ' for char in text))
        return textwrap.wrap(
            text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
        )

    # Two fixed lines come first, since Python looks there for the name of an encoding.
    lines = ['# Written by `imoe convert-config`, and yours to edit.', '#', *comment(origin)]
    for heading, sentences in notes.items():
        lines += ['#', f'# {heading}:']
        for sentence in sentences:
            lines += comment(sentence, '# - ', '#   ')
    return '\n'.join(lines)


class _Writer:
    """Formats values as ruff would, and gives a name to those that are repeated."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.definitions: list[str] = []
        self.imports: set[str] = set()
        self.names: dict[tuple[str, str], str] = {}
        self.users: dict[tuple[str, str], list[tuple[str, ...]]] = defaultdict(list)
        for section, value in config.items():
            self.count(value, (section,))

    def count(self, value: Any, place: tuple[str, ...]) -> None:
        key = place[-1]
        users = self.users[key, repr(value)]
        users.append(place)
        if len(users) > 1 and self.is_shared(value, key):
            return  # What is in it will be written once.
        for name, item in entries(value).items():
            self.count(item, (*place, name if isinstance(value, Mapping) and isinstance(name, str) else ''))

    def is_shared(self, value: Any, key: str) -> bool:
        """Equal values under equal keys, if long, or if sizes on which model and data must agree."""
        users = [place[0] for place in self.users[key, repr(value)]]
        if len(users) < 2 or not is_name(key) or key == 'type' or key in users:
            return False
        if type(value) is int:
            return value > 1 and 'model' in users and any(section in users for section in _DATA)
        return len(repr(value)) >= 36 or (isinstance(value, str) and '/' in value)

    def statement(self, name: str, value: Any) -> str:
        text = self.literal(value, 0, len(name) + 3)
        if '\n' not in text and _width(f'{name} = {text}') > _WIDTH >= _width(text) + 4:
            text = f'(\n    {text}\n)'
        return f'{name} = {text}'

    def value(self, value: Any, key: str, indent: int, used: int) -> str:
        if not self.is_shared(value, key):
            return self.literal(value, indent, used)
        if (key, repr(value)) not in self.names:
            name = self.names[key, repr(value)] = self.free_name(key, self.users[key, repr(value)])
            self.definitions.append(self.statement(name, value))
        return self.names[key, repr(value)]

    def free_name(self, key: str, places: list[tuple[str, ...]]) -> str:
        """The key, after the task or split that uses the value if the key has other values too."""
        if sum(name == key and len(users) > 1 for (name, _), users in self.users.items()) > 1:
            tasks = {
                place[2].split('_')[0].lower() for place in places if place[1:2] == ('tasks',) and place[2:]
            }
            owner = tasks.pop() if len(tasks) == 1 else places[0][0].removesuffix('_data')
            key = f'{owner}_{key}' if is_name(owner) else key
        stem = f'shared_{key}' if key in KEYS or key[0] == '_' or hasattr(builtins, key) else key
        names = (stem, *(f'{stem}_{number}' for number in range(2, len(self.names) + 2)))
        return next(name for name in names if name not in self.names.values())

    def literal(self, value: Any, indent: int, used: int) -> str:
        """``used`` is the width of what else stands on the line."""
        if isinstance(value, Mapping):
            named = all(map(is_name, value))
            opening, closing = ('dict(', ')') if named else '{}'
            items = [(f'{n}=' if named else f'{_scalar(n)}: ', n, item) for n, item in value.items()]
        elif isinstance(value, list | tuple | range):
            opening, closing = '()' if isinstance(value, tuple) else '[]'
            items = [('', '', item) for item in value]
        elif value is None or type(value) in (bool, int, float, str):
            return _scalar(value)
        else:
            return format_leaf(value, '', self.imports)
        inner = indent + 4
        parts = [label + self.value(v, k, inner, inner + _width(label) + 1) for label, k, v in items]
        line = opening + ', '.join(parts) + (',' if opening == '(' and len(parts) == 1 else '') + closing
        if not parts or ('\n' not in line and used + _width(line) <= _WIDTH):
            return line
        return '\n'.join([opening, *(f'{" " * inner}{part},' for part in parts), ' ' * indent + closing])


def _scalar(value: Any) -> str:
    if isinstance(value, float):
        if not math.isfinite(value):
            return f"float('{value}')"
        return re.sub(r'e\+?(-?)0*', r'e\1', repr(value))
    if type(value) is int and abs(value) >= 10_000:
        return f'{value:_}'
    if not isinstance(value, str):
        return repr(value)
    quote = '"' if value.count("'") > value.count('"') else "'"
    body = ''.join('\\' + char if char == quote else repr(char)[1:-1] for char in value)
    return quote + body.replace('{{', r'{\x7b') + quote


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in 'WF' else 1 for char in text)
