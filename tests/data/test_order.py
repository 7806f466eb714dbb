import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from imoe.data.order import SampleOrder


@given(st.integers(1, 70) | st.integers(1, 10_000), st.integers(0, 2**64), st.integers(0, 10**9))
@example(64, 0, 0)
@example(65, 0, 0)
@example(4097, 0, 1)
def test_each_epoch_is_a_permutation(size, seed, epoch):
    order = SampleOrder(size, seed, shuffle=True)
    assert sorted(order[epoch * size + offset] for offset in range(size)) == list(range(size))


@given(st.integers(1, 10**12), st.lists(st.integers(0, 10**13) | st.integers(0, 9000), max_size=4))
def test_a_position_does_not_depend_on_those_read_before(size, positions):
    order = SampleOrder(size, 1, shuffle=True)
    assert [order[p] for p in positions] == [SampleOrder(size, 1, shuffle=True)[p] for p in positions]


def test_without_shuffling_each_epoch_counts_up():
    assert [SampleOrder(3, 5, shuffle=False)[position] for position in range(7)] == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(
    ('size', 'seed', 'start', 'expected'),
    [
        (10, 0, 0, [7, 4, 6, 9, 3]),
        (10, 0, 10, [0, 3, 9, 4, 7]),
        (1000, 0, 0, [326, 595, 370, 74, 375]),
        (1000, 1, 0, [657, 916, 780, 632, 543]),
        (10000, 7, 4094, [8227, 7946, 7715, 2089, 9943]),
        (10000000000, 3, 100000000000, [4221258924, 7547278324, 9958940280, 5196940824, 2975695451]),
    ],
)
def test_the_order_that_checkpoints_rely_on_never_changes(size, seed, start, expected):
    assert [SampleOrder(size, seed, shuffle=True)[start + step] for step in range(5)] == expected


@pytest.mark.parametrize('size', [10, 70])
def test_any_sample_is_as_likely_to_come_first(size):
    order = SampleOrder(size, 0, shuffle=True)
    counts = np.bincount([order[epoch * size] for epoch in range(10 * size)], minlength=size)
    chi_square, freedom = ((counts - 10) ** 2 / 10).sum(), size - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize('shuffle', [True, False])
@pytest.mark.parametrize(
    ('size', 'positions'), [(5, range(3, 21)), (5000, range(4090, 9200)), (70, range(0))]
)
def test_taking_many_equals_taking_each(size, positions, shuffle):
    each = SampleOrder(size, 1, shuffle)
    assert SampleOrder(size, 1, shuffle).take(positions) == [each[position] for position in positions]
