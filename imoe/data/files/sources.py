"""Turn the ``files`` of a config into an ordered list of paths."""

import glob
import hashlib
import logging
import os
import re
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from imoe import storage
from imoe.data.files import hub_datasets
from imoe.data.files.json_lines import (
    JSON_SUFFIXES,
    suffix_of,
)
from imoe.errors import UserError, suggest

logger = logging.getLogger('imoe')

Files = str | os.PathLike | Sequence[str | os.PathLike]
Source = Path | storage.Remote
_S = TypeVar('_S', bound=Source)

_RANGE = re.compile(r'\{([0-9]+)\.\.([0-9]+)\}(?=[^/*?[]*$)')
_FOLDER_SUFFIXES = ('.txt', *JSON_SUFFIXES)
# Other people's packages, tests, and tables that a program wrote.
_NOT_STDLIB = ('site-packages', 'dist-packages', 'test', 'tests', 'idle_test', 'encodings', 'pydoc_data')
_HELD_OUT_BYTES = 300_000


def find_files(files: Files) -> list[Path]:
    """The files meant, as local ones. A list keeps its order; a folder or a pattern is sorted by name."""
    return [storage.fetch(source) for source in list_files(files)]


def list_files(files: Files) -> list[Source]:
    """The same files, without fetching any."""
    entries = [files] if isinstance(files, str | os.PathLike) else files
    if not entries or not all(entries):
        raise UserError(f'found {files!r}, expected a file, a folder, a pattern or a list of them.')
    return [path for entry in entries for path in _expand(os.path.expanduser(entry))]


def name_of(source: Source) -> Path:
    """A path that ends in the file's name, which tells its format."""
    return source if isinstance(source, Path) else Path(source.url)


def check_listed(source: storage.Location, numbers: range, path_of: Callable[[int], str], root: str) -> None:
    """Try some of the files that ``source`` lists. A few missing are damage; all missing, a wrong root.

    Args:
        root: Ends the advice "Set root to the folder that".
    """
    if not any(storage.is_file(path_of(number)) for number in numbers[:: len(numbers) // 50 + 1]):
        raise UserError(
            f'{source} lists files that do not exist, such as {path_of(numbers[0])}. '
            f'Set root to the folder that {root}.'
        )


def _expand(entry: str) -> Sequence[Source]:
    if (numbers := _RANGE.search(entry)) and not os.path.exists(entry):
        return _numbered(entry, numbers)
    if storage.is_url(entry):
        return _remote(entry)
    if entry.startswith(hub_datasets.PREFIX) and not os.path.exists(entry):
        return hub_datasets.export_split(entry)
    if entry.startswith('stdlib:'):
        splits = _stdlib_splits()
        if entry not in splits:
            raise UserError(f'there is no {entry!r}. {suggest(entry, splits)}')
        return splits[entry]
    # A name that exists is never taken for a pattern, whatever brackets it holds.
    matches = [entry] if os.path.exists(entry) else glob.glob(entry, recursive=True)
    if not matches:
        path = Path(entry).absolute()
        nearby = [str(Path(entry).with_name(other.name)) for other in path.parent.glob('*')]
        hint = f' {suggest(entry, nearby)}' if 0 < len(nearby) <= 20 else ''
        raise UserError(f'no file matches {str(path)!r}.{hint}')
    paths = sorted(map(Path, matches))
    # A pattern such as corpus/** matches folders and the files in them, which must not count twice.
    found = [path for path in paths if path.is_file()]
    found = found or sorted({file for path in paths for file in _text_files(path)})
    if not found:
        raise UserError(
            f'{entry!r} is neither a regular file nor a folder with {", ".join(_FOLDER_SUFFIXES)} files. '
            "A pattern such as 'folder/**/*.md' selects other names."
        )
    return found


def _numbered(entry: str, numbers: re.Match[str]) -> list[Source]:
    """The files that exist of those that ``part-{008..015}.json`` stands for. One listing finds them."""
    first, last = numbers.groups()
    before, after = entry[: numbers.start()], entry[numbers.end() :]
    wanted = range(int(first), int(last) + 1)

    def is_wanted(source: Source) -> bool:
        number = name_of(source).name.removesuffix(after)[-len(last) :]
        return number.isdecimal() and int(number) in wanted

    if len(first) != len(last) or not wanted:
        raise UserError(
            f'found the range {numbers[0]}, expected rising numbers of one width, as in {{008..015}}.'
        )
    found = list(filter(is_wanted, _expand(before + '[0-9]' * len(last) + after)))
    if not found:
        raise UserError(f'no file matches {entry!r}.')
    if len(found) < len(wanted):
        logger.warning(f'Found only {len(found):,} of the {len(wanted):,} files of {entry}')
    return found


def _remote(entry: str) -> list[Source]:
    # A web server's listing has no sizes or dates, which tell whether a file has changed.
    found: list[Source] = [
        file if file.size else storage.look_up(file.url) or file for file in storage.find(entry)
    ]
    is_folder = all(
        isinstance(file, storage.Remote) and file.url.startswith(f'{entry.rstrip("/")}/') for file in found
    )
    if is_folder and not (found := _named_as_text(entry, found)):
        raise UserError(
            f'{entry!r} holds no {", ".join(_FOLDER_SUFFIXES)} files. A pattern selects other names.'
        )
    return found


def _text_files(folder: Path) -> list[Path]:
    return _named_as_text(folder, sorted(_walk(folder)))


def _named_as_text(folder: str | Path, files: list[_S]) -> list[_S]:
    others = [name_of(file) for file in files if suffix_of(name_of(file)) not in _FOLDER_SUFFIXES]
    if 0 < len(others) < len(files):
        logger.warning(
            f'{folder}: left out {len(others)} of {len(files)} files, such as {others[0].name}, '
            f'for not being named {", ".join(_FOLDER_SUFFIXES)}. A pattern selects any name.'
        )
    return [file for file in files if suffix_of(name_of(file)) in _FOLDER_SUFFIXES]


def _walk(root: Path, without: Collection[str] = ()) -> Iterator[Path]:
    """The files below ``root`` that are not hidden, nor in a folder named in ``without``."""
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith('.') and name not in without]
        yield from (Path(folder, name) for name in names if not name.startswith('.'))


def _stdlib_splits() -> dict[str, list[Path]]:
    root = Path(sysconfig.get_path('stdlib'))
    sources = sorted(
        path
        for path in _walk(root, _NOT_STDLIB)
        # The files about this very installation would make the text differ from machine to machine.
        if path.suffix == '.py'
        and not path.name.startswith(('_sysconfigdata', 'sitecustomize'))
        and not path.parent.name.startswith('config-')
        and path.stat().st_size > 1  # Empty markers of packages.
    )
    if not sources:
        raise UserError(f'this Python has no source files in {root}. Name text files of your own.')

    def lot(path: Path) -> bytes:
        return hashlib.sha256(path.relative_to(root).as_posix().encode()).digest()

    held_out, room = set(), _HELD_OUT_BYTES
    for path in sorted(sources, key=lot):
        size = path.stat().st_size
        if room > 0 and size <= _HELD_OUT_BYTES // 10:  # No single module may dominate the score.
            held_out.add(path)
            room -= size
    return {
        'stdlib:train': [path for path in sources if path not in held_out],
        'stdlib:val': sorted(held_out),
    }
