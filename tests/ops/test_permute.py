import os

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from imoe.ops import combine, gather, group_by_expert

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def route(tokens, top_k, experts, drop, device):
    torch.manual_seed(tokens)
    expert_ids = torch.randint(experts, (top_k, tokens)).to(device).T
    return expert_ids, (torch.rand(top_k, tokens) > drop).to(device).T if drop else None


@given(st.integers(0, 200), st.integers(1, 5), st.integers(1, 70), st.sampled_from([0, 0.3, 1]))
@example(0, 1, 1, 0)
@example(20_000, 4, 3, 0.3)
def test_grouping_is_a_stable_sort(device, tokens, top_k, experts, drop):
    expert_ids, keep = route(tokens, top_k, experts, drop, device)
    kept = [True] * expert_ids.numel() if keep is None else keep.flatten().tolist()
    lists = [[] for _ in range(experts)]
    for assignment, expert in enumerate(expert_ids.flatten().tolist()):
        if kept[assignment]:
            lists[expert].append(assignment)
    order = [assignment for own in lists for assignment in own]
    row_of = {assignment: row for row, assignment in enumerate(order)}

    grouping = group_by_expert(expert_ids, experts, keep)

    assert grouping.offsets.tolist() == [sum(map(len, lists[:end])) for end in range(experts + 1)]
    assert grouping.assignments.tolist() == order + [-1] * kept.count(False)
    assert grouping.slots.flatten().tolist() == [row_of.get(i, -1) for i in range(len(kept))]


@given(
    tokens=st.integers(0, 20),
    top_k=st.integers(1, 4),
    width=st.sampled_from([1, 3, 8, 17, 40, 272]),
    drop=st.sampled_from([0, 0.3]),
    dtype=st.sampled_from(DTYPES),
    weighted=st.booleans(),
    stride=st.integers(1, 2),
)
def test_gather_and_combine_match_a_loop(device, tokens, top_k, width, drop, dtype, weighted, stride):
    expert_ids, keep = route(tokens, top_k, 3, drop, device)
    grouping = group_by_expert(expert_ids, 3, keep)

    def draw(count):  # Off the 16-byte grid, and with gaps if the stride is 2.
        flat = torch.randn(1 + count * width * stride).to(device, dtype)
        return flat[1::stride].view(count, width).requires_grad_()

    x, rows, grad_x, grad_rows = draw(tokens), draw(tokens * top_k), draw(tokens), draw(tokens * top_k)
    weights = torch.randn(tokens, top_k).to(device).requires_grad_() if weighted else None
    pick = torch.zeros(tokens * top_k, tokens, dtype=torch.float64, device=device)
    mix = torch.zeros_like(pick.T)
    for token, slots in enumerate(grouping.slots.tolist()):
        for choice, row in enumerate(slots):
            if row >= 0:
                pick[row, token] = 1
                mix[token, row] = weights[token, choice] if weighted else 1

    found = gather(x, grouping), combine(rows, weights, grouping)
    expected = (pick @ x.double()).to(dtype), (mix @ rows.double()).to(dtype)

    assert_close(found, expected)
    inputs = [x, rows, weights] if weighted else [x, rows]
    assert_close(
        torch.autograd.grad(found, inputs, (grad_rows, grad_x)),
        torch.autograd.grad(expected, inputs, (grad_rows, grad_x), materialize_grads=True),
    )


def test_combine_sums_in_fp32(device):
    grouping = group_by_expert(torch.arange(5, device=device)[None], 5)
    rows = torch.tensor([[256], [1], [1], [1], [1]], dtype=torch.bfloat16, device=device)
    assert combine(rows, None, grouping).item() == 260  # In bf16, 256 + 1 is 256.


def test_dropped_assignments_are_never_read(device):
    expert_ids = torch.tensor([[99, 0]], device=device)
    grouping = group_by_expert(expert_ids, 2, expert_ids == 0)
    rows = torch.tensor([[2.0], [torch.nan]], device=device, requires_grad=True)
    weights = torch.tensor([[torch.nan, 3.0]], device=device, requires_grad=True)
    out = combine(rows, weights, grouping)
    out.backward(torch.ones_like(out))
    assert (out.item(), rows.grad.tolist(), weights.grad.tolist()) == (6, [[3], [0]], [[0, 2]])


@pytest.mark.parametrize('index', [-1, 4, 2**40])
def test_an_expert_out_of_range_is_an_error(device, index, set_threads):
    if device == 'cuda' or os.environ.get('TRITON_INTERPRET'):
        pytest.skip('a device-side assertion ends the process; test_cuda.py makes one for it')
    set_threads(2)
    expert_ids = torch.zeros(40_000, 2, dtype=torch.int64)
    expert_ids[-1, -1] = index
    with pytest.raises(IndexError, match='out of range'):
        group_by_expert(expert_ids, 4)


def test_bad_operands_are_named():
    expert_ids = torch.zeros(3, 2, dtype=torch.int32)
    grouping = group_by_expert(expert_ids, 2)
    for message, call in {
        'expert_ids must hold integers': lambda: group_by_expert(expert_ids.float(), 2),
        r'expert_ids must have shape \[T, k\]': lambda: group_by_expert(expert_ids[0], 2),
        'num_experts and k': lambda: group_by_expert(expert_ids, 0),
        'keep must hold booleans': lambda: group_by_expert(expert_ids, 2, expert_ids),
        r'x must have shape \[T=3, D\], not \[4, 5\]': lambda: gather(torch.ones(4, 5), grouping),
        'but x is on meta': lambda: gather(torch.ones(3, 5, device='meta'), grouping),
        'rows must have shape': lambda: combine(torch.ones(3, 5), None, grouping),
        'rows must hold floating': lambda: combine(torch.ones(6, 5).long(), None, grouping),
        'weights must have shape': lambda: combine(torch.ones(6, 5), torch.ones(6), grouping),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_opcheck(device):
    expert_ids, keep = route(6, 2, 3, 0.3, device)
    _, assignments, slots = group_by_expert(expert_ids, 3, keep)
    x, rows, weights = (torch.randn(s, device=device, requires_grad=True) for s in [(6, 8), (12, 8), (6, 2)])
    torch.library.opcheck(torch.ops.imoe.group, (expert_ids, 3, keep))
    torch.library.opcheck(torch.ops.imoe.gather, (x, weights, assignments, slots))
    torch.library.opcheck(torch.ops.imoe.combine, (rows, weights, assignments, slots))
    torch.library.opcheck(torch.ops.imoe.dots, (rows.detach(), x.detach(), slots))
