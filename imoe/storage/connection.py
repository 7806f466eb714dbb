"""Reach a store through fsspec, and interpret its errors without importing any backend.

A file is missing only if the store says so. Any other failure is an outage, which is retried and never taken
for a missing or damaged file.
"""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from imoe.errors import RunError, UserError
from imoe.storage.paths import check_url, redact

logger = logging.getLogger('imoe')

T = TypeVar('T')

_EXTRAS = {'s3': 's3', 's3a': 's3', 'gs': 'gs', 'gcs': 'gs'}
_NEVER_CHAINED = {*_EXTRAS, 'file', 'hf', 'http', 'https'}
# Never freed: a forked worker that dropped its parent's client would close the parent's connections.
_clients: dict[int, Any] = {}

_TOKEN = 'set HF_TOKEN to a token of an account that may read it'


class Unreachable(RunError):
    """A store that does not answer, or refuses to. That says nothing about the file that was asked for."""


class AccessDenied(Unreachable):
    """A store that denies access."""


def connect(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, for this process, and the path within it."""
    import fsspec

    check_url(url)
    scheme = url.partition('://')[0]
    try:
        backend = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        advice = f"Install it with: pip install 'imoe[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else error
        raise UserError(f'{url} needs a backend for {scheme}:// that is not installed. {advice}') from None
    except ValueError:
        raise UserError(f'{url}: fsspec knows no {scheme}://. Expected s3://, gs:// or the like.') from None
    if '::' in url and scheme in _NEVER_CHAINED:  # fsspec would cut the name there.
        store, _ = fsspec.url_to_fs(url.partition('::')[0], use_listings_cache=False)
        path = backend._strip_protocol(url)
    else:
        store, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return _clients.setdefault(id(store), store), path


def with_retries(url: str, action: Callable[[Any, str], T]) -> T:
    """``action(file system, path)``, retried with exponential backoff during an outage.

    Raises:
        FileNotFoundError: The store says that there is no such file.
        Unreachable: It refused, or stayed away for ``IMOE_STORE_WAIT`` seconds.
    """
    max_wait, started, pause, warned = _max_wait(), time.monotonic(), 0.1, False
    while True:
        try:
            result = action(*connect(url))
        except (UserError, RunError):
            raise
        except Exception as error:  # Each backend has errors of its own.
            if is_not_found(error):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
            if is_access_denied(error):
                raise _denial(url, error) from None
            if type(error) in (TypeError, ValueError) or 'Validation' in type(error).__name__:
                raise UserError(f'Cannot use {url} ({describe(error)}).') from None
            if (left := started + max_wait - time.monotonic()) <= 0:
                raise Unreachable(
                    f'Cannot reach {url} ({describe(error)}). Gave up after IMOE_STORE_WAIT={max_wait:g} '
                    'seconds. Once the store is back, --resume continues a run.'
                ) from None
            if not warned:
                logger.warning(f'Cannot reach {url} ({describe(error)}). Trying for up to {max_wait:g} s.')
            time.sleep(min(pause, left))
            pause, warned = min(2 * pause, 15), True
        else:
            if warned:
                logger.info(f'Reached {url} again.')
            return result


def _denial(url: str, error: Exception) -> AccessDenied:
    if url.startswith('hf://'):
        return AccessDenied(f'No access to {url}: {hub_reason(error)}.')
    return AccessDenied(f'No access to {url} ({describe(error)}). Check the credentials.')


def _max_wait() -> float:
    given = os.environ.get('IMOE_STORE_WAIT') or '300'
    if not re.fullmatch(r'[0-9]+(\.[0-9]*)?', given):
        raise UserError(f'IMOE_STORE_WAIT: found {given!r}, expected a number of seconds.')
    return float(given)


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
    """Whether the store answered and refused, so that retrying is of no use."""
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
