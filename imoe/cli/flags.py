"""What happens when a flag is given twice. argparse would keep the last value without a word."""

import argparse
from collections.abc import Iterator
from typing import Any

from imoe.logs import logger


class Store(argparse.Action):
    """Keeps the last value, so that a script's defaults can be overridden, and remembers all of them."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(args, self.dest, value)
        if flag:
            given = vars(args).setdefault('given_flags', {})
            given.setdefault(self.option_strings[-1], []).append(value)


class Collect(argparse.Action):
    """Makes a list of the values. Unlike ``'append'``, it takes a default, which the first value replaces."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        earlier = getattr(args, self.dest)
        setattr(args, self.dest, [*earlier, value] if isinstance(earlier, list) else [value])


def warn_of_repeats(args: argparse.Namespace) -> None:
    """Name each flag, and each key of an override, that has lost a value to a later one."""
    for name, values in _settings(args):
        if lost := [value for value in values if value != values[-1]]:
            logger.warning(f'{name} is given more than once. {values[-1]!r} is used, and {lost[0]!r} is not.')


def _settings(args: argparse.Namespace) -> Iterator[tuple[str, list[Any]]]:
    yield from getattr(args, 'given_flags', {}).items()
    for flag, overrides in ('--cfg-options', 'cfg_options'), ('--set', 'set'):
        by_key: dict[str, list[str]] = {}
        for override in getattr(args, overrides, []):
            key, _, value = override.partition('=')
            by_key.setdefault(f'{flag} {key.strip()}', []).append(value.strip())
        yield from by_key.items()
