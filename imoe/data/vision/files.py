"""Labelled files of any media: a folder per class, a ``path label`` list or a CSV."""

import itertools
import os
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from imoe import storage
from imoe.data.classes import number_classes, plain_name, warn_of_contradictions
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import check_listed
from imoe.data.strings import PackedStrings
from imoe.data.vision.class_names import read_names
from imoe.data.vision.lists import ListEntry, folder_of, read_list
from imoe.errors import UserError
from imoe.logs import logger
from imoe.storage import Location

_UCF101_LIST = re.compile(r'(train|test)list0[123]\.txt')


class LabelledFiles:
    """Paths and labels in three arrays, so that forked workers share them however many there are.

    Args:
        entries: ``(path, label, line)``. A label is a class name or number, as text. The line, if not 0,
            serves in messages.
        root: The folder that relative paths start from.
        class_names: The classes in order. By default they are the names found, sorted, or the numbers.
        source: The file or folder that the entries come from, for messages.
        labelled: Whether there are labels.

    Attributes:
        labels: The class of each file, or None.
        class_names: The name of each class, where underscores in a name that was found have become spaces.
        fingerprint: Changes with the paths and labels, but not when the root moves.
    """

    def __init__(
        self,
        entries: Iterable[ListEntry],
        root: Location = '',
        class_names: Sequence[str] | None = None,
        source: Location = '',
        labelled: bool = True,
    ) -> None:
        self.root = storage.absolute(root)
        self._paths = PackedStrings()
        codes, found, lines = array('i'), dict[str, int](), dict[str, int]()
        hashes, folders = array('q'), list[str]()
        for path, label, line in entries:
            self._paths.append(path)
            if label not in found:
                found[label], lines[label] = len(found), line
                folders.append(folder_of(path))
            codes.append(found[label])
            if line:
                hashes.append(hash(path))

        self.labels: np.ndarray | None = None
        self.class_names: list[str] = []
        if labelled:
            places = {label: (source, line) for label, line in lines.items()}
            self.class_names, classes = number_classes(places, class_names)
            self.labels = np.array(classes, '<i4')[np.asarray(codes)]
            if hashes:
                _compare_with_folders(source, self.class_names, classes, folders)
                warn_of_contradictions(source, np.asarray(hashes), self.labels, self._paths.__getitem__)
        self.fingerprint = fingerprint_of(self._paths.data, self.labels)

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, index: int) -> str:
        return storage.join(self.root, self._paths.file_name(index))


def read_labelled(
    files: Location,
    extensions: Collection[str],
    root: Location | None = None,
    class_names: Sequence[str] | None = None,
    labelled: bool = True,
) -> LabelledFiles:
    """Read a folder with a sub-folder per class, a ``path label`` list or a CSV.

    Args:
        extensions: Those of the media, in lower case with the dot. A folder's other files are left out.
        root: Where the paths of a list start. By default, the list's own folder.
        class_names: The classes in order, if the files are not to decide it.
        labelled: Without labels, a folder may have any layout and a list needs only paths.
    """
    source = storage.expand(files)
    if storage.is_folder(source):
        if root is not None:
            raise UserError(f'{source} is a folder, so root has no effect. Set root to None.')
        found = LabelledFiles(_scan(source, extensions, labelled), source, class_names, source, labelled)
        if not len(found):
            raise UserError(f'{source} holds no file that ends in {", ".join(sorted(extensions))}.')
        return found

    if not (os.path.exists(source) or storage.is_file(source)):
        raise UserError(f'There is no folder or file {source}.')
    if Path(source).suffix.lower() in extensions:
        raise UserError(f'{source} is a single sample, expected a folder, a list or a CSV.')
    start = storage.parent(source) if root is None else storage.expand(root)
    if labelled and class_names is None and _UCF101_LIST.fullmatch(Path(source).name):
        names = storage.join(storage.parent(source), 'classInd.txt')  # Its labels count from 1.
        class_names = read_names(names) if storage.is_file(names) else None
    entries = read_list(source, start, extensions, labelled)
    first = list(itertools.islice(entries, 1))
    entries = itertools.chain(first, entries)
    if labelled and first and not first[0][1]:
        entries = _labelled_by_folder(source, entries, has_names=class_names is not None)
    found = LabelledFiles(entries, start, class_names, source, labelled)
    if not len(found):
        raise UserError(f'{source} holds no samples.')
    check_listed(source, range(len(found)), found.path, 'its paths start from')
    return found


