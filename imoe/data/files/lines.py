"""The lines of a text file of any size, without their line ends."""

from collections.abc import Iterable, Iterator

from imoe.errors import UserError
from imoe.storage import Location

MOST_LINE_LENGTH = 1 << 28


def split_lines(blocks: Iterable[str], path: Location) -> Iterator[str]:
    """As ``str.split``, and without the byte-order marks that joining files leaves at the start of lines."""
    unfinished: list[str] = []
    for block in blocks:
        first, *others = block.replace('\n\ufeff', '\n').split('\n')
        unfinished.append(first)
        if others:
            yield ''.join(unfinished).lstrip('\ufeff')
            unfinished = [others.pop()]
            yield from others
        elif sum(map(len, unfinished)) > MOST_LINE_LENGTH:
            raise UserError(f'{path} has a line of more than {MOST_LINE_LENGTH:,} characters, the limit.')
    yield ''.join(unfinished).lstrip('\ufeff')
