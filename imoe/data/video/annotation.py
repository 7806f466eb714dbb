"""The layout in which Uni-Perceiver keeps Kinetics and Moments in Time."""

from collections.abc import Sequence

from imoe import storage
from imoe.data.classes import plain_name
from imoe.data.files.records import read_json
from imoe.data.files.sources import check_listed
from imoe.data.vision import read_class_names
from imoe.data.vision.class_names import filled_lines
from imoe.data.vision.files import LabelledFiles
from imoe.data.vision.lists import unquote
from imoe.errors import UserError, suggest
from imoe.storage import Location
from imoe.storage.reading import read_text


def read_annotation(
    path: Location,
    subset: str,
    extension: str,
    root: Location,
    class_names: Sequence[str] | None,
    labelled: bool,
) -> LabelledFiles:
    """The videos ``root/subset/label/name + extension`` of an ``annotation.json``.

    If they lie beside it, ``category_mapping.txt`` orders the classes and ``exclude_list.txt`` names videos
    to leave out.
    """
    labels = _read_labels(path, subset)
    if storage.is_file(exclusions := storage.join(storage.parent(path), 'exclude_list.txt')):
        excluded = {unquote(line.strip(' \t,;')) for line in filled_lines(read_text(exclusions)).values()}
        labels = {name: label for name, label in labels.items() if not excluded & {name, name + extension}}
    folders = {label: label for label in labels.values()}
    for label in folders:
        if ' ' in label and not storage.is_folder(f'{root}/{subset}/{label}'):
            folders[label] = label.replace(' ', '_')
    entries = ((f'{subset}/{folders[label]}/{name}{extension}', label, 0) for name, label in labels.items())

    order = class_names
    if storage.is_file(mapping := storage.join(storage.parent(path), 'category_mapping.txt')):
        mapped = [name.replace('_', ' ') for name in read_class_names(mapping)]
        order = mapped if class_names is None or _rewords(class_names, mapped) else class_names
    found = LabelledFiles(entries, root, order, path, labelled)
    if class_names and order is not class_names:
        found.class_names = list(class_names)

    if not len(found):
        raise UserError(f'{exclusions} leaves none of the {subset} videos.')
    advice = f'holds {subset}/, and extension if the names lack it'
    check_listed(path, range(len(found)), found.path, advice)
    return found


def _read_labels(path: Location, subset: str) -> dict[str, str]:
    content = read_json(path)
    database = content.get('database') if isinstance(content, dict) else None
    if not isinstance(database, dict):
        raise UserError(f'{path}: expected {{"database": {{name: entry, ...}}}}.')
    labels, subsets = {}, set()
    for name, entry in database.items():
        match entry:
            case {'subset': str(other)} if plain_name(other) != plain_name(subset):
                subsets.add(other)
            case {'subset': str(), 'annotations': {'label': str(label)}} if label:
                labels[name] = label
            case _:
                raise UserError(
                    f'{path}, video {name!r}: found {entry!r:.200}, expected '
                    '{"subset": ..., "annotations": {"label": ...}}.'
                )
    if not labels:
        raise UserError(f'{path} has no video of the subset {subset!r}. {suggest(subset, subsets)}')
    return labels


def _rewords(names: Sequence[str], mapped: Sequence[str]) -> bool:
    """Whether ``names`` are the mapped classes in their order, some perhaps in other words."""
    places = {plain_name(name): index for index, name in enumerate(mapped)}
    return len(names) == len(mapped) and all(
        places.get(plain_name(name), index) == index for index, name in enumerate(names)
    )