def _labelled_by_folder(source: str, entries: Iterable[ListEntry], has_names: bool) -> Iterator[ListEntry]:
    """The entries of a list of bare paths, such as UCF101's test list."""
    advice = 'Give each path a label, or set labelled=False if the files have no classes.'
    folders = set()
    for path, _, line in entries:
        if (folder := folder_of(path)) in ('', '.', '..'):
            raise UserError(f'{source}, line {line}: found {path!r}, expected a path and a label. {advice}')
        folders.add(folder)
        yield path, folder, line
    if not has_names:
        if len(folders) == 1:
            raise UserError(f'{source} has no labels, and all its files lie in {folder!r}. {advice}')
        logger.warning(f'{source} has no labels, so the folder of each file is taken for its class.')


def _compare_with_folders(
    source: Location, names: Sequence[str], classes: Sequence[int], folders: Sequence[str]
) -> None:
    """Notice shifted labels. For each distinct label, these are its class and its first file's folder."""
    # The folder of the class 'cat' may be called 'cats'.
    places = {plain_name(name).removesuffix('s'): index for index, name in enumerate(names)}
    shifts = []
    for index, folder in zip(classes, folders, strict=True):
        place = places.get(plain_name(folder).removesuffix('s'))
        if place is None or folder.isdigit():
            continue
        if plain_name(names[place]) == plain_name(names[index]):
            return
        shifts.append(place - index)
        example = f'A file in {folder!r} gets the class {names[index]!r}.'
    if not shifts:
        return
    problem = f'{source}: the labels disagree with the folders. {example}'
    if len(shifts) > 1 and set(shifts) == {1}:
        raise UserError(f'{problem} The first of class_names, {names[0]!r}, shifts every class. Remove it.')
    if len(shifts) > 1 and set(shifts) == {-1}:
        raise UserError(f'{problem} The labels count from 1, so give class_names as a file numbered from 1.')
    logger.warning(f'{problem} Check the order of class_names, and whether labels count from 0 or 1.')


def _scan(folder: str, extensions: Collection[str], labelled: bool) -> Iterator[ListEntry]:
    endings = tuple(extensions)
    paths = _list(folder, endings) if storage.is_url(folder) else walk(folder, endings)
    for path in paths:
        label, nested, _ = path.partition('/')
        if labelled and not nested:
            raise UserError(
                f'{folder}/{path} lies in no class folder. Move it into one, or set labelled=False if the '
                'files have no classes.'
            )
        yield path, label if labelled else '', 0


def _is_hidden(name: str) -> bool:
    return name.startswith('.') or name in ('__MACOSX', '@eaDir')


def _list(url: str, extensions: tuple[str, ...]) -> Iterator[str]:
    """What ``walk`` would find in a local copy."""
    for path in storage.list_remote(url):
        if path.lower().endswith(extensions) and not any(map(_is_hidden, path.split('/'))):
            yield path


def _refuse(folder: str, problem: str) -> None:
    raise UserError(problem) from None


def walk(
    folder: str,
    extensions: tuple[str, ...],
    on_error: Callable[[str, str], None] = _refuse,
    parents: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """Relative paths in an order that no file system changes. Links are followed, but not in circles.

    Args:
        on_error: Given each folder that cannot be listed, and the message.
    """
    real = os.path.realpath(folder)
    if real in parents:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    except OSError as error:  # It may be about one entry, such as a link to itself.
        on_error(folder, f'Cannot read {error.filename or folder}: {error.strerror}.')
        return
    for name, is_folder in entries:
        if _is_hidden(name):
            continue
        if is_folder:
            inner = walk(os.path.join(folder, name), extensions, on_error, parents | {real})
            yield from (f'{name}/{path}' for path in inner)
        elif name.lower().endswith(extensions):
            yield name
