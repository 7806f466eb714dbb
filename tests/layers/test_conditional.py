"""Conditional experts against a plain loop over tokens and experts."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from imoe.layers import Condition, ExpertLinear, Gate, PatchEmbedding

CONDITIONS = ['attribute', 'task', 'modality', 'token', 'context']


def condition(mask=None):
    attributes = torch.tensor([[1, 0, 0, 1, 1, 0, 0, 0], [1, 1, 0, 1, 0, 1, 0, 1]])
    return Condition([2, 3], attributes, torch.tensor([0, 1]), torch.tensor([1]), mask)


def gate_vector(gate, x, row, position, known):
    segment = int(position >= known.lengths[0])
    if gate.condition == 'attribute':
        return gate.norm(gate.projection(known.attributes[segment].float()))
    if gate.condition in ('task', 'modality'):
        return gate.norm(gate.table.weight[1 if gate.condition == 'task' else segment])
    if gate.condition == 'token':
        return x[row, position]
    real = x[row, known.mask[row]]
    return torch.cat([x[row, position], (gate.pooling(real).softmax(0) * real).sum(0)])


@pytest.mark.parametrize('top_k', [1, 2, 4])
@pytest.mark.parametrize('kind', CONDITIONS)
def test_outputs_and_gradients_equal_a_plain_loop(kind, top_k):
    torch.manual_seed(0)
    gate, linear = Gate(6, 10, 4, top_k, kind, num_tasks=2), ExpertLinear(6, 7, 4, top_k)
    torch.nn.init.normal_(linear.bias)
    x = torch.randn(2, 5, 6, requires_grad=True)
    known = condition(torch.arange(5) < torch.tensor([[5], [3]]))
    expected = torch.zeros(2, 5, 7)
    for row in range(2):
        for position in range(5):
            best = (gate.router.weight @ gate_vector(gate, x, row, position, known)).topk(top_k)
            for share, expert in zip(best.values.softmax(0), best.indices, strict=True):
                expected[row, position] += share * F.linear(
                    x[row, position], linear.weight[expert], linear.bias[expert]
                )
    found = linear(x, gate(x, known))
    torch.testing.assert_close(found, expected)

    leaves = [*linear.parameters(), *([x, *gate.parameters()] if top_k > 1 else [])]
    gradients = [torch.autograd.grad(y.square().sum(), leaves, retain_graph=True) for y in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(found.square().sum(), gate.router.weight)[0].abs().max() > 1e-3


@pytest.mark.parametrize(('noise', 'scale'), [('gaussian', 1.0), ('gumbel', None), ('jitter', 0.9)])
def test_noise_moves_the_choice_in_training_only(noise, scale):
    torch.manual_seed(0)
    gate = Gate(6, 10, 8, 2, noise=noise, noise_scale=scale)
    assert len({str(gate(None, condition()).ids) for _ in range(20)}) > 1
    assert len({str(gate.eval()(None, condition())) for _ in range(3)}) == 1


def test_gumbel_noise_leaves_the_weights_of_the_chosen_alone():
    torch.manual_seed(0)
    gate = Gate(6, 10, 8, 2, noise='gumbel')
    ids, weights, _ = gate(None, condition())
    logits = gate.norm(gate.projection(condition().attributes.float())) @ gate.router.weight.T
    torch.testing.assert_close(weights, logits.gather(1, ids).softmax(1))


@pytest.mark.parametrize('kind', CONDITIONS)
def test_the_gate_stays_in_fp32_under_autocast(kind):
    gate, x = Gate(6, 10, 4, 2, kind, num_tasks=2), torch.randn(2, 5, 6)
    with torch.autocast('cpu', torch.bfloat16):
        found = gate(x, condition())
        assert ExpertLinear(6, 7, 4, 2)(x, found).dtype == torch.bfloat16
    assert torch.equal(found.weights, gate(x, condition()).weights)


def merge_twice(layer, weights):
    return sum(layer.merged(torch.tensor(ids), weights)[0].sin().sum() for ids in ([3, 0], [3, 1]))


def merge_compiled(*inputs):
    return torch.compile(merge_twice, backend='aot_eager', fullgraph=True)(*inputs)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    'run',
    [
        merge_twice,
        lambda *inputs: checkpoint(merge_twice, *inputs, use_reentrant=False),
        pytest.param(merge_compiled, marks=pytest.mark.slow),
    ],
    ids=['eager', 'recomputed', 'compiled'],
)
def test_a_merge_has_the_gradients_of_plain_indexing_and_zeros_for_the_unchosen(run, dtype):
    torch.manual_seed(0)
    layer = ExpertLinear(5, 3, num_experts=4, top_k=2).to(dtype)
    weights = torch.tensor([0.25, 0.75], dtype=dtype, requires_grad=True)
    plain = sum((weights @ layer.weight[ids].flatten(1)).sin().sum() for ids in ([3, 0], [3, 1]))
    expected = torch.autograd.grad(plain, [layer.weight, weights])
    with torch.no_grad():
        layer.weight[2] = torch.nan  # An unchosen expert is never read.
    run(layer, weights).backward()
    torch.testing.assert_close((layer.weight.grad, weights.grad), expected)
    assert not layer.weight.grad[2].any()


def test_a_merge_has_a_second_derivative():
    layer = ExpertLinear(3, 2, num_experts=4, top_k=2).double()
    weights = torch.tensor([0.25, 0.75], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda _, shares: merge_twice(layer, shares), (layer.weight, weights))


def test_patches_are_a_linear_map_row_by_row():
    patches, pixels = PatchEmbedding(5, 6, 2), torch.randn(2, 4, 3, 6, 6)
    cut = F.unfold(pixels.flatten(0, 1), 2, stride=2).mT.unflatten(0, (2, 4))
    torch.testing.assert_close(patches(pixels), F.linear(cut, patches.weight.flatten(1), patches.bias))
