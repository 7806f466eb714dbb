"""List or clear the cache: tokens, fetched files, the compiled op and whatever else can be made again."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from imoe.errors import UserError, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'action',
        nargs='?',
        choices=['list', 'clear'],
        default='list',
        help='clear leaves what a running process uses (list)',
    )
    parser.add_argument(
        'folders', metavar='FOLDER', nargs='*', help='ops, text, remote, shards or video (all)'
    )


def run(args: argparse.Namespace) -> None:
    from imoe.storage.entries import KINDS, cache_root

    folders = [folder.rstrip('/') for folder in args.folders] or list(KINDS)
    for folder in folders:
        if folder not in KINDS:
            raise UserError(f'The cache has no folder {folder!r}. {suggest(folder, KINDS)}')
    print(f'The cache is {cache_root()}')
    try:
        if args.action == 'clear':
            _clear(folders)
        else:
            _list(folders)
    except OSError as error:
        raise UserError(f'Cannot read {error.filename}: {error.strerror}.') from None


def _list(folders: list[str]) -> None:
    from imoe.storage.entries import list_entries

    print(f'{"folder":<8}{"entries":>9}{"MB":>14}')
    for folder in dict.fromkeys(folders):
        sizes = [size for size in map(_size, list_entries(folder).values()) if size]  # A lock is empty.
        print(f'{folder:<8}{len(sizes):>9,}{sum(sizes) / 1e6:>14,.1f}')


def _clear(folders: list[str]) -> None:
    from imoe.storage.entries import delete_unused, list_entries

    freed = kept = 0
    for folder in folders:
        for entry, paths in list_entries(folder).items():
            size = _size(paths)
            if delete_unused(entry, paths):
                freed += size
            else:
                kept += size
    print(f'Deleted {freed / 1e6:,.1f} MB.')
    if kept:
        print(f'Kept {kept / 1e6:,.1f} MB that running processes use.')


def _size(paths: list[Path]) -> int:
    files = [str(path) for path in paths if not path.is_dir()]
    for path in paths:
        files += [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    size = 0
    for file in files:
        with suppress(FileNotFoundError):  # A run may be writing beside us.
            size += os.lstat(file).st_size
    return size
