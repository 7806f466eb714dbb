"""Resolve ``${...}``.

OmegaConf reads the syntax. Its containers are left out: they look resolvers up in a table that the whole
process shares, and evaluate a value again at each reference, without limit.
"""

import os
import posixpath
import warnings
from collections.abc import Callable
from typing import Any

from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_parser import parse
from omegaconf.grammar_visitor import GrammarVisitor

from imoe.compat.arithmetic import bounded
from imoe.compat.report import Reference
from imoe.compat.table import Unresolved
from imoe.compat.tree import entries
from imoe.errors import ConfigError, suggest

_MOST_CHARACTERS = 200_000  # Of all that is substituted.
_MOST_SOURCE = 20_000  # Of all the texts with ${...}: their parser is slow.
_DEEPEST = 30
Location = tuple[str, ...]


def resolve(values: dict[str, Any], world_size: int) -> tuple[dict[str, Any], list[Reference]]:
    """``values`` with every interpolation replaced, and which keys refer to which.

    What cannot be resolved becomes ``Unresolved``, which is an error only under a key that has an effect.
    """
    resolver = _Resolver(values, world_size)
    return resolver.value(values, ()), resolver.references


class _UnresolvedError(Exception):
    """A variable, key or resolver that is not there."""


class _Resolver:
    def __init__(self, values: dict[str, Any], world_size: int) -> None:
        self.values = values
        self.resolved: dict[Location, Any] = {}
        self.stack: list[Location] = []
        self.references: list[Reference] = []
        self.substituted = self.parsed = 0
        self.functions: dict[str, Callable] = {
            'env': self.env,
            'oc.env': self.env,
            'get_global_batch_size': lambda size: bounded(size) * world_size,
            'path_join': lambda first, *rest: posixpath.join(*map(str, (first, *rest))),
            'multiply': lambda a, b: bounded(bounded(a) * bounded(b)),
            'int_div': lambda a, b: bounded(a) // bounded(b),
        }

    def value(self, raw: Any, at: Location) -> Any:
        if isinstance(raw, dict):
            return {name: self.value(item, (*at, name)) for name, item in raw.items()}
        if isinstance(raw, list):
            return [self.value(item, (*at, str(n))) for n, item in enumerate(raw)]
        if raw == '???':
            return Unresolved(raw, f'is left open (???). Give it with --set {".".join(at)}=VALUE.')
        if not (isinstance(raw, str) and '${' in raw):
            return raw
        if at not in self.resolved:
            if at in self.stack:
                chain = ' -> '.join('.'.join(key) for key in [*self.stack[self.stack.index(at) :], at])
                raise ConfigError('.'.join(at), f'its interpolation goes round in a cycle: {chain}.')
            self.stack.append(at)
            self.resolved[at] = self.interpolate(raw, at)
            self.stack.pop()
        return self.resolved[at]

    def interpolate(self, text: str, at: Location) -> Any:
        self.parsed += len(text)
        if len(self.stack) > _DEEPEST or self.parsed > _MOST_SOURCE:
            raise ConfigError('.'.join(at), 'the interpolations are too many, or lead through too many keys.')
        if text.count('{') + text.count('[') > _DEEPEST:
            raise ConfigError('.'.join(at), f'cannot read {text!r:.80}: it has over {_DEEPEST} brackets.')
        visitor = GrammarVisitor(lambda key, _: self.look_up(key, at), self.call, None)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter('ignore')
                return visitor.visit(parse(text))
        except _UnresolvedError as error:
            return Unresolved(text, f'cannot work out {text!r:.80}: {error}')
        except ConfigError:
            raise
        except (OmegaConfBaseException, RecursionError, ValueError) as error:
            detail = 'it is nested too deep' if isinstance(error, RecursionError) else str(error)
            raise ConfigError('.'.join(at), f'cannot read {text!r:.80}: {detail:.120}.') from None

    def look_up(self, key: Any, at: Location) -> Any:
        target = (*(at[: -key.relative_dots] if key.relative_dots else ()), *key.parts)
        found: Any = self.values
        for depth, name in enumerate(target):
            if isinstance(found, str):  # The path leads through another interpolation.
                found = _require_resolved(self.value(found, target[:depth]))
            if name not in (items := entries(found)):
                hint = suggest(name, items) if isinstance(found, dict | list) else ''
                raise _UnresolvedError(f'the file has no key {".".join(target)}. {hint}'.strip())
            found = items[name]
        self.references.append(Reference('.'.join(target), by='.'.join(at)))
        return self.count_expansion(_require_resolved(self.value(found, target)))

    def call(self, name: str, args: tuple, args_str: tuple) -> Any:
        if name not in self.functions:
            raise _UnresolvedError(f'there is no resolver {name}. Accepted: {", ".join(self.functions)}.')
        try:
            return self.count_expansion(self.functions[name](*args))
        except ConfigError:
            raise
        except (TypeError, ValueError, ZeroDivisionError):
            raise _UnresolvedError(f'{name} does not take {args!r:.80}.') from None

    def env(self, name: str, *default: Any) -> Any:
        if name in os.environ:
            return os.environ[name]
        if not default:
            raise _UnresolvedError(f'the environment variable {name} is not set.')
        (value,) = default
        return value if value is None else str(value)

    def count_expansion(self, value: Any) -> Any:
        self.substituted += len(repr(value))
        if self.substituted > _MOST_CHARACTERS:
            problem = f'the interpolations expand to more than {_MOST_CHARACTERS:,} characters.'
            raise ConfigError('.'.join(self.stack[-1]), problem)
        return value


def _require_resolved(value: Any) -> Any:
    if isinstance(value, Unresolved):
        raise _UnresolvedError(
            f'a key that it names {value.problem}' if value.text == '???' else value.problem
        )
    return value
