"""Random state as a function of where a run is, so that none has to be saved for an exact resume."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on ``parts`` alone, on every machine."""
    digest = hashlib.blake2b('/'.join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, 'little') >> 1


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, and that of ``device``."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed >> 31)  # torch reads the low 32 bits, and would otherwise draw the same numbers.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != 'cpu':
        torch.get_device_module(device).manual_seed(seed)


def seed_torch(*parts: int | str) -> None:
    """What ``seed_all`` does to torch's CPU generator, in a fifth of the time."""
    torch.default_generator.manual_seed(derive_seed(*parts))


def python_and_numpy_state() -> tuple:
    """Equal before and after some code only if that code used neither global generator."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), words.tobytes(), rest  # type: ignore[attr-defined]


@contextmanager
def preserving_random_state(device: torch.device) -> Iterator[None]:
    """Undo whatever is drawn or seeded inside."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if device.type == 'cuda' else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
