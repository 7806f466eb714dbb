"""The shuffled order of the samples, for any position in any epoch."""

import numpy as np

from imoe.seeding import derive_seed

_BLOCK = 4096
_ROUNDS = 8


class SampleOrder:
    """Maps a position to a sample index. Each epoch is another permutation of the dataset.

    The permutation is a Feistel network rather than a table, so any position is reached at once, memory does
    not grow with the dataset, and the order depends on no library's generator. Checkpoints rely on it: it
    must never change.
    """

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size, self._seed, self._shuffle = size, seed, shuffle
        self._half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
        self._block_key = (-1, -1)
        self._block: list[int] = []

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self._size)
        if not self._shuffle:
            return offset
        block, within = divmod(offset, _BLOCK)
        if self._block_key != (epoch, block):
            offsets = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self._size), dtype=np.uint64)
            self._block_key, self._block = (epoch, block), self._permute(offsets, epoch).tolist()
        return self._block[within]

    def take(self, positions: range) -> list[int]:
        """The indices at consecutive positions."""
        indices: list[int] = []
        while (left := len(positions) - len(indices)) > 0:
            position = positions[len(indices)]
            first = self[position]  # Also computes its block.
            if self._shuffle:
                within = position % self._size % _BLOCK
                indices += self._block[within : within + left]
            else:
                indices += range(first, min(first + left, self._size))
        return indices

    def _permute(self, values: np.ndarray, epoch: int) -> np.ndarray:
        keys = [np.uint64(derive_seed(self._seed, 'order', epoch, turn)) for turn in range(_ROUNDS)]
        if self._half_bits == 3:  # Tiny datasets: one pass over the whole range, rather than many walks.
            everything = self._scramble(np.arange(64, dtype=np.uint64), keys)
            return everything[everything < self._size]
        # The network permutes a power of 4. A value that leaves the dataset is fed back until it returns.
        outside = np.ones(len(values), dtype=bool)
        while outside.any():
            values[outside] = self._scramble(values[outside], keys)
            outside = values >= self._size
        return values

    def _scramble(self, values: np.ndarray, keys: list[np.uint64]) -> np.ndarray:
        bits = np.uint64(self._half_bits)
        left, right = values >> bits, values & np.uint64(2**self._half_bits - 1)
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - bits))
        return left << bits | right
