"""``upcycle`` against the MLPs that it replaces, in a plain PyTorch loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.transformer import FFN
from torch import nn

from imoe.errors import ConfigError
from imoe.layers import FeedForward, count_parameters, recompute, upcycle
from imoe.pretrained.conversions import convert

WIDTH, INNER = 6, 8


class Mlp(nn.Module):
    """With the names of timm and transformers, and any ``forward``."""

    def __init__(self, compute, up=INNER, gate=False, out=WIDTH):
        super().__init__()
        self.fc2 = nn.Linear(INNER, out)  # The order of the attributes says nothing.
        self.fc1 = nn.Linear(WIDTH, up)
        self.gate = nn.Linear(WIDTH, INNER) if gate else None
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


def halves(mlp, x):
    linear, gate = mlp.fc1(x).chunk(2, -1)
    return mlp.fc2(F.gelu(gate) * linear)


def sequential(*middle, bias=True):
    return nn.Sequential(nn.Linear(WIDTH, INNER, bias), *middle, nn.Linear(INNER, WIDTH, bias))


class Holder(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.first, self.mlp = nn.Linear(WIDTH, WIDTH), mlp

    def forward(self, x):
        return self.mlp(self.first(x))


# Each with the activation of the expert op that serves it, if one does.
FORMS = {
    'gelu': (lambda: sequential(nn.GELU(), nn.Dropout(0.0)), 'gelu'),
    'no biases': (lambda: sequential(nn.GELU('tanh'), bias=False), 'gelu_tanh'),
    'dropout inside': (lambda: sequential(nn.GELU(), nn.Dropout(0.2)), None),
    'relu in place': (lambda: sequential(nn.ReLU(inplace=True)), None),
    'an activation of its own': (lambda: sequential(QuickGELU()), None),
    'a function': (lambda: Mlp(lambda m, x: m.fc2(F.silu(m.fc1(x)))), None),
    'dropout after': (lambda: Mlp(lambda m, x: F.dropout(m.fc2(F.gelu(m.fc1(x))), 0.3, m.training)), 'gelu'),
    'swiglu': (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x) * F.silu(m.gate(x))), gate=True), 'swiglu'),
    'reglu': (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x).relu() * m.gate(x)), gate=True), None),
    'one layer for gate and up': (lambda: Mlp(halves, up=2 * INNER), 'geglu'),
    'FeedForward': (lambda: FeedForward(WIDTH, INNER), 'swiglu'),
    'mmcv': (lambda: FFN(WIDTH, INNER, ffn_drop=0.1, layer_scale_init_value=0.5), None),
}


def moe_of(model):
    return next(module.moe for module in model.modules() if hasattr(module, 'moe'))


@pytest.mark.parametrize('form', FORMS)
@pytest.mark.parametrize(
    'settings', [dict(top_k=2), dict(top_k=4, ffn_hidden_size=4, scale=2.0, num_shared_experts=1)]
)
def test_outputs_and_gradients_are_those_of_the_mlp(form, settings):
    make, fused = FORMS[form]
    torch.manual_seed(0)
    dense = Holder(make()).double().eval()
    model = copy.deepcopy(dense)
    random_state = torch.get_rng_state()
    upcycle(model, ['mlp'], num_experts=8, **settings)
    assert torch.equal(random_state, torch.get_rng_state())
    model = copy.deepcopy(model)
    experts = moe_of(model).experts
    assert (None if hasattr(experts, 'unfused') else experts.activation) == fused

    for shape in (WIDTH,), (5, WIDTH), (2, 5, WIDTH), (2, 3, 2, WIDTH):
        x = torch.randn(shape, dtype=torch.float64)
        outputs = [network(x) for network in (model, dense)]
        torch.testing.assert_close(*outputs, atol=1e-6, rtol=1e-6)
        for output in outputs:
            output.square().sum().backward()
    torch.testing.assert_close(model.first.weight.grad, dense.first.weight.grad, atol=1e-5, rtol=1e-5)


def test_mmcvs_ffn_keeps_its_identity_argument():
    dense = Holder(FFN(WIDTH, INNER))
    model = copy.deepcopy(dense)
    upcycle(model, ['mlp'], 4, 2)
    x, identity = torch.randn(2, 2, 5, WIDTH)
    torch.testing.assert_close(model.mlp(x, identity=identity), dense.mlp(x, identity=identity))


def test_a_single_expert_drops_what_the_mlp_drops():
    dense = Holder(nn.Sequential(*sequential(nn.ReLU(), nn.Dropout(0.5)), nn.Dropout(0.25)))
    model = copy.deepcopy(dense)
    upcycle(model, ['mlp'], 1, 1)
    x, outputs = torch.randn(2, 5, WIDTH), []
    for network in model, dense:
        torch.manual_seed(0)
        outputs.append(network(x))
    torch.testing.assert_close(*outputs)
    assert (outputs[0] == 0).any()


def test_the_unfused_experts_equal_the_fused_ones_when_they_differ_and_drop_tokens():
    results = []
    for dropout in 0.0, 0.5:
        torch.manual_seed(0)
        model = Holder(sequential(nn.GELU(), nn.Dropout(dropout))).eval()
        upcycle(model, ['mlp'], 4, 2, reinit=0.5, capacity_factor=0.6)
        output = model(torch.randn(2, 9, WIDTH))
        output.square().sum().backward()
        results.append([output, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize('checkpointed', [False, True])
def test_the_recorder_gives_the_load_balancing_loss(checkpointed):
    model = Holder(sequential(nn.GELU()))
    routing = upcycle(model, ['mlp'], 4, 2, aux_loss_coef=0.5)
    if checkpointed:
        recompute(model)
    x = torch.randn(3, 5, WIDTH)
    with routing:
        model(x)
    loss = routing.losses()['moe_aux_loss']

    router = model.mlp.moe.router.weight
    probabilities = F.linear(model.first(x), router).softmax(-1)
    chosen = F.one_hot(probabilities.topk(2).indices, 4).sum(2)
    expected = 0.5 * 4 * (chosen.float().mean(1) * probabilities.mean(1)).sum(-1).mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, router) for value in (loss, expected)))
    assert routing.sums['mlp.moe'].counts.tolist() == chosen.sum((0, 1)).tolist()
    assert model.mlp.calls is None


def test_a_reentrant_checkpoint_draws_a_warning(caplog):
    model = Holder(sequential(nn.GELU()))
    with upcycle(model, ['mlp'], 4, 2):
        torch.utils.checkpoint.checkpoint(model, torch.randn(3, WIDTH).requires_grad_(), use_reentrant=True)
    assert 'use_reentrant=False' in caplog.text


def test_patterns_sharing_freezing_and_a_second_call():
    shared = sequential(nn.GELU())
    blocks = [Holder(shared), Holder(shared), *(Holder(sequential(nn.GELU())) for _ in range(2))]
    blocks[2].requires_grad_(False)
    model = nn.Sequential(*blocks)
    dense_size = count_parameters(model)[0]
    for _ in range(2):
        upcycle(model, ['[02].mlp'], 4, 1)
    assert [hasattr(block.mlp, 'moe') for block in blocks] == [True, True, True, False]
    assert blocks[0].mlp is blocks[1].mlp
    assert not any(parameter.requires_grad for parameter in blocks[2].parameters())
    assert count_parameters(model)[1] == dense_size + 2 * 4 * WIDTH  # Only the routers are more.


class TakesSize(Mlp):
    def forward(self, x, size=None):
        return self.fc2(self.fc1(x))


def tied():
    mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    mlp[2].weight = mlp[0].weight
    return mlp


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (lambda: Mlp(lambda m, x: x + m.fc2(m.fc1(x).relu())), 'does not compute'),
        (lambda: Mlp(lambda m, x: m.fc2(m.fc1(2 * x).relu())), 'does not compute'),
        (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x).relu().clamp(max=20))), 'does not compute'),
        (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x).relu()).flatten()), 'does not compute'),
        (lambda: sequential(nn.Softmax(-1)), 'does not compute'),
        (lambda: sequential(nn.GELU(), nn.Dropout1d(0.1)), 'does not compute'),
        (lambda: sequential(nn.Dropout(0.1), nn.GELU()), 'dropout elsewhere'),
        (lambda: Mlp(lambda m, x: m.fc2(F.dropout(m.fc1(x).relu()))), 'in evaluation mode'),
        (lambda: sequential(nn.GELU(), nn.LayerNorm(INNER)), r'it has 2\.weight'),
        (lambda: sequential(*sequential()), 'it has 4 of'),
        (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x)), gate=True), 'each of its linear layers once'),
        (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x)), out=3), 'a width of 6 to 3'),
        (lambda: Mlp(lambda m, x: m.fc2(m.fc1(x.permute(0, 2, 3, 1)))), 'it fails on'),
        (lambda: TakesSize(None), 'takes x, size'),
        (tied, 'is tied'),
    ],
)
def test_what_experts_cannot_compute_is_refused_and_nothing_changes(make, message):
    model = nn.Sequential(Holder(sequential(nn.GELU())), Holder(make()))
    modules = list(model.modules())
    with pytest.raises(
        ConfigError, match=rf'targets: 1\.mlp .* cannot be replaced with experts: .*{message}'
    ):
        upcycle(model, ['mlp'], 4, 2)
    assert list(model.modules()) == modules
    assert all(module.training for module in modules)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(targets=['ffn']), r"'ffn' matches no module.*: mlp\."),
        (dict(targets='mlp'), 'targets: .* expected a list'),
        (dict(targets=[]), 'one or more names'),
        (dict(top_k=5), '^top_k: found 5'),
        (dict(ffn_hidden_size=3), '^ffn_hidden_size: found 3'),
        (dict(activation='gelu'), 'activation: unknown key'),
    ],
)
def test_a_mistake_names_its_key(changes, message):
    with pytest.raises(ConfigError, match=message):
        upcycle(Holder(sequential(nn.GELU())), **dict(targets=['mlp'], num_experts=4, top_k=2) | changes)


@pytest.mark.filterwarnings('ignore:.*nested.tensor')
@pytest.mark.parametrize(
    'arguments',
    [
        dict(batch_first=True),
        dict(activation='gelu', norm_first=True),
        dict(activation=F.softplus, bias=False),
    ],
)
def test_torchs_transformer_keeps_its_outputs_and_loads_dense_weights(arguments):
    torch.manual_seed(0)
    dense = nn.Transformer(WIDTH, 2, 2, 1, INNER, **arguments).eval()
    model = copy.deepcopy(dense)
    routing = upcycle(model, ['layers.*'], num_experts=4, top_k=2)
    x = torch.randn(3, 3, WIDTH)
    padding = torch.arange(3) >= torch.tensor([[3], [2], [1]])
    masks = dict(src_key_padding_mask=padding, memory_key_padding_mask=padding)
    with torch.no_grad(), routing:  # torch would take its fused path here.
        torch.testing.assert_close(model(x, x, **masks), dense(x, x, **masks))
    assert list(routing.sums) == [
        f'{name}.mlp.moe' for name in ('encoder.layers.0', 'encoder.layers.1', 'decoder.layers.0')
    ]
    assert model.decoder.layers[0].mlp.dropout.p == 0.1
    weights, _ = convert(dict(dense.state_dict()), model)
    torch.testing.assert_close(
        {name: value[...] for name, value in weights.items()}, dict(model.state_dict())
    )


def test_a_layer_with_the_batch_second_balances_each_sample():
    model = nn.Sequential(nn.TransformerEncoderLayer(WIDTH, 2, INNER, dropout=0.0))
    routing = upcycle(model, ['0'], num_experts=4, top_k=2)

    def loss(x):
        with routing:
            model(x)
        return routing.losses()['moe_aux_loss']

    x = torch.randn(5, 2, WIDTH)
    torch.testing.assert_close(loss(x), (loss(x[:, :1]) + loss(x[:, 1:])) / 2)


def test_a_pattern_that_names_too_little_or_too_much_gets_advice():
    class OwnLayer(nn.TransformerEncoderLayer):
        pass

    blocks = nn.Sequential(*(Holder(sequential(nn.GELU())) for _ in range(2)))
    model = nn.ModuleDict(dict(blocks=blocks, own=OwnLayer(WIDTH, 2, INNER)))
    for pattern, advice in dict(linear1='holds all', own='Move its MLP', blocks=r'blocks\.\*\.mlp').items():
        with pytest.raises(ConfigError, match=advice):
            upcycle(model, [pattern], num_experts=4, top_k=2)
