"""Where a stream of lines is cut into blocks, by the rules of fairseq's ``sample_break_mode``."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

BreakMode = Literal['none', 'complete', 'complete_doc', 'eos']


def cut_at_lines(
    line_lengths: Iterable[np.ndarray], room: int, mode: BreakMode
) -> tuple[np.ndarray, np.ndarray, int]:
    """Blocks of whole lines: starts, lengths, and the tokens lost in lines that exceed ``room``.

    Args:
        line_lengths: The tokens in each line, in chunks of any size. A line of one token is blank.
    """
    by_document, small = mode == 'complete_doc', np.min_scalar_type(room)
    starts, kept_lengths = [np.empty(0, np.int64)], [np.empty(0, small)]
    position = lost = 0
    block_lengths = line_lengths if mode == 'eos' else _fill(line_lengths, room, by_document)
    for lengths in block_lengths:
        kept = (lengths <= room) & (lengths > int(by_document))
        starts.append((position + np.cumsum(lengths, dtype=np.int64) - lengths)[kept])
        kept_lengths.append(lengths[kept].astype(small))
        position += int(lengths.sum())
        lost += int(lengths[lengths > room].sum())
    return np.concatenate(starts), np.concatenate(kept_lengths), lost


def _fill(line_lengths: Iterable[np.ndarray], room: int, by_document: bool) -> Iterator[np.ndarray]:
    """The lengths of blocks that take lines while they fit. Together they cover the stream."""
    unfinished = np.empty(0, np.int64)  # The last block of a chunk enters the next as one line.
    for chunk in filter(len, line_lengths):
        lengths = np.concatenate([unfinished, chunk])
        # A blank line that seems too long for any block gets one to itself.
        widths = np.where(lengths == 1, room + 1, lengths) if by_document else lengths
        ends = np.cumsum(widths)
        # For every line at once: where the next block would start, if one started here.
        following = np.searchsorted(ends, ends - widths + np.maximum(widths, room), 'right').data
        firsts, line = [], 0
        while line < len(following):
            firsts.append(line)
            line = following[line]
        blocks = np.add.reduceat(lengths, firsts)
        yield blocks[:-1]
        unfinished = blocks[-1:]
    yield unfinished
