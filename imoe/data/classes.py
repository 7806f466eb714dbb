"""Map the labels in a file to class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from imoe.errors import UserError, suggest
from imoe.logs import logger
from imoe.storage import Location

Place = tuple[Location, int]
"""A file and a line in it, or a folder and 0."""

_MAX_CLASSES = 1_000_000
# A spreadsheet may write 3 as 3.0, and NumPy as 3.000e+00.
_INDEX = re.compile(r'\+?[0-9]+([.,]0*)?|[0-9](\.[0-9]+)?[eE]\+[0-9]{2}')
_NUMERIC = re.compile(r'[-+]?[0-9][-+0-9.,;\s]*([eE][-+][0-9]{2})?')
_MISSING = frozenset({'NA', 'N/A', 'n/a', '#N/A', '<NA>', 'nan', 'NaN', 'NULL', 'null'})
_REMARK = re.compile(r'(?<=\w)(?:[.,;]+|\s+(?:#|//).*)$')
_LISTED_CLASSES = 20


class ClassFile(list[str]):
    """The names that a file gives the classes.

    Attributes:
        first: The number that the file gives its first class, 0 or 1, or None if it has no numbers.
        aliases: The class of whatever else a label may be, such as one of ImageNet's synset ids.
        header: A first line such as ``name`` that was left out, though it may be a class.
    """

    def __init__(self, names: Iterable[str], path: Location, first: int | None = None) -> None:
        super().__init__(names)
        self.path, self.first = path, first
        self.aliases: dict[str, int] = {}
        self.header = ''


def plain_name(name: str) -> str:
    """A name normalised for case, underscores, white space and Unicode form."""
    return ' '.join(unicodedata.normalize('NFKC', name).replace('_', ' ').split()).casefold()


def number_classes(lines: Mapping[str, Place], given: Sequence[str] | None) -> tuple[list[str], list[int]]:
    """The class names, and the class of each distinct label. ``lines`` gives where each first occurs."""
    numeric = {label for label in lines if _NUMERIC.fullmatch(label)}
    if isinstance(given, ClassFile) and _header_is_class(given, lines):
        given = [given.header, *given]
    if given is not None:
        by_name = _match_names(lines, given, numeric)
        classes = by_name or _match_numbers(lines, given)
        if isinstance(given, ClassFile) and given.first is None and not given.aliases:
            _suspect_header(given, classes, bool(by_name))
        return list(given), classes
    # The name of a folder is a name, even if it is all digits.
    listed = any(line for _, line in lines.values())
    if not (numeric and listed):
        return _sort_names(lines, listed)
    if len(numeric) < len(lines):
        odd = next(label for label in lines if (label in numeric) != (2 * len(numeric) >= len(lines)))
        expected = 'all labels to be numbers or all to be names. For a mixture, set class_names.'
        raise UserError(f'{found_label(lines, odd)}, expected {expected}')
    classes = _match_numbers(lines, None)
    if min(classes) > 0 and max(classes) > 1:
        source = next(iter(lines.values()))[0]
        logger.warning(
            f'{source}: no sample has the label 0, so class 0 is empty. If the labels count from 1, set '
            "class_names to ['1', '2', ...], or for media to a file that numbers the names from 1."
        )
    return [str(index) for index in range(max(classes) + 1)], classes


def log_classes(source: object, names: Sequence[str], labels: np.ndarray) -> None:
    """Show what was read, so that a misread file is seen at once."""
    counts = np.bincount(labels, minlength=len(names))
    shown = [
        f'{name!r:.40} ({count:,})' for name, count in zip(names[:_LISTED_CLASSES], counts, strict=False)
    ]
    if len(names) > _LISTED_CLASSES:
        last = f'{names[-1]!r:.40} ({counts[-1]:,}); {counts.min():,} to {counts.max():,} in each'
        shown = [*shown[:5], '...', last]
    logger.info(f'{source}: {len(labels):,} samples in {len(names):,} classes: {", ".join(shown)}.')
    if len(labels) > 2 and counts.max() == 1 and all(map(str.isdigit, names)):
        logger.warning(f'{source}: no two samples have the same label. Are the labels row numbers or ids?')


def warn_of_contradictions(
    source: object, hashes: np.ndarray, labels: np.ndarray, sample: Callable[[int], object]
) -> None:
    """Name a sample that is listed again with another label. ``hashes`` are those of the samples."""
    if np.diff(np.sort(hashes)).all():
        return
    order = hashes.argsort(kind='stable')
    repeats = order[1:][(np.diff(hashes[order]) == 0) & (np.diff(labels[order]) != 0)]
    if len(repeats):
        logger.warning(
            f'{source}: {len(repeats):,} row(s) repeat a sample with another label, such as '
            f'{sample(int(repeats.min()))!r:.200}. Each row is kept as a sample.'
        )


def found_label(lines: Mapping[str, Place], label: str) -> str:
    """The start of a message about a label."""
    source, line = lines[label]
    return f'{source}{f", line {line}" if line else ""}: found the label {label!r:.200}'


def _match_names(lines: Mapping[str, Place], given: Sequence[str], numeric: set[str]) -> list[int] | None:
    """None if the labels are the numbers of the classes instead."""
    places = dict(given.aliases) if isinstance(given, ClassFile) else {}
    places |= {plain_name(name): index for index, name in enumerate(given)}
    places |= {name: index for index, name in enumerate(given)}
    matches = {label: places.get(label, places.get(plain_name(label), -1)) for label in lines}
    if unknown := [label for label, index in matches.items() if index < 0]:
        if len(numeric) == len(lines):
            return None
        label = next(iter([label for label in unknown if label not in numeric] or unknown))
        raise UserError(
            f'{found_label(lines, label)}, expected one of class_names. {suggest(label, given):.200}'
        )
    # ImageNet has two classes called crane, so a name may be repeated as long as no label uses it.
    exact, plain = Counter(given), Counter(map(plain_name, given))
    for label in lines:
        if (exact[label] or plain[plain_name(label)]) > 1:
            raise UserError(f'{found_label(lines, label)}, which class_names has more than once.')
    return list(matches.values())


def _match_numbers(lines: Mapping[str, Place], given: Sequence[str] | None) -> list[int]:
    first = (given.first or 0) if isinstance(given, ClassFile) else 0
    count = _MAX_CLASSES if given is None else len(given)
    classes = []
    for label in lines:
        number = float(label.replace(',', '.')) if _INDEX.fullmatch(label) else -1.0
        if not (number.is_integer() and first <= number < first + count):
            expected = f'a whole number from {first} to {first + count - 1}'
            if first:
                expected += ', since class_names numbers the classes from 1'
            elif number == count and '0' not in lines:
                expected += (
                    ". If the labels count from 1, so must class_names: ['1', '2', ...], or a numbered file"
                )
            raise UserError(f'{found_label(lines, label)}, expected {expected}.')
        classes.append(int(number) - first)
    return classes


def _header_is_class(given: ClassFile, labels: Collection[str]) -> bool:
    """Whether a label names the header, or the numbers run from 0 to one past the names below it."""
    if not given.header:
        return False
    return plain_name(given.header) in map(plain_name, labels) or {'0', str(len(given))} <= set(labels)


def _suspect_header(given: ClassFile, classes: Sequence[int], by_name: bool) -> None:
    """A header leaves the first class empty if the labels are names, and the last if they are numbers."""
    unused = set(range(len(given))) - set(classes)
    suspects = unused & ({0} if by_name else {0, len(given) - 1})
    # Names find their classes in spite of a header, so a split that lacks several gets no warning.
    if len(given) > 2 and suspects and not (by_name and len(unused) > 1):
        logger.warning(
            f'{given.path}: no sample has the class {given[max(suspects)]!r}. If the first line, '
            f'{given[0]!r}, is a header, or if the labels count from 1, every class is shifted. Then remove '
            'the header, or number the names.'
        )


def _sort_names(lines: Mapping[str, Place], listed: bool) -> tuple[list[str], list[int]]:
    spaced = {label: label.replace('_', ' ') for label in lines}
    composed = {label: unicodedata.normalize('NFC', name) for label, name in spaced.items()}
    # Composing accents changes how names sort, so it is done only where it joins two labels.
    if len(set(composed.values())) < len(set(spaced.values())):
        spaced = composed
    names, spellings = sorted(set(spaced.values())), dict[str, str]()
    places = {name: index for index, name in enumerate(names)}
    for label, name in spaced.items():
        other = spellings.setdefault(plain_name(name), name)
        if other != name and listed:
            expected = f'the spelling {other!r}. If they are two classes, set class_names.'
            raise UserError(f'{found_label(lines, label)}, expected {expected}')
        if other == name:
            other = _REMARK.sub('', name)
        if other != name and other in places:
            logger.warning(f'{found_label(lines, label)}, which becomes a class of its own beside {other!r}.')
        elif label in _MISSING:
            logger.warning(
                f'{found_label(lines, label)}, which becomes a class but may mark a missing label.'
            )
    return names, [places[name] for name in spaced.values()]
