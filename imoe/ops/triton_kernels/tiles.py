"""The tile sizes of the grouped GEMMs. They are fixed, since autotuning would change the order of sums."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from imoe.ops.triton_kernels.launching import power_of_two


class Tile(NamedTuple):
    """A program computes ``[rows, columns]`` of the result, ``depth`` terms of each sum at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_HOPPER = {  # Large tiles that do not spill registers. They have not been timed.
    'gated_up': Tile(128, 256, 64, 8, 4),
    'up': Tile(128, 128, 64, 8, 4),
    'project': Tile(128, 256, 64, 8, 3),
    'down_backward': Tile(128, 128, 64, 8, 3),
    'outer': Tile(128, 256, 64, 8, 4),
}
# For other cards: within the 99 KiB of shared memory that the smallest of them has, and without spills.
_PORTABLE = dict.fromkeys(_HOPPER, Tile(128, 128, 32, 8, 4)) | {'down_backward': Tile(128, 64, 32, 8, 4)}
_FP32 = Tile(64, 128, 16, 8, 3)
# Rows that do not start on 16 bytes are loaded a number at a time, and those addresses take registers.
_UNALIGNED = Tile(64, 64, 32, 4, 3)


def tile_options(kernel: str, operand: Tensor, columns: int, width: int = 0) -> dict:
    """The constants and launch options of ``kernel``, for a result with this many columns.

    ``width`` is the length of the rows of any further matrix that it reads or writes.
    """
    row_lengths = [size for size in (operand.shape[1], columns, width) if size > 1]  # A bias has one column.
    if any(length * operand.itemsize % 16 for length in row_lengths):
        tile = _UNALIGNED
    elif operand.dtype == torch.float32:
        tile = _FP32
    else:
        tile = (_HOPPER if capability(operand.device) == (9, 0) else _PORTABLE)[kernel]
    precision = 'tf32' if torch.backends.cuda.matmul.fp32_precision == 'tf32' else 'ieee'
    return dict(
        ROWS=tile.rows,
        COLUMNS=min(tile.columns, max(power_of_two(columns), 32)),
        DEPTH=tile.depth,
        PRECISION=precision if operand.dtype == torch.float32 else 'ieee',
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
