"""The lists of well-known datasets that do not simply give a path and a label in each row."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from imoe import storage
from imoe.data.classes import ClassFile
from imoe.data.files.tables import lines_of, read_table
from imoe.data.vision.class_names import read_names
from imoe.data.vision.lists import ListEntry, read_list
from imoe.errors import UserError, bad_line
from imoe.storage import Location

_IMAGENET_22K = re.compile(r'(?m)^[ \t]*(n[0-9]{8})[ \t]+([0-9]+)[ \t]+(?=[0-9]+[ \t]*$)')  # Then the class.
_UCF101_LIST = re.compile(r'(train|test)list0[123]\.txt')
_HMDB51_LIST = re.compile(r'\w+_test_split[123]\.txt')


def read_any_list(
    source: Location, text: str, root: Location, extensions: Collection[str], labelled: bool
) -> Iterator[ListEntry]:
    """The entries of a list in the form of a well-known dataset, or else of an ordinary one."""
    top = ''.join(itertools.islice(filter(str.strip, lines_of(text)), 5))
    if _IMAGENET_22K.match(top):
        return read_list(source, _IMAGENET_22K.sub(r'\1/\1_\2.JPEG ', text), root, extensions, labelled)
    if labelled and _HMDB51_LIST.fullmatch(Path(source).name) and re.match(r'[^/\n]+\.avi [012]\s', top):
        raise UserError(
            f'{source} is a split file of HMDB51, where 1 and 2 mean training and test, and are not classes. '
            'Join those of all classes into one list for each, with CLASS/VIDEO.avi in each line.'
        )
    words = set(re.findall(r'\w+', top.casefold()))
    has_paths = any(extension in top.lower() for extension in extensions)  # Such a column has been added.
    if not has_paths and {'youtube_id', 'time_start', 'time_end'} <= words:
        if labelled and 'label' not in words:
            raise UserError(f"{source} is a list of Kinetics without the column 'label'. Set labelled=False.")
        return _kinetics(source, root, 'label' in words)
    if not has_paths and {'imageid', 'predictionstring'} <= words:
        return _imagenet_solution(source)
    return read_list(source, text, root, extensions, labelled)


def names_beside(source: Location) -> ClassFile | None:
    """UCF101's ``classInd.txt``, without which its lists would seem to count from 0."""
    names = storage.join(storage.parent(source), 'classInd.txt')
    return read_names(names) if _UCF101_LIST.fullmatch(Path(source).name) and storage.is_file(names) else None


def _kinetics(source: Location, root: Location, has_labels: bool) -> Iterator[ListEntry]:
    """A clip is named for its video and its seconds, and lies in ``root`` or in the folder of its class."""

    @functools.cache
    def folder_for(label: str) -> str:
        joined = label.replace(' ', '_')
        spellings = label, joined, re.sub(r"['()]", '', joined)  # The last is torchvision's.
        return next((f'{name}/' for name in spellings if storage.is_folder(storage.join(root, name))), '')

    columns = ['youtube_id', 'time_start', 'time_end', 'label']
    for cells, _, line in read_table(source, columns if has_labels else columns[:3], header=True):
        video, *times = cells[:3]
        if not all(cells) or not all(re.fullmatch(r'[0-9]+(\.0*)?', time) for time in times):
            raise bad_line(source, line, cells, 'expected an id, whole seconds and a label')
        start, end = (time.partition('.')[0].zfill(6) for time in times)
        label = cells[3] if has_labels else ''
        folder = folder_for(label) if has_labels else ''
        yield f'{folder}{video}_{start}_{end}.mp4', label, line


def _imagenet_solution(source: Location) -> Iterator[ListEntry]:
    """Kaggle's ``LOC_val_solution.csv`` and ``LOC_train_solution.csv``. A synset stands before each box."""
    for (image, boxes), _, line in read_table(source, ['ImageId', 'PredictionString'], header=True):
        synset = boxes.partition(' ')[0]
        if not re.fullmatch('n[0-9]{8}', synset):
            raise bad_line(source, line, boxes, 'expected a synset such as n01440764')
        folder = f'{synset}/' if image.startswith(f'{synset}_') else ''
        yield f'{folder}{image}.JPEG', synset, line
