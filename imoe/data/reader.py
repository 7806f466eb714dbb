"""Read the samples of a micro-batch, each with the seed of its position."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from imoe import seeding
from imoe.arguments import join_keys
from imoe.data.blend import Blend
from imoe.data.order import SampleOrder
from imoe.errors import UserError
from imoe.memory import explaining_memory, is_failed_allocation, require_memory
from imoe.protocols import Collates, offers

_LARGE_BATCH = 4096
_BATCH_SIZE_ADVICE = 'Lower it or the gradient accumulation, or make the samples smaller.'


class BatchRequest(NamedTuple):
    """A micro-batch that is yet to be read. ``places`` are those that a ``Stream`` gave for its positions."""

    positions: range
    rows: int
    slot: int
    task: str = ''
    places: Sequence[Any] = ()


class BatchReader:
    """Turns positions into a collated batch, in the main process or in a DataLoader worker.

    Seeding the RNGs of Python and NumPy costs more than reading a cheap sample. It stops once the first
    samples have used neither. If a later one does, its micro-batch is read again and seeding resumes.

    Args:
        key: The config section that errors name.
        resident_batches: How many micro-batches are in memory at once.
    """

    def __init__(
        self, dataset: Any, seed: int, shuffle: bool, key: str = '', resident_batches: int = 1
    ) -> None:
        self.dataset = dataset
        self._is_blend = isinstance(dataset, Blend)
        self._order = (
            dataset.order(seed, shuffle) if self._is_blend else SampleOrder(len(dataset), seed, shuffle)
        )
        self._seed = seed
        self._first_seed = seeding.derive_seed(seed, 'sample') % 2**32
        self._samples_to_probe = 64.0  # Infinite once a sample has used the RNG of Python or NumPy.
        self._key = join_keys(key, 'batch_size')
        self._resident_batches = resident_batches
        self._is_measured = False

    def __call__(self, request: BatchRequest) -> Any:
        with explaining_memory(self._key, 'while a batch was read', _BATCH_SIZE_ADVICE):
            if request.places:
                return self._collate((self.dataset.read(place) for place in request.places), request)
            if self._samples_to_probe < math.inf and len(request.positions) > _LARGE_BATCH:
                self._probe_rng_use(request)
            if self._samples_to_probe <= 0:
                seeding.mark_python_and_numpy()
                batch = self._collate(self._read(request.positions), request)
                if seeding.still_marked():
                    return batch
                self._samples_to_probe = math.inf
            return self._collate((self._read_seeded(position) for position in request.positions), request)

    def _probe_rng_use(self, request: BatchRequest) -> None:
        """Probe with the first samples only. Seeding a huge batch throughout would take minutes."""
        for position in request.positions:
            if not 0 < self._samples_to_probe < math.inf:
                return
            self._check_size(self._read_seeded(position), request)

    def _read_seeded(self, position: int) -> Any:
        seeding.seed_all(self._seed, 'sample', position)
        before = seeding.python_and_numpy_state() if self._samples_to_probe < math.inf else None
        (sample,) = self._read(range(position, position + 1))
        unused = before and seeding.python_and_numpy_state() == before
        self._samples_to_probe = self._samples_to_probe - 1 if unused else math.inf
        return sample

    def _read(self, positions: range) -> list[Any]:
        samples, seed_torch = [], torch.default_generator.manual_seed
        for position, index in zip(positions, self._order.take(positions), strict=True):
            # An odd stride gives 2 ** 32 positions in a row a seed each, without the cost of a hash.
            seed_torch((self._first_seed + position * 0x9E3779B9) % 2**32)
            samples.append(self.dataset.read(index) if self._is_blend else self.dataset[index])
        return samples

    def _check_size(self, sample: Any, request: BatchRequest) -> None:
        """Estimate a batch's memory from one sample, before reading it all ends in an out-of-memory kill."""
        if self._is_measured:
            return
        self._is_measured = True
        rows = len(request.positions)
        if offers(self.dataset, Collates):
            if not hasattr(self.dataset.collate, 'keeps_all_data'):
                return
        elif rows > 1:  # The samples are all of one shape, so other micro-batches are alike.
            rows *= self._resident_batches
        size = sum(leaf.nbytes for leaf in tree_leaves(sample) if is_dense(leaf))
        require_memory(rows * size, torch.device('cpu'), self._key, f'{rows:,} samples', _BATCH_SIZE_ADVICE)

    def _collate(self, reading: Iterable[Any], request: BatchRequest) -> Any:
        samples = []
        for sample in reading:
            self._check_size(sample, request)
            samples.append(sample)
        if offers(self.dataset, Collates):
            return self.dataset.collate(samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            if is_failed_allocation(error):
                raise
            name = type(self.dataset).__name__
            raise UserError(
                f'The samples of {name} cannot be stacked: {error}. Give it a method collate(samples).'
            ) from error


def is_dense(value: Any) -> bool:
    """Whether it is an array or a tensor in one block of CPU memory."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout == torch.strided and not value.is_nested
    return isinstance(value, np.ndarray)
