"""Look up, list and read files in a store."""

import glob
import inspect
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from imoe.errors import RunError, UserError
from imoe.storage.atomic import sync
from imoe.storage.connection import is_not_found, with_retries
from imoe.storage.paths import Location, is_url

CHUNK_BYTES = 32 << 20
_VERSION_KEYS = ('ETag', 'etag', 'generation', 'blob_id', 'mtime', 'LastModified', 'last_modified', 'created')


class Remote(NamedTuple):
    """A file in a store. ``version`` changes when its content does, if the store can tell."""

    url: str
    size: int
    version: str


def _remote(url: str, details: dict[str, Any]) -> Remote:
    version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), '')
    return Remote(url, details.get('size') or 0, version)


def look_up(url: str) -> Remote | None:
    """The file of exactly that name, if there is one."""
    # The hub's backend ignores use_listings_cache, and a fresh answer has blob_id only if it is expanded.
    options = {'refresh': True, 'expand_info': True} if url.startswith('hf://') else {}
    try:
        details = with_retries(url, lambda store, path: store.info(path, **options))
    except FileNotFoundError:
        return None
    return None if details['type'] == 'directory' else _remote(url, details)


def is_file(path: Location) -> bool:
    return look_up(str(path)) is not None if is_url(path) else os.path.isfile(path)


def is_folder(path: Location) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    try:
        return with_retries(str(path), lambda store, inner: store.info(inner))['type'] == 'directory'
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
        if not is_not_found(error):
            raise
        return {}
    files = (entry for entry in found if entry['type'] != 'directory' and not entry['name'].endswith('/'))
    return {entry['name'][len(start) :]: entry for entry in files if entry['name'].startswith(start)}


def list_remote(folder: str, recursive: bool = True) -> dict[str, Remote]:
    """The files below a folder by relative name, in the order of a sorted walk."""
    found = with_retries(folder, lambda store, path: listing(store, path, recursive))
    names = sorted(found, key=lambda name: name.split('/'))
    return {name: _remote(f'{folder.rstrip("/")}/{name}', found[name]) for name in names}


def files_in(folder: str) -> list[str]:
    """The sorted paths or URLs of what lies directly in a folder."""
    if is_url(folder):
        return [file.url for file in list_remote(folder, recursive=False).values()]
    return sorted(map(str, Path(folder).iterdir()))


def find(pattern: str) -> list[Remote]:
    """A file, the files below a folder, or those that match a pattern. Sorted, and without hidden ones."""
    from fsspec.utils import glob_translate

    if file := look_up(pattern):  # A name that exists is never taken for a pattern.
        return [file]
    found = list_remote(pattern)
    folder, rest = _split_pattern(pattern)
    if not found and rest:
        folder = folder.removesuffix('/')
        matches = re.compile(glob_translate(re.sub(r'\*\*(?=[^/])', '*', rest))).match
        candidates = list_remote(folder, recursive='/' in rest or '**' in rest)
        found = {name: file for name, file in candidates.items() if matches(name)}
    if not (files := [file for name, file in found.items() if '/.' not in f'/{name}']):
        raise UserError(f'no file matches {pattern!r}.')
    return files


def glob_local(pattern: str) -> list[str]:
    """As ``glob.glob``, but a file or leading folder that exists is never taken for a pattern."""
    if os.path.exists(pattern):
        return [pattern]
    folder, rest = _split_pattern(pattern)
    return glob.glob(glob.escape(folder) + rest, recursive=True)


def _split_pattern(pattern: str) -> tuple[str, str]:
    """Cut a pattern before its first part that has a wildcard and is not the name of a folder."""
    for part in re.finditer(r'[^/]+', pattern):
        if re.search(r'[*?[]', part[0]) and not is_folder(pattern[: part.end()]):
            return pattern[: part.start()], pattern[part.start() :]
    return pattern, ''


def read_bytes(path: Location) -> bytes:
    """The content of a file, which is not cached. Raises ``OSError`` if there is none."""
    if is_url(path):
        return with_retries(str(path), _read_whole)
    with open(path, 'rb') as file:  # Path interns each name, and a worker's table of those would grow.
        return file.read()


def _read_whole(store: Any, path: str) -> bytes:
    # To share a large file among several requests, s3fs would first ask for the size of every file.
    if 's3' in store.protocol and 'max_concurrency' in inspect.signature(store._cat_file).parameters:
        return store.cat_file(path, max_concurrency=1)
    return store.cat_file(path)


def download(file: Remote, target: Path) -> None:
    """Download a file in chunks, so that a retry repeats only one. Raises ``FileNotFoundError``."""

    def piece(start: int) -> bytes:
        span = (start, min(start + CHUNK_BYTES, file.size)) if file.size > CHUNK_BYTES else (None, None)
        return with_retries(file.url, lambda store, path: store.cat_file(path, start=span[0], end=span[1]))

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open('wb') as stream:
            for start in range(0, file.size or 1, CHUNK_BYTES):
                stream.write(piece(start))
        sync(target)
    except OSError as error:
        if error.filename == file.url:
            raise
        raise RunError(f'Cannot write {target}: {error.strerror}.') from None
