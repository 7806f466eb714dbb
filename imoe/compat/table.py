"""How a translator declares the keys of its format, and reads them so that each is accounted for.

A table maps dotted keys to rules. ``*`` stands for an item of a list or for any one name, and a rule for a
section covers all that is in it. A key counts as mapped only if the translator has really read it.
A key whose value carries over unchanged needs only its ``copied`` rule, and no code of its own.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from imoe.arguments import check_value, join_keys
from imoe.compat.report import Entry, Report, Status
from imoe.compat.tree import ABSENT, entries, find, within
from imoe.errors import ConfigError, suggest

REQUIRED: Any = object()


@dataclass(frozen=True)
class Rule:
    """Made by ``mapped``, ``copied``, ``only``, ``assumed`` and ``no_effect``."""

    status: Status
    detail: str
    kind: Any = Any
    default: Any = REQUIRED
    idle: str = 'nothing else in this file uses it'
    values: tuple = ()
    may_be_assumed: bool = False
    is_copied: bool = False
    omit: Any = None


Table = Mapping[str, Rule]


class Format(NamedTuple):
    """Another project's format. Files name others under ``include_key``, and ``option`` sets keys."""

    name: str
    table: Table
    include_key: str
    recognizes: Callable[[Mapping[str, Any]], bool]
    translate: Callable[['Keys', int], dict[str, Any]]
    option: str = '--set'


@dataclass(frozen=True)
class Unresolved:
    """Stands for a ``${...}`` that cannot be resolved. Reading it is an error."""

    text: str
    problem: str

    def __repr__(self) -> str:
        return repr(self.text)


def mapped(kind: Any, default: Any, to: str, idle: str = Rule.idle) -> Rule:
    """A key that the translator reads.

    Args:
        kind: Its annotation, as ``imoe.arguments`` checks it.
        default: The original's, or ``REQUIRED``.
        to: The native keys that it decides.
        idle: Why it has no effect in a file for which the translator does not read it.
    """
    return Rule('mapped', to, kind, default, idle)


def copied(kind: Any, default: Any, to: str, idle: str = Rule.idle, omit: Any = None) -> Rule:
    """As ``mapped``, for ``Keys.copy_to``. The value ``omit``, which is imoe's default, is left out."""
    return Rule('mapped', to, kind, default, idle, is_copied=True, omit=omit)


def only(*values: Any, because: str = '', default: Any = REQUIRED) -> Rule:
    """A key that imoe supports only at these equivalent values. ``default`` is the first, unless given."""
    because = because or f'imoe has only {", ".join(map(repr, values))}'
    return Rule('mapped', because, default=values[0] if default is REQUIRED else default, values=values)


def assumed(value: Any, default: Any = '', because: str = '') -> Rule:
    """As ``only``, but a file that leaves the key out gets ``value`` with a warning, not ``default``."""
    return replace(only(value, because=because, default=default), may_be_assumed=True)


def no_effect(because: str) -> Rule:
    return Rule('without effect', because, default=None)


def under(section: str, /, *tables: Table, **more: Rule) -> dict[str, Rule]:
    """Rules for the keys of a section, given by their names in it."""
    return {f'{section}.{name}': rule for table in (*tables, more) for name, rule in table.items()}


def alike(names: str, rule: Rule) -> dict[str, Rule]:
    """One rule for several names, with spaces between them."""
    return dict.fromkeys(names.split(), rule)


