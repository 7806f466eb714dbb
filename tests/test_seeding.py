import random

import numpy as np
import torch

from imoe.seeding import derive_seed, preserving_random_state, seed_all


def draws():
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()


def test_derived_seeds_never_change():
    assert derive_seed(0, 'sample', 5) == 5534859382585923568


def test_draws_repeat_and_differ_between_places_and_libraries():
    results = []
    for place in (1, 2, 1):
        seed_all(0, 'sample', place)
        results.append(draws())
    assert results[0] == results[2]
    assert len({*results[0], *results[1]}) == 6


def test_what_is_drawn_while_preserving_is_undone():
    seed_all(0)
    expected = draws()
    seed_all(0)
    with preserving_random_state(torch.device('cpu')):
        seed_all(1)
        draws()
    assert draws() == expected
