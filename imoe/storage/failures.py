"""What a backend's error means. Each backend has errors of its own, and none is imported here."""

import errno
from collections.abc import Iterator

from imoe.storage.paths import redact

_TOKEN = 'set HF_TOKEN to a token of an account that may read it'


def describe(error: BaseException) -> str:
    """One line about the error. gcsfs gives the reason on the second line of its message."""
    return _one_line(f'{type(error).__name__}: {error}')


def hub_reason(error: BaseException) -> str:
    """One line, without a final full stop, for any error of ``huggingface_hub`` or ``datasets``.

    The client's own messages open with a request id and a URL, and give the cause last.
    """
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

    for cause in causes(error):
        said = _one_line(getattr(cause, 'server_message', None) or '')
        quote = f' ({said})' if said else ''
        if isinstance(cause, GatedRepoError):
            return f'the repository is gated{quote}. Accept its terms on the hub, and {_TOKEN}'
        if isinstance(cause, RepositoryNotFoundError):
            return f'there is no such repository, or it is private. If it is, {_TOKEN}'
        if status_of(cause) in (401, 403):
            return f'access was denied{quote}. Check the login, or {_TOKEN}'
    return _one_line(str(error))


def _one_line(text: str) -> str:
    return redact(' '.join(text.split()))[:600].rstrip('.: ')


def is_not_found(error: Exception) -> bool:
    if not isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return False
    cause = error.__cause__  # The HTTP and hub backends report other failures as a missing file too.
    if cause is None:
        return True
    if (status := status_of(cause)) is not None:
        return status == 404
    return isinstance(cause, FileNotFoundError) or not isinstance(cause, OSError)


def is_access_denied(error: Exception) -> bool:
    """Whether the store answered and refused, so that waiting is of no use."""
    if isinstance(error, PermissionError) or 'Credentials' in type(error).__name__:
        return True
    if isinstance(error, OSError) and error.errno in (errno.EPERM, errno.EROFS):
        return True
    if type(error) is OSError and str(error).startswith('Forbidden: '):  # gcsfs, for status 403.
        return True
    return any(status_of(cause) in (401, 403) for cause in causes(error))


def status_of(error: BaseException) -> int | None:
    """The HTTP status, from where aiohttp, gcsfs or the hub's client keeps it."""
    response = getattr(error, 'response', None)
    for owner, name in (error, 'status'), (response, 'status_code'), (error, 'code'):
        if isinstance(status := getattr(owner, name, None), int):
            return status
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        yield cause
        seen.append(cause)
        cause = cause.__cause__
