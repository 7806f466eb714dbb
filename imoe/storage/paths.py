"""Names that are a local path or a URL. Nothing here touches a file."""

import os
import re
from pathlib import Path

from imoe.errors import UserError

Location = str | os.PathLike

_SCHEME = r'[A-Za-z][A-Za-z0-9+.-]+://'
# A password, which a port is not; a token in the place of a user; a query, which a pattern's `?` is not.
_SECRETS = (
    re.compile(rf'({_SCHEME}[^/@:\s]*:)(?![0-9]+/)\S+(?=@)'),
    re.compile(r'(https?://)[^/@:\s]+(?=@)'),
    re.compile(rf'({_SCHEME}[^?\s]*\?)[^/\s]*=\S*'),
)


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(_SCHEME, path) is not None


def redact(text: str) -> str:
    """The text without the passwords and tokens of the URLs in it."""
    for secret in _SECRETS:
        text = secret.sub(r'\1***', text)
    return text


def check_url(url: str) -> None:
    """Refuse credentials, since a config is copied into logs, ``config.py`` and every checkpoint."""
    if (shown := redact(url)) != url:
        raise UserError(
            f'{shown} holds a password or a token, which would be saved with the run. Give credentials in '
            "the environment or in fsspec's settings."
        )


def expand(path: Location) -> str:
    """A path with ``~`` expanded, or a URL. As text, since ``Path`` would take a slash out of the URL."""
    return str(path).rstrip('/') if is_url(path) else str(Path(os.path.expanduser(path)))


def absolute(path: Location) -> str:
    return expand(path) if is_url(path) else os.path.abspath(path)


def parent(path: Location) -> str:
    return os.path.dirname(expand(path)) or '.'


def join(root: Location, name: str) -> str:
    """``name`` below ``root``, unless it is absolute or a URL itself."""
    if is_url(name):
        return name
    # To a store, ./ and // are parts of a name like any other.
    return os.path.join(root, os.path.normpath(name) if is_url(root) else name)
