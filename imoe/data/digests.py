"""Fingerprints of datasets and names of cached files. Both are stored, so they must never change."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from imoe.errors import reading_file

_SMALL_FILE_BYTES = 1 << 20
# How much of a dataset is looked at: bytes of all its arrays, items of each list, and levels of lists.
_ARRAY_BYTES, _ITEMS, _LEVELS = 64 << 20, 1024, 3


def fingerprint_of(*parts: Any) -> str:
    """A hash by which a resume detects changed data. A part is bytes, a contiguous array or None."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(b'' if part is None else part)
    return digest.hexdigest()


def fingerprint_of_arrays(dataset: object) -> str | None:
    """A hash of the arrays that a dataset without a fingerprint holds, if any. No sample is read."""
    arrays = list(_arrays_in(dataset))
    digests = [_digest_of_array(array, _ARRAY_BYTES // len(arrays)) for array in arrays]
    return fingerprint_of(*digests) if digests else None


def _arrays_in(dataset: object) -> Iterator[np.ndarray | torch.Tensor]:
    if isinstance(dataset, Subset):
        yield np.asarray(dataset.indices)
        yield from _arrays_in(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _arrays_in(part)
    else:
        yield from _arrays_under(getattr(dataset, '__dict__', dataset), _LEVELS)


def _arrays_under(value: Any, levels: int) -> Iterator[np.ndarray | torch.Tensor]:
    """The walk is bounded, since annotations may number millions, or refer to each other."""
    if _is_plain_array(value):
        yield value
    elif levels and isinstance(value, dict | list | tuple):
        items = list(value.values()) if isinstance(value, dict) else value
        for item in _evenly_spaced(items, _ITEMS):
            yield from _arrays_under(item, levels - 1)


def _evenly_spaced(items: Any, most: int) -> Any:
    return items[:: max(math.ceil(len(items) / most), 1)]


def _is_plain_array(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _digest_of_array(array: np.ndarray | torch.Tensor, budget: int) -> bytes:
    """Of a large array, which may be memory-mapped, only evenly spaced rows are hashed."""
    if array.ndim and array.nbytes > budget:
        most_rows = min(max(budget * len(array) // array.nbytes, 1), _ITEMS)
        array = _evenly_spaced(array, most_rows)
    if isinstance(array, torch.Tensor):
        flat = array.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        array = flat.view(torch.uint8).numpy()
    return hashlib.blake2b(array.tobytes(), digest_size=8).digest()


def fingerprint_of_file(path: Path, budget: int) -> str:
    """A hash of the content, or of the start, middle and end of a file of more than ``budget`` bytes."""
    with reading_file(path), path.open('rb') as file:
        size, piece = path.stat().st_size, budget // 3
        if size <= budget:
            return fingerprint_of(file.read())
        starts = (0, (size - piece) // 2, size - piece)
        return fingerprint_of(*(os.pread(file.fileno(), piece, start) for start in starts))


def cache_name(recipe: object) -> str:
    """The name of a cached file, from plain data about all that decides its content."""
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]


def stamp(source: Path) -> object:
    """A cache key that changes when the file does. Only a small file is hashed, to keep start-up fast."""
    with reading_file(source):
        status = source.stat()
        if status.st_size <= _SMALL_FILE_BYTES:
            return hashlib.sha256(source.read_bytes()).hexdigest()
    # The change time catches an edit that kept the size and put the modification time back.
    return str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
