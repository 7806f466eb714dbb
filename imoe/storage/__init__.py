"""Atomic writes, files behind URLs, and the cache folder. docs/storage.md is the manual."""

# ruff: noqa: F401 (these names serve the rest of imoe, and only those in __all__ are public)
from imoe.storage.atomic import atomic_write, sync
from imoe.storage.cache import add_to_cache, cached, fetch, locked_scratch, make_once, repair
from imoe.storage.checksums import is_intact
from imoe.storage.connection import (
    AccessDenied,
    Unreachable,
    connect,
    describe,
    hub_reason,
    is_access_denied,
    with_retries,
)
from imoe.storage.entries import cache_dir, mark_in_use
from imoe.storage.file_sets import replacing_files
from imoe.storage.files import (
    Remote,
    download,
    files_in,
    find,
    glob_local,
    is_file,
    is_folder,
    list_remote,
    listing,
    look_up,
    read_bytes,
)
from imoe.storage.paths import Location, absolute, check_url, expand, is_url, join, parent, redact

__all__ = ['atomic_write', 'check_url', 'is_url']