class Keys:
    """A composed document, seen through its table. ``keys['a.0.b']`` is the value or its default."""

    def __init__(self, document: Mapping[str, Any], table: Table) -> None:
        self._document = document
        self._table = table
        self._names: dict[str, set[str]] = defaultdict(set)  # What each section of the table holds.
        for pattern in table:
            while pattern:
                pattern, _, name = pattern.rpartition('.')
                self._names[pattern].add(name)
        self._read: set[str] = set()
        self._ignored: dict[str, str] = {}
        self._idle: dict[str, str] = {}
        self.report = Report()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self.peek(key)

    def __contains__(self, key: str) -> bool:
        """Whether the file gives it."""
        return find(self._document, key) is not ABSENT

    def peek(self, key: str) -> Any:
        """The value, without counting the key as mapped."""
        rule = self._rule(key)
        value = find(self._document, key)
        assert rule is not None, f'{key} is not in the table'
        if value is ABSENT:
            if rule.default is REQUIRED:
                raise ConfigError(key, 'is required.')
            return copy.deepcopy(rule.default)
        _refuse_unresolved(value, key)
        check_value(value, rule.kind, key)
        return copy.deepcopy(value)

    def copy_to(self, section: str, source: str = '') -> dict[str, Any]:
        """The values that ``copied`` rules put directly in a native section, which is '' for the top level.

        ``source`` limits them to those directly in one section of the file, such as an item of a list.
        """
        values = {}
        for pattern, rule in self._table.items():
            origin, _, name = pattern.rpartition('.')
            target, _, argument = rule.detail.rpartition('.')
            if rule.is_copied and target == section and (not source or origin in self._patterns(source)):
                value = self[join_keys(source or origin, name)]
                if value != rule.omit:
                    values[argument] = value
        return values

    def children(self, key: str) -> list[str]:
        """The keys of the items of a list, or of the entries of a section. Empty if it is absent."""
        value = find(self._document, key)
        if isinstance(value, Unresolved):
            raise ConfigError(key, value.problem)
        if value is not ABSENT and value is not None and not isinstance(value, list | Mapping):
            raise ConfigError(key, f'found {value!r:.80}, expected a list or a section.')
        return [f'{key}.{name}' for name in entries(value)]

    def ignore(self, key: str, because: str) -> None:
        """In this file, the key or section has no effect, whatever the table says."""
        self._ignored[key] = because

    def explain_unread(self, key: str, because: str) -> None:
        """Give the reason why the key has no effect, in case nothing else reads it."""
        self._idle[key] = because

    def refuse(self, key: str, because: str) -> NoReturn:
        value = find(self._document, key)
        found = 'its default' if value is ABSENT else f'{value!r:.80}'
        raise ConfigError(key, f'{found} is not supported: {because}.')

    def require(self, key: str) -> None:
        """Refuse an unsupported value of an ``only`` key now, before it can cause errors in other keys."""
        rule = self._rule(key)
        if rule and self.peek(key) not in rule.values:
            self.refuse(key, rule.detail)

    def reject(self, key: str, expected: str) -> NoReturn:
        raise ConfigError(key, f'found {self.peek(key)!r:.80}, expected {expected}.') from None

    def assume(self, sentence: str, unless: tuple[str, ...] = ()) -> None:
        """Report an assumption, which lapses if one of the native keys ``unless`` is overridden."""
        _add_once(self.report.assumptions, sentence)
        self.report.settled_by[sentence] = unless

    def warn(self, sentence: str) -> None:
        _add_once(self.report.warnings, sentence)

    def differ(self, sentence: str) -> None:
        """Report a difference from the original project."""
        _add_once(self.report.differences, sentence)

    def never_matters(self, key: str) -> bool:
        """Whether the table itself says that the key, or its section, has no effect."""
        while key and not self._rule(key) and not self._names_under(key):
            key = key.rpartition('.')[0]
        rule = self._rule(key)
        return rule is not None and rule.status == 'without effect' and not self._names_under(key)

    def spelling_hint(self, key: str) -> str | None:
        """A hint, unless the file or the table has the key."""
        parts = key.split('.')
        for depth, name in enumerate(parts):
            parent = '.'.join(parts[:depth])
            section = find(self._document, parent) if parent else self._document
            known = self._names_under(parent) | set(entries(section))
            if not (isinstance(section, list) or known & {name, '*'}):
                adding = f' To add it all the same, write +{key}.' if self.never_matters(key) else ''
                return suggest(name, known) + adding
        return None

    def account(self) -> Report:
        """The report, with an entry for every key of the file, and for each default that is not supported."""
        self.report.entries = list(self._entries(self._document, ''))
        replaced = []
        for key, rule in self._table.items():
            lacks_default = rule.values and rule.default not in rule.values and '*' not in key
            if not lacks_default or key in self or self._ignored_because(key):
                continue
            if rule.may_be_assumed:
                replaced.append(f'{key} is {rule.values[0]!r}, not {rule.default!r}')
            else:
                self.report.entries.append(self._entry(key, rule.default, rule))
        if replaced:
            problem = "imoe lacks the original's defaults for keys that this file leaves out"
            self.warn(f'{problem}: {"; ".join(replaced)}.')
        return self.report

    def _entries(self, section: Any, prefix: str) -> Iterator[Entry]:
        for name, value in entries(section).items():
            key = f'{prefix}{name}'
            inner = self._names_under(key)
            if '.' in name and (inner or self._rule(key)) and find(self._document, key) is not value:
                yield Entry(key, value, 'unknown', 'In a file, each part of a dotted key takes its own line.')
            elif inner and isinstance(value, list | Mapping):
                yield from self._entries(value, f'{key}.')
            elif because := self._ignored_because(key):
                yield Entry(key, value, 'without effect', because)
            elif rule := self._rule(key):
                yield self._entry(key, value, rule)
            elif inner and value is None:
                yield Entry(key, value, 'without effect', 'an empty section')
            else:
                known = self._names_under(prefix[:-1]) - {'*'}
                yield Entry(key, value, 'unknown', 'Expected a section.' if inner else suggest(name, known))

    def _entry(self, key: str, value: Any, rule: Rule) -> Entry:
        if rule.values:
            status: Status = 'mapped' if value in rule.values else 'unsupported'
            return Entry(key, value, status, rule.detail, fixed=True)
        if rule.status == 'mapped' and key not in self._read:
            return Entry(key, value, 'without effect', self._idle.get(key, rule.idle))
        return Entry(key, value, rule.status, rule.detail)

    def _ignored_because(self, key: str) -> str | None:
        return next((why for name, why in self._ignored.items() if within(key, name)), None)

    def _rule(self, key: str) -> Rule | None:
        return next((self._table[pattern] for pattern in self._patterns(key) if pattern in self._table), None)

    def _names_under(self, key: str) -> set[str]:
        return {name for pattern in self._patterns(key) for name in self._names[pattern]}

    def _patterns(self, key: str) -> list[str]:
        """The table's keys and sections that match ``key``, with a name before a ``*``."""
        if not key:
            return ['']
        found = ['']
        for part in key.split('.'):
            found = [join_keys(p, name) for p in found for name in (part, '*') if name in self._names[p]]
        return found


def _add_once(sentences: list[str], sentence: str) -> None:
    if sentence not in sentences:
        sentences.append(sentence)


def _refuse_unresolved(value: Any, key: str) -> None:
    if isinstance(value, Unresolved):
        raise ConfigError(key, value.problem)
    for name, item in entries(value).items():
        _refuse_unresolved(item, f'{key}.{name}')
