"""Short names for content. Checkpoints and caches keep them, so they must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

from imoe.errors import UserError

_SMALL_FILE_BYTES = 1 << 20


def fingerprint_of(*parts: Any) -> str:
    """What tells a resumed run that its data has changed. A part is bytes, a contiguous array or None."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(b'' if part is None else part)
    return digest.hexdigest()


def cache_name(recipe: object) -> str:
    """The name of a cached file, from plain data about all that decides its content."""
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]


def stamp(source: Path) -> object:
    """Changes when the file does. Reading a large one at every start would take too long."""
    try:
        status = source.stat()
        if status.st_size <= _SMALL_FILE_BYTES:
            return hashlib.sha256(source.read_bytes()).hexdigest()
    except OSError as error:
        raise UserError(f'Cannot read {source}: {error.strerror}.') from None
    # The change time catches an edit that kept the size and put the modification time back.
    return str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
