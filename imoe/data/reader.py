"""Read the samples of a micro-batch, each with the seed of its position."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from imoe import seeding
from imoe.data.order import SampleOrder
from imoe.errors import UserError


class Job(NamedTuple):
    """A micro-batch that is yet to be read. ``places`` are those that a ``Stream`` gave for its positions."""

    positions: range
    rows: int
    slot: int
    task: str = ''
    places: Sequence[Any] = ()


class Reader:
    """Turns positions into collated samples, here or in a worker.

    Seeding Python and NumPy costs more than reading a cheap sample. It stops once the first samples have
    used neither, and if a later one does after all, its micro-batch is read again and seeding resumes.
    """

    def __init__(self, dataset: Any, seed: int, shuffle: bool) -> None:
        self._dataset, self._order, self._seed = dataset, SampleOrder(len(dataset), seed, shuffle), seed
        self._first_seed = seeding.derive_seed(seed, 'sample') % 2**32
        self._on_trial = 64.0  # Samples still to be watched; infinite once one has drawn.

    def __call__(self, job: Job) -> Any:
        if job.places:
            return self._collate([self._dataset.read(place) for place in job.places])
        if self._on_trial <= 0:
            seeding.mark_python_and_numpy()
            batch = self._collate(self._read(job.positions))
            if seeding.still_marked():
                return batch
            self._on_trial = math.inf
        return self._collate([self._read_seeded(position) for position in job.positions])

    def _read_seeded(self, position: int) -> Any:
        seeding.seed_all(self._seed, 'sample', position)
        before = seeding.python_and_numpy_state() if self._on_trial < math.inf else None
        (sample,) = self._read(range(position, position + 1))
        unused = before and seeding.python_and_numpy_state() == before
        self._on_trial = self._on_trial - 1 if unused else math.inf
        return sample

    def _read(self, positions: range) -> list[Any]:
        samples, seed_torch = [], torch.default_generator.manual_seed
        for position, index in zip(positions, self._order.take(positions), strict=True):
            # An odd stride gives 2 ** 32 positions in a row a seed each, without the cost of a hash.
            seed_torch((self._first_seed + position * 0x9E3779B9) % 2**32)
            samples.append(self._dataset[index])
        return samples

    def _collate(self, samples: list[Any]) -> Any:
        if hasattr(self._dataset, 'collate'):
            return self._dataset.collate(samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            name = type(self._dataset).__name__
            raise UserError(
                f'The samples of {name} cannot be stacked: {error}. Give it a method collate(samples).'
            ) from error
