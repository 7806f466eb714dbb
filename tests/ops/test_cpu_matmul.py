"""The CPU kernels' matmul, at sizes on both sides of its blocks, panels and tiles."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe import ops


def whole_numbers(rows, columns, transposed):
    """Small integers, whose sums are exact in any order, in rows with a gap between them."""
    if transposed:
        return whole_numbers(columns, rows, False).T
    return torch.randint(-4, 5, (rows, columns + 3)).float()[:, 1 : columns + 1]


@given(
    m=st.sampled_from([1, 24, 29, 200]),
    k=st.sampled_from([0, 1, 13, 256, 523]),
    n=st.sampled_from([5, 64, 100, 320, 515]),
    transposed=st.tuples(st.booleans(), st.booleans()),
    accumulate=st.booleans(),
    threads=st.integers(1, 3),
)
def test_matmul_is_exact_on_whole_numbers(m, k, n, transposed, accumulate, threads):
    if ops.backend('cpu') != 'cpu':
        pytest.skip('needs the C++ kernels')
    torch.manual_seed(0)
    left, right = whole_numbers(m, k, transposed[0]), whole_numbers(k, n, transposed[1])
    padded = torch.full((m + 1, n + 2), 7.0 if accumulate else torch.nan)
    expected = padded.clone()
    expected[:m, 1:-1] = left.double() @ right.double() + 7 * accumulate
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        torch.ops.imoe_cpu.multiply(padded[:m, 1:-1], left, right, accumulate)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(padded, expected, rtol=0, atol=0, equal_nan=True)
