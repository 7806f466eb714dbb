"""Files behind URLs, through fsspec, and the cache folder. docs/storage.md is the manual.

What a store says is absent is absent. Any other failure is an outage, which is waited out and never taken
for a missing or damaged file.
"""

import errno
import hashlib
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock

from imoe.errors import RunError, UserError

__all__: list[str] = []

logger = logging.getLogger('imoe')

T = TypeVar('T')
Location = str | os.PathLike

CHUNK_BYTES = 32 << 20
_SCHEME = r'[A-Za-z][A-Za-z0-9+.-]+://'
# A password, which a port is not; a token in the place of a user; a query, which a pattern's `?` is not.
_SECRETS = (
    re.compile(rf'({_SCHEME}[^/@:\s]*:)(?![0-9]+/)\S+(?=@)'),
    re.compile(r'(https?://)[^/@:\s]+(?=@)'),
    re.compile(rf'({_SCHEME}[^?\s]*\?)[^/\s]*=\S*'),
)
_EXTRAS = {'s3': 's3', 's3a': 's3', 'gs': 'gs', 'gcs': 'gs'}
_VERSION_KEYS = ('ETag', 'etag', 'generation', 'mtime', 'LastModified', 'last_modified', 'created')
# Never freed: a forked worker that dropped its parent's client would close the parent's connections.
_clients: dict[int, Any] = {}


class Unreachable(RunError):
    """A store that does not answer, or refuses to. That says nothing about the file that was asked for."""


class Remote(NamedTuple):
    """A file in a store. ``version`` changes when its content does, if the store can tell."""

    url: str
    size: int
    version: str


def cache_dir(kind: str) -> Path:
    """The folder for one kind of thing that can be made again."""
    root = os.environ.get('IMOE_CACHE_DIR') or Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'imoe')
    return Path(root).expanduser().absolute() / kind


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
    return str(path).rstrip('/') if is_url(path) else str(Path(path).expanduser())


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


def connect(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, for this process, and the path within it."""
    import fsspec

    check_url(url)
    scheme = url.partition('://')[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        advice = f"Install it with: pip install 'imoe[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else error
        raise UserError(f'{url} needs a back end for {scheme}:// that is not installed. {advice}') from None
    except ValueError:
        raise UserError(f'{url}: fsspec knows no {scheme}://. Expected s3://, gs:// or the like.') from None
    store, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return _clients.setdefault(id(store), store), path


def describe(error: BaseException) -> str:
    """One line about a back end's error."""
    return redact(f'{type(error).__name__}: {error}'.partition('\n')[0]).rstrip('.: ')


def patiently(url: str, action: Callable[[Any, str], T]) -> T:
    """``action(file system, path)``, tried again through an outage.

    Raises:
        FileNotFoundError: The store says that there is no such file.
        Unreachable: It refused, or stayed away for ``IMOE_STORE_WAIT`` seconds.
    """
    patience, started, pause, warned = _patience(), time.monotonic(), 0.1, False
    while True:
        try:
            result = action(*connect(url))
        except (UserError, RunError):
            raise
        except Exception as error:  # Each back end has errors of its own.
            if _says_absent(error):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
            if isinstance(error, PermissionError) or 'Credentials' in type(error).__name__:
                raise Unreachable(f'No access to {url} ({describe(error)}). Check the credentials.') from None
            if type(error) in (TypeError, ValueError) or 'Validation' in type(error).__name__:
                raise UserError(f'Cannot use {url} ({describe(error)}).') from None
            if (left := started + patience - time.monotonic()) <= 0:
                raise Unreachable(
                    f'Cannot reach {url} ({describe(error)}). Gave up after IMOE_STORE_WAIT={patience:g} '
                    'seconds. Once the store is back, --resume continues a run.'
                ) from None
            if not warned:
                logger.warning(f'Cannot reach {url} ({describe(error)}). Trying for up to {patience:g} s.')
            time.sleep(min(pause, left))
            pause, warned = min(2 * pause, 15), True
        else:
            if warned:
                logger.info(f'Reached {url} again.')
            return result


def _patience() -> float:
    given = os.environ.get('IMOE_STORE_WAIT') or '300'
    if not re.fullmatch(r'[0-9]+(\.[0-9]*)?', given):
        raise UserError(f'IMOE_STORE_WAIT: found {given!r}, expected a number of seconds.')
    return float(given)


def _says_absent(error: Exception) -> bool:
    if not isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return False
    cause = error.__cause__  # fsspec's HTTP back end reports any failure as a missing file.
    lost = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    return not lost and getattr(cause, 'status', 404) == 404


def _remote(url: str, details: dict[str, Any]) -> Remote:
    version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), '')
    return Remote(url, details.get('size') or 0, version)


