import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from imoe.errors import ConfigError
from imoe.layers import MoE, Router, RoutingLoss, RoutingSums, count_parameters

ACTIVATIONS = {
    'swiglu': lambda h: F.silu(h[0]) * h[1],
    'gelu': lambda h: F.gelu(h[0]),
    'gelu_tanh': lambda h: F.gelu(h[0], approximate='tanh'),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def expert(moe, index, token):
    experts = moe.experts
    inner = experts.up_weight[index] @ token + (0 if experts.up_bias is None else experts.up_bias[index])
    output = experts.down_weight[index] @ ACTIVATIONS[experts.activation](inner)
    return output + (0 if experts.down_bias is None else experts.down_bias[index])


def gradients(module, output, *inputs):
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return torch.autograd.grad((output * weights).sum(), [*inputs, *module.parameters()])


@pytest.mark.parametrize(
    'options',
    [
        {},
        {'activation': 'gelu', 'bias': True},
        {'activation': 'gelu_tanh', 'normalize': False},
        {'score': 'sigmoid', 'scale': 2.5, 'bias': True, 'num_shared_experts': 2},
    ],
)
def test_matches_a_loop_over_tokens(options):
    moe = MoE(8, 12, 5, 2, **options)
    x = torch.randn(2, 7, 8, requires_grad=True)
    expected = []
    for token in x.flatten(0, 1):
        logits = moe.router.weight @ token
        scores, ids = (logits.sigmoid() if 'score' in options else logits.softmax(0)).topk(2)
        weights = scores / (scores.sum() if options.get('normalize', True) else 1) * options.get('scale', 1)
        output = sum(weight * expert(moe, index, token) for weight, index in zip(weights, ids, strict=True))
        expected.append(output + (moe.shared(token) if moe.shared else 0))
    expected = torch.stack(expected).view(x.shape)
    output, _ = moe(x)
    assert_close(output, expected)
    assert_close(gradients(moe, output, x), gradients(moe, expected, x))


def test_matches_deepseek_v3():
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3MoE

    config = DeepseekV3Config(
        hidden_size=16,
        moe_intermediate_size=8,
        n_routed_experts=16,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        n_shared_experts=1,
        routed_scaling_factor=2.5,
        experts_implementation='eager',
    )
    peer = DeepseekV3MoE(config)
    options = {'num_groups': 4, 'top_groups': 2, 'num_shared_experts': 1, 'bias_update_rate': 1e-3}
    moe = MoE(16, 8, 16, 4, score='sigmoid', scale=2.5, **options)
    moe.router.selection_bias.uniform_(0, 0.3)
    peer.load_state_dict(
        {
            'gate.weight': moe.router.weight,
            'gate.e_score_correction_bias': moe.router.selection_bias,
            'experts.gate_up_proj': moe.experts.up_weight.flatten(1, 2),
            'experts.down_proj': moe.experts.down_weight,
            **{f'shared_experts.{name}_proj.weight': m.weight for name, m in moe.shared.named_children()},
        }
    )
    x = torch.randn(3, 20, 16)
    assert_close(moe(x)[0], peer(x))


@given(
    batch=st.integers(1, 3),
    length=st.integers(1, 12),
    top_k=st.integers(1, 3),
    factor=st.sampled_from([0.3, 1.0, 1.25, 4.0]),
    minimum=st.integers(0, 3),
    scope=st.sampled_from(['sequence', 'batch']),
    order=st.sampled_from(['position', 'priority']),
    seed=st.integers(0, 99),
)
def test_capacity_matches_filling_slots_one_by_one(batch, length, top_k, factor, minimum, scope, order, seed):
    torch.manual_seed(seed)
    options = {'min_capacity': minimum, 'capacity_scope': scope, 'capacity_order': order}
    moe = MoE(4, 4, 3, top_k, normalize=False, capacity_factor=factor, **options)
    x, mask = torch.randn(batch, length, 4), torch.rand(batch, length) < 0.8
    scores, ids = (x @ moe.router.weight.T).softmax(-1).topk(top_k)

    expected, dropped = torch.zeros_like(x), 0
    for rows in [range(batch)] if scope == 'batch' else [[row] for row in range(batch)]:
        waiting = [(b, s, j) for b in rows for s in range(length) if mask[b, s] for j in range(top_k)]
        free = [max(minimum, math.floor(len(waiting) / 3 * factor))] * 3
        for at in sorted(waiting, key=lambda at: -scores[at]) if order == 'priority' else waiting:
            if free[ids[at]]:
                free[ids[at]] -= 1
                expected[at[:2]] += scores[at] * expert(moe, ids[at], x[at[:2]])
            else:
                dropped += 1
    output, sums = moe(x, mask)
    assert_close(output, expected)
    assert sums.dropped == dropped
    assert sums.counts.tolist() == ids[mask].flatten().bincount(minlength=3).tolist()


@pytest.mark.parametrize(('eval_factor', 'dropped'), [(None, 6), (0, 0), (1.5, 2), (math.inf, 0)])
def test_evaluation_capacity(eval_factor, dropped):
    moe = MoE(4, 4, 2, 1, capacity_factor=0.5, eval_capacity_factor=eval_factor)
    x = torch.ones(1, 8, 4)  # All eight tokens choose the same expert.
    assert moe(x)[1].dropped == 6
    assert moe.eval()(x)[1].dropped == dropped


def test_sums_match_their_formulas():
    moe = MoE(8, 8, 4, 2, aux_loss_coef=0.5, z_loss_coef=0.25)
    x, lengths = torch.randn(3, 6, 8), [6, 2, 0]
    _, sums = moe(x, torch.arange(6) < torch.tensor(lengths)[:, None])
    aux = z = entropy = 0
    for row, length in zip(x[:2], lengths, strict=False):
        logits = row[:length] @ moe.router.weight.T
        p = logits.softmax(-1)
        share = F.one_hot(p.topk(2).indices, 4).sum((0, 1)) / length
        aux += 0.5 * length * 4 * (share * p.mean(0)).sum()
        z += 0.25 * logits.logsumexp(-1).square().sum()
        entropy += torch.distributions.Categorical(p).entropy().sum()
    assert sums.tokens == 8
    assert_close((sums.aux_loss, sums.z_loss, sums.entropy), (aux, z, entropy))
    assert_close(
        gradients(moe.router, sums.aux_loss + sums.z_loss),
        gradients(moe.router, aux + z),
    )


@pytest.mark.parametrize(
    'options', [{}, {'aux_loss': 'pooled'}, {'capacity_factor': 1.0}, {'score': 'sigmoid'}]
)
def test_extra_padding_changes_nothing(options):
    moe = MoE(8, 8, 4, 2, z_loss_coef=0.1, **options)
    x = torch.randn(2, 6, 8)
    padded = torch.randn(3, 11, 8)
    padded[:2, 2:8] = x
    mask = torch.zeros(3, 11, dtype=torch.long)
    mask[:2, 2:8] = 1
    output, sums = moe(padded, mask)
    assert_close((output[:2, 2:8], sums), moe(x))


def test_sums_add_up_over_rows():
    moe = MoE(8, 8, 4, 2, z_loss_coef=0.1, capacity_factor=1.0)
    x = torch.randn(5, 6, 8)
    assert_close(RoutingSums.total(moe(part)[1] for part in x.split([1, 4])), moe(x)[1])


def test_sums_add_up_over_parts_of_a_sequence_given_the_whole_counts():
    moe = MoE(8, 8, 4, 2)
    x = torch.randn(3, 6, 8)
    whole = moe(x)[1]
    counts = torch.stack([moe(row)[1].counts for row in x])
    moe.whole_sequence_counts = lambda _: counts
    assert_close(RoutingSums.total(moe(part)[1] for part in x.split([2, 4], 1)), whole)


@pytest.mark.parametrize('form', ['sequence', 'pooled'])
def test_routing_loss_takes_a_total_in_place_of_its_layers(form):
    layers = torch.nn.ModuleList(MoE(8, 8, 4, 2, aux_loss=form, z_loss_coef=0.1) for _ in range(3))
    sums = [moe(torch.randn(2, 5, 8))[1] for moe in layers]
    loss = RoutingLoss(layers)
    assert_close(loss([RoutingSums.total(sums[:2]), sums[2]]), loss(sums))
    assert loss.counts(10) == {'aux_loss': 30, 'z_loss': 30}


def test_routing_loss_has_only_the_terms_in_use():
    moe = MoE(8, 8, 4, 2, aux_loss_coef=0, z_loss_coef=0.1)
    assert list(RoutingLoss(moe)([moe(torch.randn(5, 8))[1]])) == ['z_loss']
    assert RoutingLoss(torch.nn.Linear(2, 2))([]) == {}
    with pytest.raises(ConfigError, match='pooled'):
        RoutingLoss(torch.nn.ModuleList([moe, MoE(8, 8, 4, 2, aux_loss='pooled')]))


def test_the_bias_moves_against_the_load_until_it_is_even():
    moe = MoE(8, 8, 4, 1, score='sigmoid', bias_update_rate=0.005)
    moe.update_bias(torch.tensor([9, 4, 3, 0]))
    assert_close(moe.state_dict()['router.selection_bias'], torch.tensor([-0.005, 0, 0.005, 0.005]))
    x = torch.randn(400, 8) + 2
    assert moe(x)[1].counts.max() > 200
    for _ in range(100):
        moe.update_bias(moe(x)[1].counts)
    assert moe(x)[1].counts.max() < 120


def test_the_bias_stays_exact_in_a_half_precision_layer():
    moe = MoE(8, 8, 4, 1, bias_update_rate=1e-3)
    moe.router.selection_bias.fill_(1.001)
    moe.bfloat16()
    assert_close(moe.router.selection_bias, torch.full((4,), 1.001), rtol=0, atol=0)
    assert moe(torch.randn(3, 8).bfloat16())[0].dtype == torch.bfloat16


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
def test_autocast_leaves_routing_in_fp32(dtype):
    moe = MoE(8, 8, 4, 2, z_loss_coef=0.1)
    x = torch.randn(2, 30, 8)
    with torch.autocast('cpu', dtype):
        output, sums = moe(x)
    assert output.dtype == dtype
    assert_close(sums, moe(x)[1], rtol=0, atol=0)
    assert_close(output.float(), moe(x)[0], rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    'options', [{'noise_std': 0.5}, {'score': 'sigmoid', 'aux_loss': 'pooled', 'scale': 2}]
)
def test_a_hook_that_only_watches_the_router_changes_nothing(options):
    moe = MoE(8, 8, 5, 2, z_loss_coef=0.1, bias_update_rate=0.1, **options)
    moe.router.selection_bias.uniform_(0, 0.2)
    x, mask = torch.randn(2, 9, 8, requires_grad=True), torch.rand(2, 9) < 0.7

    def run():
        torch.manual_seed(1)
        output, sums = moe(x, mask)
        return output, sums, gradients(moe, output + sums.aux_loss + sums.z_loss, x)

    fused, seen = run(), []
    moe.router.register_forward_hook(lambda module, inputs, choice: seen.append(choice))
    assert_close(run(), fused)
    assert [choice.ids.shape for choice in seen] == [(2, 9, 2)]


def to_last_expert(choice):
    return choice._replace(ids=torch.full_like(choice.ids, 3))


class LastExpertRouter(Router):
    def forward(self, x):
        return to_last_expert(super().forward(x))


@pytest.mark.parametrize('how', ['hook', 'subclass', 'patch'])
def test_a_choice_of_the_users_takes_effect(how):
    moe, x = MoE(8, 8, 4, 1), torch.randn(6, 8)
    if how == 'hook':
        moe.router.register_forward_hook(lambda module, inputs, choice: to_last_expert(choice))
    elif how == 'subclass':
        moe.router = LastExpertRouter(8, 4, 1)
    else:
        moe.router.forward = lambda x: to_last_expert(Router.forward(moe.router, x))
    output, sums = moe(x)
    assert_close(output, torch.stack([expert(moe, 3, token) for token in x]))
    assert sums.counts.tolist() == [0, 0, 0, 6]


def test_noise_acts_in_training_only():
    noisy, plain = MoE(8, 8, 4, 2, noise_std=1.0), MoE(8, 8, 4, 2)
    plain.load_state_dict(noisy.state_dict())
    x = torch.randn(40, 8)
    assert not torch.allclose(noisy(x)[0], plain(x)[0])
    assert torch.equal(noisy.eval()(x)[0], plain(x)[0])


def test_a_call_leaves_nothing_on_the_layer():
    moe = MoE(8, 8, 4, 2, bias_update_rate=0.1)
    x = torch.randn(5, 8)
    first = moe(x)
    assert_close(copy.deepcopy(moe)(x), first, rtol=0, atol=0)  # deepcopy refuses tensors with a graph.


@pytest.mark.parametrize('shape', [(0, 5, 8), (2, 0, 8), (0, 8), (1, 1, 8), (2, 3, 4, 8)])
@pytest.mark.parametrize('options', [{}, {'capacity_factor': 1.0, 'num_groups': 2, 'top_groups': 1}])
def test_any_number_of_tokens_gives_every_parameter_a_gradient(shape, options):
    moe = MoE(8, 8, 4, 2, **options)
    output, sums = moe(torch.randn(shape))
    (output.sum() + sums.aux_loss).backward()
    assert output.shape == shape
    assert sums.tokens == math.prod(shape[:-1])
    assert all(p.grad.isfinite().all() for p in moe.parameters())


def test_compiles_to_one_graph():
    moe = MoE(8, 8, 4, 2, capacity_factor=1.0, z_loss_coef=0.1)
    x, mask = torch.randn(2, 6, 8), torch.rand(2, 6) < 0.8
    assert_close(torch.compile(moe, backend='eager', fullgraph=True)(x, mask), moe(x, mask))


def test_shared_experts_count_as_active():
    one_expert, router = 3 * 8 * 16, 4 * 8
    total, active = count_parameters(MoE(8, 16, 4, 2, num_shared_experts=1))
    assert (total, active) == (5 * one_expert + router, 3 * one_expert + router)


@pytest.mark.parametrize(
    ('options', 'key'),
    [
        ({'top_k': 5}, 'top_k'),
        ({'top_k': 0}, 'top_k'),
        ({'score': 'tanh'}, 'score'),
        ({'capacity_factor': -1}, 'capacity_factor'),
        ({'min_capacity': 4}, 'min_capacity'),
        ({'capacity_order': 'priority'}, 'capacity_order'),
        ({'num_groups': 3, 'top_groups': 1}, 'num_groups'),
        ({'num_groups': 2}, 'top_groups'),
        ({'num_groups': 4, 'top_groups': 1}, 'top_groups'),
        ({'top_groups': 2}, 'top_groups'),
    ],
)
def test_bad_arguments_are_named(options, key):
    with pytest.raises(ConfigError) as error:
        MoE(**{'hidden_size': 8, 'ffn_hidden_size': 8, 'num_experts': 4, 'top_k': 2, **options})
    assert error.value.key == key


def test_bad_shapes_are_named():
    moe = MoE(8, 8, 4, 2)
    with pytest.raises(ValueError, match='x has shape'):
        moe(torch.randn(2, 4, 16))
    with pytest.raises(ValueError, match='mask has shape'):
        moe(torch.randn(2, 4, 8), torch.ones(4, 2))
