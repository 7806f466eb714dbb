"""The CPU kernels' matmul, at sizes on both sides of its blocks, panels and tiles."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from imoe import ops
from tests.ops.test_ffn import Case


@contextmanager
def using_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def whole_numbers(rows, columns, transposed, gap):
    """Small integers, whose sums are exact in any order, in rows with a gap between them."""
    if transposed:
        return whole_numbers(columns, rows, False, gap).T
    return torch.randint(-4, 5, (rows, columns + gap)).float()[:, gap // 2 : gap // 2 + columns]


@given(
    m=st.sampled_from([1, 24, 29, 97, 200, 355]),
    k=st.sampled_from([0, 1, 13, 37, 256, 523]),
    n=st.sampled_from([5, 64, 100, 320, 515]),
    transposed=st.tuples(st.booleans(), st.booleans()),
    accumulate=st.booleans(),
    threads=st.integers(1, 3),
    gap=st.sampled_from([0, 3]),
)
@example(97, 523, 320, (True, True), True, 1, 3)
@example(355, 300, 128, (True, False), False, 1, 0)
@example(200, 37, 515, (False, False), False, 1, 3)
def test_matmul_is_exact_on_whole_numbers(m, k, n, transposed, accumulate, threads, gap):
    if ops.backend('cpu') != 'cpu':
        pytest.skip('needs the C++ kernels')
    torch.manual_seed(0)
    left, right = whole_numbers(m, k, transposed[0], gap), whole_numbers(k, n, transposed[1], gap)
    padded = torch.full((m + 1, n + 2), 7.0 if accumulate else torch.nan)
    expected = padded.clone()
    expected[:m, 1:-1] = left.double() @ right.double() + 7 * accumulate
    with using_threads(threads):
        torch.ops.imoe_cpu.multiply(padded[:m, 1:-1], left, right, accumulate)
    torch.testing.assert_close(padded, expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=10)
@given(
    sizes=st.tuples(
        st.integers(150, 450), st.sampled_from([64, 320]), st.sampled_from([64, 192]), st.just(3), st.just(2)
    ),
    activation=st.sampled_from(['swiglu', 'gelu']),
    threads=st.integers(1, 2),
)
@example((450, 320, 192, 3, 2), 'swiglu', 1)
def test_experts_whose_tokens_are_read_in_place(sizes, activation, threads):
    """Widths that fill whole panels, and loads on both sides of those at which tokens are still copied."""
    case = Case('cpu', sizes, activation, drop=0.1)
    with using_threads(threads):
        case.check(case.expert_loop, 1e-5)
        first, second = case.results(case.op), case.results(case.op)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