def look_up(url: str) -> Remote | None:
    """The file of exactly that name, if there is one."""
    try:
        details = patiently(url, lambda store, path: store.info(path))
    except FileNotFoundError:
        return None
    return None if details['type'] == 'directory' else _remote(url, details)


def is_file(path: Location) -> bool:
    return look_up(str(path)) is not None if is_url(path) else os.path.isfile(path)


def is_folder(path: Location) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    try:
        return patiently(str(path), lambda store, inner: store.info(inner))['type'] == 'directory'
    except FileNotFoundError:
        return False


def listing(store: Any, path: str, recursive: bool = True) -> dict[str, dict[str, Any]]:
    """The details of the files below a folder, by relative name. Empty if there is no such folder."""
    start = path.rstrip('/') + '/'
    try:
        if not recursive:
            found = store.ls(path, detail=True)
        elif store.async_impl and 'http' not in store.protocol:
            found = store.find(path, detail=True).values()
        else:  # These walk from folder to folder, and would pass over one that they cannot read.
            found = store.find(path, detail=True, on_error='raise').values()
    except (FileNotFoundError, NotADirectoryError) as error:
        if not _says_absent(error):
            raise
        return {}
    files = (entry for entry in found if entry['type'] != 'directory' and not entry['name'].endswith('/'))
    return {entry['name'][len(start) :]: entry for entry in files if entry['name'].startswith(start)}


def below(folder: str, recursive: bool = True) -> dict[str, Remote]:
    """The files below a folder by relative name, in the order of a sorted walk."""
    found = patiently(folder, lambda store, path: listing(store, path, recursive))
    names = sorted(found, key=lambda name: name.split('/'))
    return {name: _remote(f'{folder.rstrip("/")}/{name}', found[name]) for name in names}


def find(pattern: str) -> list[Remote]:
    """A file, the files below a folder, or those that match a pattern. Sorted, and without hidden ones."""
    from fsspec.utils import glob_translate

    if file := look_up(pattern):  # A name that exists is never taken for a pattern.
        return [file]
    found = below(pattern)
    if not found and (magic := re.search(r'/[^/]*[*?[]', pattern)):
        folder, rest = pattern[: magic.start()], pattern[magic.start() + 1 :]
        matches = re.compile(glob_translate(re.sub(r'\*\*(?=[^/])', '*', rest))).match
        found = {
            name: file for name, file in below(folder, '/' in rest or '**' in rest).items() if matches(name)
        }
    if not (files := [file for name, file in found.items() if '/.' not in f'/{name}']):
        raise UserError(f'no file matches {pattern!r}.')
    return files


def read_bytes(path: Location) -> bytes:
    """The content of a file, which is not cached. Raises ``OSError`` if there is none."""
    if not is_url(path):
        return Path(path).read_bytes()
    return patiently(str(path), lambda store, inner: store.cat_file(inner))


def download(file: Remote, target: Path) -> None:
    """Copy a file in pieces, so that an outage costs only one. Raises ``FileNotFoundError``."""

    def piece(start: int) -> bytes:
        span = (start, min(start + CHUNK_BYTES, file.size)) if file.size > CHUNK_BYTES else (None, None)
        return patiently(file.url, lambda store, path: store.cat_file(path, start=span[0], end=span[1]))

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open('wb') as stream:
            for start in range(0, file.size or 1, CHUNK_BYTES):
                stream.write(piece(start))
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        if error.filename == file.url:
            raise
        raise RunError(f'Cannot write {target}: {error.strerror}.') from None


def cached(key: object, name: str, make: Callable[[Path], None]) -> Path:
    """A file or folder in the cache, which ``make`` writes once, however many processes ask."""
    folder = cache_dir('remote') / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    target, partial = folder / name, folder / '.partial'
    if not target.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / '.lock'):
                if not target.exists():  # Whoever had the lock may have done the work.
                    make(partial)
                    partial.replace(target)
        except OSError as error:
            raise RunError(f'Cannot write {target}: {error}. IMOE_CACHE_DIR moves the cache.') from None
    return target


def fetch(source: Location | Remote) -> Path:
    """A local copy of a file, under its own name, kept until it changes. A local path comes back as it is."""
    if not isinstance(source, Remote) and not is_url(source):
        return Path(source)
    file = source if isinstance(source, Remote) else look_up(str(source))
    if file is None:
        raise UserError(f'There is no file {source}.')

    def make(partial: Path) -> None:
        logger.info(f'Fetching {file.url} ({file.size:,} bytes)')
        try:
            download(file, partial)
        except FileNotFoundError:
            raise UserError(f'There is no file {file.url}.') from None
        changed = file.size > CHUNK_BYTES and look_up(file.url) != file  # Pieces of two versions, then.
        if changed or file.size not in (0, partial.stat().st_size):
            raise RunError(f'{file.url} changed while it was being read. Try again.')

    return cached(tuple(file), os.path.basename(file.url), make)
