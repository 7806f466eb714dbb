"""``checkpoint.json``: the version, the iteration, and the size and checksum of every other file."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from imoe.errors import UserError
from imoe.parallel.world import World
from imoe.storage import sync

FORMAT_VERSION = 1
MANIFEST = 'checkpoint.json'


class DamagedError(UserError):
    """A checkpoint that is not as it was written."""


class NewerFormatError(UserError):
    """A checkpoint of a later release. It is not damaged, so it must not be skipped or removed."""


@dataclass(frozen=True)
class Manifest:
    """What a whole checkpoint consists of. ``files`` maps a name to its ``size`` and ``crc32``."""

    iteration: int
    world_size: int
    files: dict[str, dict[str, int]]

    def write(self, folder: Path) -> None:
        body = {'format_version': FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps({**body, 'crc32': _crc_of_json(body)}, indent=1) + '\n')
        sync(folder / MANIFEST)

    @classmethod
    def read(cls, folder: Path) -> 'Manifest':
        try:
            body = json.loads((folder / MANIFEST).read_bytes())
        except OSError as error:
            raise _damaged(folder, f'{MANIFEST} cannot be read ({error.strerror})') from None
        except (ValueError, RecursionError):
            raise _damaged(folder, f'{MANIFEST} is not valid JSON') from None
        # The version comes first, because a later format may have another kind of checksum.
        version = body.get('format_version') if isinstance(body, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f'The checkpoint {folder} has format_version {version}, and this release of imoe reads up '
                f'to {FORMAT_VERSION}. Upgrade imoe to use it.'
            )
        if version != FORMAT_VERSION or body.pop('crc32', None) != _crc_of_json(body):
            raise _damaged(folder, f'{MANIFEST} does not match its checksum')
        return cls(body['iteration'], body['world_size'], body['files'])

    def verify(self, folder: Path, world: World, names: Iterable[str]) -> None:
        """Raises DamagedError unless the named files are whole. The ranks share the reading."""
        mine = sorted(names, key=lambda name: (self.files[name]['size'], name))[world.rank :: world.size]
        world.each(lambda: self.check(folder, mine, read=True))

    def check(self, folder: Path, names: Iterable[str], *, read: bool) -> None:
        """Compares the sizes of the named files and, with ``read``, their checksums."""
        for name in names:
            expected = self.files[name]
            try:
                size = (folder / name).stat().st_size
                if size != expected['size']:
                    raise _damaged(folder, f'{name} has {size} bytes instead of {expected["size"]}')
                if read and fingerprint(folder / name) != expected:
                    raise _damaged(folder, f'{name} does not match its checksum')
            except OSError as error:
                raise _damaged(folder, f'{name} cannot be read ({error.strerror})') from None


def fingerprint(file: Path) -> dict[str, int]:
    """A file's entry in the manifest."""
    size = crc = 0
    with file.open('rb') as stream:
        while chunk := stream.read(1 << 20):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {'size': size, 'crc32': crc}


def _crc_of_json(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(',', ':')).encode())


def _damaged(folder: Path, problem: str) -> DamagedError:
    return DamagedError(f'The checkpoint {folder} is damaged: {problem}.')
