"""The lines of a text file, without their line ends."""

from collections.abc import Iterable, Iterator

from imoe.errors import UserError
from imoe.storage import Location
from imoe.storage.reading import BLOCK_LENGTH, open_file, read_text, text_blocks

MAX_LINE_LENGTH = 1 << 28


def read_lines(path: Location) -> list[str]:
    return list(iterate_lines(path))


def iterate_lines(path: Location) -> Iterator[str]:
    """The lines of a list or a table, a few at a time. All at once they take several times the memory."""
    text = read_text(path)
    blocks = (text[start : start + BLOCK_LENGTH] for start in range(0, len(text), BLOCK_LENGTH))
    return split_lines(blocks, path)


def stream_lines(path: Location) -> Iterator[str]:
    """The lines of a file of any size."""
    with open_file(path) as file:
        yield from split_lines(text_blocks(file, path), path)


def split_lines(blocks: Iterable[str], path: Location) -> Iterator[str]:
    """As ``str.split``, and without the byte-order marks that joining files leaves at the start of lines."""
    unfinished: list[str] = []
    for block in blocks:
        first, *others = block.split('\n')
        unfinished.append(first)
        if others:
            for line in [''.join(unfinished), *others[:-1]]:
                yield line.lstrip('\ufeff')
            unfinished = others[-1:]
        elif sum(map(len, unfinished)) > MAX_LINE_LENGTH:
            raise UserError(f'{path} has a line of more than {MAX_LINE_LENGTH:,} characters, the limit.')
    yield ''.join(unfinished).lstrip('\ufeff')
