"""The idx files in which MNIST and its kin are published."""

import math
import struct
from pathlib import Path

import numpy as np

from imoe.errors import UserError
from imoe.storage.reading import decompressed, open_file

MAX_BYTES = 2**30  # The largest file of EMNIST has half of that.
_UNSIGNED_BYTES = 0x800


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of bytes, from a file that may be compressed."""
    layout = struct.Struct(f'>{1 + dimensions}I')
    with open_file(path) as file, decompressed(file, path) as content:
        header = content.read(layout.size)
        if len(header) < layout.size:
            raise UserError(f'{path} ends within its header.')
        kind, *shape = layout.unpack(header)
        size = math.prod(shape)
        if size > MAX_BYTES:
            if kind != _UNSIGNED_BYTES + dimensions:
                raise UserError(f'{path} is not an idx file of bytes in {dimensions} dimensions.')
            raise UserError(f'{path} declares {size:,} bytes, and the limit is {MAX_BYTES:,}.')
        data = content.read(size)
        if len(data) < size or content.read(1):
            raise UserError(f'{path} does not hold the {size:,} bytes that it declares.')
    return np.frombuffer(data, np.uint8).reshape(shape)
