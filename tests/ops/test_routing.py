"""The routing and cross-entropy kernels, against loops over tokens and autograd in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from imoe.layers.head import LMHead
from imoe.ops import routing
from imoe.ops.backends import kernels_for


def route_by_loop(logits, real, bias, top_k, sigmoid, normalize, scale):
    all_scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    probabilities = all_scores / all_scores.sum(-1, keepdim=True)
    batch, length, experts = logits.shape
    ids = torch.empty(batch, length, top_k, dtype=torch.long)
    counts = torch.zeros(batch, experts, dtype=torch.long)
    for row in range(batch):
        for token, merits in enumerate((all_scores[row] + bias).tolist()):
            best = sorted(range(experts), key=merits.__getitem__, reverse=True)[:top_k]
            ids[row, token] = torch.tensor(best)
            counts[row, best] += real[row, token]
    scores = all_scores.gather(-1, ids)
    weights = scale * scores / (scores.sum(-1, keepdim=True) if normalize else 1)
    counted = probabilities * real[..., None]
    return (
        ids,
        scores,
        weights,
        probabilities,
        counts,
        counted.sum(1),
        torch.special.entr(counted).sum((1, 2)),
    )


@given(
    rows=st.sampled_from([(1, 1), (3, 7), (2, 131), (0, 4), (2, 0)]),
    sizes=st.sampled_from([(1, 1), (5, 2), (8, 8), (37, 9)]),
    switches=st.tuples(*[st.booleans()] * 4),
    used=st.sets(st.sampled_from([1, 2, 3, 5]), min_size=1),
    seed=st.integers(0, 99),
)
def test_route_and_its_gradient_match_a_loop(device, rows, sizes, switches, used, seed):
    torch.manual_seed(seed)
    (experts, top_k), (padded, biased, *settings) = sizes, switches
    logits = torch.randn(*rows, experts, dtype=torch.float64).float()
    real = torch.rand(rows) < (0.7 if padded else 2)
    bias = torch.rand(experts) * biased
    wide, logits = logits.double().requires_grad_(), logits.to(device).requires_grad_()
    expected = route_by_loop(wide, real, bias, top_k, *settings, 2.5)
    optional = real.to(device) if padded else None, bias.to(device) if biased else None
    found = routing.route(logits, *optional, top_k, *settings, 2.5)
    close = {'check_dtype': False, 'check_device': False, 'rtol': 1e-5, 'atol': 1e-5}
    assert_close(found, expected, **close)

    grads = [torch.randn(found[index].shape) for index in used]
    assert_close(
        torch.autograd.grad([found[index] for index in used], logits, [grad.to(device) for grad in grads]),
        torch.autograd.grad([expected[index] for index in used], wide, [grad.double() for grad in grads]),
        **close,
    )


@pytest.mark.parametrize('sigmoid', [False, True])
def test_ties_go_to_the_lower_index_and_nan_gives_valid_ids(device, sigmoid):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[[0, 1, 1, 1, 0], [-inf, -inf, -inf, 0, -inf], [nan] * 5, [0, nan, 1, inf, 2]]])
    real = torch.tensor([[True, True, False, False]], device=device)
    ids, *_, counts, sums, entropy = routing.route(logits.to(device), real, None, 2, sigmoid, True, 1.0)
    assert ids[0, :2].tolist() == [[1, 2], [3, 0]]
    assert all(len(set(pair) & set(range(5))) == 2 for pair in ids[0, 2:].tolist())
    assert counts.tolist() == [[1, 1, 1, 1, 0]]
    assert sums.isfinite().all() and entropy.isfinite().all()


@pytest.mark.parametrize('sigmoid', [False, True])
def test_route_has_a_second_derivative(sigmoid):
    torch.manual_seed(0)

    def outputs(logits):
        _, scores, weights, probabilities, _, sums, _ = routing.route(logits, None, None, 2, sigmoid, True, 2)
        return scores, weights, probabilities, sums

    assert torch.autograd.gradgradcheck(
        outputs, torch.randn(1, 2, 3, dtype=torch.float64, requires_grad=True)
    )


def test_statistics_do_not_depend_on_the_threads(set_threads):
    logits, results = torch.randn(2, 1000, 16), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(routing.route(logits, None, None, 2, False, True, 1.0))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_router_logits_have_fp32_accuracy_and_a_half_precision_backward(device, dtype):
    if kernels_for(torch.empty(0, device=device)) is torch.ops.imoe_cpu:
        pytest.skip('the CPU uses a linear layer in fp32')
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 48, device=device, dtype=dtype, requires_grad=True) for rows in (37, 5)]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, expected = routing._router_logits(*inputs, torch.float16), F.linear(*wide)
    assert_close(found, expected.float())
    grad = torch.randn_like(found)
    grads = torch.autograd.grad(found, inputs, grad), torch.autograd.grad(expected, wide, grad.double())
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < 2 * torch.finfo(torch.float16).eps * theirs.norm()


@pytest.mark.parametrize('width', [8, 24])
def test_router_logits_refuse_tokens_of_another_width(device, width):
    x, weight = torch.ones(3, width, device=device), torch.ones(5, 16, device=device)
    with pytest.raises(ValueError, match=rf'weight must have shape \[E, D={width}\], not \[5, 16\]'):
        routing._router_logits(x, weight, torch.float16)


@pytest.mark.parametrize('length', [3, 5])
def test_the_head_refuses_targets_of_another_length(device, length):
    head, hidden = LMHead(8, 11, chunk_size=4).to(device), torch.ones(2, 4, 8, device=device)
    with pytest.raises(ValueError, match=r'targets must have shape \[tokens=8\]'):
        head(hidden, torch.zeros(2, length, dtype=torch.long, device=device))


@given(
    tokens=st.integers(0, 9),
    vocabulary=st.sampled_from([1, 11, 2500]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    spread=st.sampled_from([1, 100]),
    seed=st.integers(0, 99),
)
def test_cross_entropy_and_its_gradient_match_torch(device, tokens, vocabulary, dtype, spread, seed):
    torch.manual_seed(seed)
    logits = (spread * torch.randn(tokens, vocabulary)).to(device, dtype)
    targets = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100).to(device)
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(wide, targets, reduction='none')
    kernel = kernels_for(logits).cross_entropy
    assert_close(kernel(logits, targets, None), expected.float())
    assert torch.equal(logits.double(), wide)
    assert_close(kernel(logits, targets, torch.tensor(3.0, device=device)), expected.float())
    assert_close(logits, torch.autograd.grad(3 * expected.sum(), wide)[0].to(dtype))


@pytest.mark.parametrize('bad', [torch.nan, torch.inf])
def test_cross_entropy_shows_an_overflow(device, bad):
    logits = torch.zeros(1, 11, device=device)
    logits[0, 3] = bad
    targets, scale = torch.tensor([1], device=device), torch.ones((), device=device)
    assert not kernels_for(logits).cross_entropy(logits, targets, scale).isfinite().any()
    assert not logits.isfinite().all()


@pytest.mark.parametrize('target', [-1, 11])
def test_a_target_outside_the_vocabulary_is_an_error(target):
    logits = torch.zeros(1, 11)
    with pytest.raises(RuntimeError, match='out of bounds'):
        kernels_for(logits).cross_entropy(logits, torch.tensor([target]), None)
