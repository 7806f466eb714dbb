"""Sum named numbers over the ranks in one collective, without pickling them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from imoe.parallel.world import World

K = TypeVar('K')


class _Entry(NamedTuple):
    key: Any
    shape: tuple[int, ...]
    is_integer: bool


class HostReducer:
    """``World.sum`` for numbers and fp64 arrays, where the same keys come back in every update.

    Each key has its columns in a vector: first its position in a rank's mapping, or 0 if that lacks it, and
    then its values. The ranks exchange the keys themselves only when one has a new key, which it marks in
    column 0.

    The vectors are all-gathered and added by rank. An all-reduce would add in an order that depends on the
    column, and so on the keys seen so far, and a resumed run would differ from an unbroken one.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._columns: dict[_Entry, slice] = {}
        self._width = 1

    def sum(self, values: Mapping[K, Any]) -> dict[K, Any]:
        """The sums over ranks, key by key. A rank may lack any key. A collective."""
        if self._world.size == 1:
            return dict(values)
        own = {_Entry(key, np.shape(value), isinstance(value, int)): value for key, value in values.items()}
        rows = self._all_gather(own)
        if rows[:, 0].any():
            for entries in self._world.gather(list(own)):
                self._add_columns(entries)
            rows = self._all_gather(own)
        return self._totals(rows)

    def _add_columns(self, entries: list[_Entry]) -> None:
        for entry in entries:
            if entry not in self._columns:
                start = self._width
                self._width += 1 + math.prod(entry.shape)
                self._columns[entry] = slice(start, self._width)

    def _all_gather(self, own: Mapping[_Entry, Any]) -> np.ndarray:
        row = np.zeros(self._width)
        for position, (entry, value) in enumerate(own.items(), 1):
            if entry in self._columns:
                row[self._columns[entry]] = np.append(position, value)
            else:
                row[0] = 1
        rows = np.empty((self._world.size, self._width))
        dist.all_gather(list(torch.from_numpy(rows)), torch.from_numpy(row), group=self._world.group)
        return rows

    def _totals(self, rows: np.ndarray) -> dict[Any, Any]:
        """The keys are in the order in which they first appear, rank by rank."""
        with np.errstate(invalid='ignore', over='ignore'):  # The caller deals with what is not finite.
            sums = rows.sum(0)
        first_ranks = (rows != 0).argmax(0)

        def first_appearance(entry: _Entry) -> tuple[int, float]:
            column = self._columns[entry].start
            return first_ranks[column], rows[first_ranks[column], column]

        present = [entry for entry, columns in self._columns.items() if sums[columns.start]]
        totals: dict[Any, Any] = {}
        for entry in sorted(present, key=first_appearance):
            total = sums[self._columns[entry]][1:].reshape(entry.shape)
            if not entry.shape:
                total = int(total) if entry.is_integer else float(total)
            # A key has two entries if its value is an integer on some ranks only.
            totals[entry.key] = totals[entry.key] + total if entry.key in totals else total
        return totals
