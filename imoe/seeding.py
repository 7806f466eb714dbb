"""Random state as a function of where a run is, so that none has to be saved for an exact resume."""

import array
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


def mark_python_and_numpy() -> None:
    """Put those two global generators in a known state. Reading their state would take ten times as long."""
    random.seed(0)
    np.random.seed(0)


def still_marked() -> bool:
    """Whether neither generator has been used since ``mark_python_and_numpy``. The check uses both."""
    return (random.random(), np.random.random()) == _FIRST_DRAWS


_FIRST_DRAWS = random.Random(0).random(), np.random.RandomState(0).random()


def python_and_numpy_state() -> tuple:
    """Equal before and after some code only if that code used neither global generator."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), words.tobytes(), rest  # type: ignore[attr-defined]


def global_random_state() -> tuple:
    """That of Python, NumPy and torch on the CPU, as plain data that can be compared and saved."""
    version, words, gauss = random.getstate()
    _, keys, *rest = np.random.get_state()
    python = version, array.array('I', words).tobytes(), gauss
    return python, keys.tobytes(), rest, torch.get_rng_state().numpy().tobytes()  # type: ignore[attr-defined]


def set_global_random_state(state: tuple) -> None:
    """Take back what ``global_random_state`` gave."""
    (version, words, gauss), keys, rest, torch_state = state
    random.setstate((version, tuple(array.array('I', words)), gauss))
    position, has_gauss, cached_gauss = rest
    np.random.set_state(('MT19937', np.frombuffer(keys, np.uint32), position, has_gauss, cached_gauss))
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))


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
