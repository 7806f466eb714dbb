"""From labels as they are written to the numbers of classes."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence

from imoe.errors import UserError, suggest

Place = tuple[str | os.PathLike, int]
"""A file and a line in it, or a folder and 0."""

_MAX_CLASSES = 1_000_000
_INDEX = re.compile(r'\+?([0-9]+)(?:[.,]0*)?')  # A spreadsheet may write 3 as 3.0.
_NUMERIC = re.compile(r'[-+]?[0-9][-+0-9.,;\s]*')


def plain_name(name: str) -> str:
    """What two spellings of one class have in common."""
    return ' '.join(unicodedata.normalize('NFKC', name).replace('_', ' ').split()).casefold()


def number_classes(lines: Mapping[str, Place], given: Sequence[str] | None) -> tuple[list[str], list[int]]:
    """The class names, and the class of each distinct label. ``lines`` says where each first stands."""

    def refuse(label: str, expected: str) -> UserError:
        source, line = lines[label]
        place = f'{source}, line {line}' if line else source
        return UserError(f'{place}: found the label {label!r}, expected {expected}')

    numeric = [label for label in lines if _NUMERIC.fullmatch(label)]
    # The name of a folder is a name, even if it is all digits.
    listed = any(line for _, line in lines.values())
    if given is not None:
        places = {plain_name(name): index for index, name in enumerate(given)}
        places |= {name: index for index, name in enumerate(given)}
        matches = {label: places.get(label, places.get(plain_name(label), -1)) for label in lines}
        unknown = [label for label, index in matches.items() if index < 0]
        if not unknown:
            return list(given), list(matches.values())
        if len(numeric) < len(lines):
            label = next((label for label in unknown if label not in numeric), unknown[0])
            raise refuse(label, f'one of class_names. {suggest(label, given):.200}')
    elif not (numeric and listed):
        spaced = {label: label.replace('_', ' ') for label in lines}
        names, spellings = sorted(set(spaced.values())), dict[str, str]()
        for label, name in spaced.items():
            if listed and (other := spellings.setdefault(plain_name(name), name)) != name:
                raise refuse(label, f'the spelling {other!r}. If they are two classes, set class_names.')
        places = {name: index for index, name in enumerate(names)}
        return names, [places[name] for name in spaced.values()]
    elif len(numeric) < len(lines):
        odd = next(label for label in lines if (label in numeric) != (2 * len(numeric) >= len(lines)))
        raise refuse(odd, 'all labels to be numbers or all to be names. For a mixture, set class_names.')

    classes, limit = [], _MAX_CLASSES if given is None else len(given)
    for label in lines:
        match = _INDEX.fullmatch(label)
        if not match or int(match[1]) >= limit:
            raise refuse(label, f'a whole number from 0 to {limit - 1}.')
        classes.append(int(match[1]))
    return list(given or map(str, range(max(classes) + 1))), classes
