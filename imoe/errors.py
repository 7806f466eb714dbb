"""The errors that the command line reports in a line or two, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

__all__ = ['ConfigError', 'RunError', 'UserError']


class UserError(ValueError):
    """A mistake in a config, an argument or an input file. The command exits with status 2."""


class ConfigError(UserError):
    """A mistake under one config key.

    A constructor gives the name of its own argument as ``key``. Whoever builds it from a config puts the
    rest of the path in front, so the user reads ``model.moe.top_k: ...``.
    """

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f'{self.key}: {self.problem}'


class RunError(RuntimeError):
    """A run that cannot go on, such as after a failed write. The command exits with status 1."""


@contextmanager
def reading_file(path: object, error_type: type[UserError] = UserError) -> Iterator[None]:
    """Report an ``OSError`` in the block as a mistake in the input that names ``path``."""
    try:
        yield
    except OSError as error:
        raise error_type(f'Cannot read {path}: {error.strerror}.') from None


def bad_line(path: object, line: int, found: object, problem: str) -> UserError:
    """The error for a line of a user's file. ``problem`` usually starts with 'expected'."""
    return UserError(f'{path}, line {line}: found {found!r:.200}, {problem}.')


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to ``name``, or all of them if none is near."""
    by_lower = {choice.lower(): choice for choice in sorted(valid)}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.55)
    if nearest:
        return f'Did you mean {by_lower[nearest[0]]!r}?'
    return f'Accepted: {", ".join(by_lower.values())}.' if by_lower else 'None is accepted here.'
