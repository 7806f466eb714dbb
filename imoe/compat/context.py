"""All that a translator may know of the world outside its file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from imoe.errors import UserError


def read_local(path: str | Path) -> bytes | None:
    """The content of a local file. None if there is no such file, as for a URL or a hub name."""
    try:
        file = Path(path).expanduser()
        found = file.is_file()
    except (OSError, RuntimeError):  # Too long a name, a closed folder, or the home of an unknown user.
        return None
    try:
        return file.read_bytes() if found else None
    except OSError as error:
        raise UserError(f'{path}: cannot be read: {error.strerror}.') from None


@dataclass(frozen=True)
class Context:
    """The circumstances of a translation.

    Attributes:
        world_size: The processes of the launch.
        environment: Its variables.
        read: The only way to look at a local file, for a size such as a dictionary's length.
    """

    world_size: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    read: Callable[[str | Path], bytes | None] = read_local
