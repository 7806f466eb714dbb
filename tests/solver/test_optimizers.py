"""Each optimizer against torch's or against its formula written as a plain loop."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn

from imoe.errors import ConfigError, UserError
from imoe.registry import OPTIMIZERS
from imoe.solver import build_optimizer, build_schedule, check_optimizer

TORCH = [
    'ASGD',
    'Adadelta',
    'Adafactor',
    'Adagrad',
    'Adam',
    'AdamW',
    'Adamax',
    'NAdam',
    'RAdam',
    'RMSprop',
    'Rprop',
    'SGD',
]
OWN = ['AdamWeightDecay', 'BertAdam', 'FairseqAdam', 'LAMB', 'LARS', 'Muon', 'TransformerAdamW']


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(5, 3)).double()
    nn.init.zeros_(model[1].weight)
    return model


def gradient(param, step):
    generator = torch.Generator().manual_seed(100 * step + param.numel())
    return torch.randn(param.shape, dtype=param.dtype, generator=generator)


def train(params, optimizer, steps=range(4)):
    params = list(params)
    for step in steps:
        optimizer.zero_grad()
        for param in params[: None if step else -1]:  # The last one gets its first gradient late.
            param.grad = gradient(param, step)
        optimizer.step()
    return [param.detach() for param in params]


def run(**cfg):
    model = network()
    return train(model.parameters(), build_optimizer(model, cfg))


def by_formula(rule):
    """Apply ``rule(weight, gradient, state)``, which returns the new weight, as ``train`` would."""
    weights = [param.detach() for param in network().parameters()]
    states = [{} for _ in weights]
    for step in range(4):
        for index in range(len(weights) - (step == 0)):
            weights[index] = rule(weights[index], gradient(weights[index], step), states[index])
    return weights


def moments(grad, state):
    state['t'] = state.get('t', 0) + 1
    state['m'] = 0.9 * state.get('m', 0) + 0.1 * grad
    state['v'] = 0.999 * state.get('v', 0) + 0.001 * grad**2
    return state['m'], state['v'], state['t']


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=1e-12, rtol=1e-9)


def test_every_class_of_torch_is_registered():
    names = {name for name, value in vars(torch.optim).items() if inspect.isclass(value)} - {'Optimizer'}
    assert all(OPTIMIZERS.get(name) for name in names)


@pytest.mark.parametrize('name', TORCH)
def test_torch_classes(name):
    arguments = dict(lr=0.01, momentum=0.9) if name == 'SGD' else dict(lr=0.01)
    model = network()
    foreach = name == 'ASGD'  # torch's two versions of it round differently.
    want = train(
        model.parameters(), getattr(torch.optim, name)(model.parameters(), foreach=foreach, **arguments)
    )
    assert_same(run(type=name, **arguments), want)


@pytest.mark.parametrize(
    ('cfg', 'fused', 'foreach'),
    [
        (dict(type='AdamW'), True, None),
        (dict(type='AdamW', fused=False), False, True),
        (dict(type='AdamW', foreach=False), None, False),
        (dict(type='SGD'), None, True),
    ],
)
def test_fastest_implementation(cfg, fused, foreach):
    group = build_optimizer(network(), cfg).param_groups[0]
    assert (group['fused'], group['foreach']) == (fused, foreach)


def test_tutorial_adam():
    model = network()
    want = train(model.parameters(), torch.optim.Adam(model.parameters(), lr=3e-4, weight_decay=1e-4))
    assert_same(run(type='Adam', lr=0.0003, weight_decay=0.0001), want)


def test_tutorial_bert_adam():
    def rule(weight, grad, state):
        m, v, _ = moments(grad * min(1, 1 / (grad.norm() + 1e-6)), state)
        return weight - 1e-5 * (m / (v.sqrt() + 1e-6) + 0.01 * weight)

    cfg = dict(lr=1e-5, weight_decay=0.01, eps=1e-6, betas=[0.9, 0.999], training_encoder_lr_multiply=1)
    assert_same(run(type='BertAdam', **cfg), by_formula(rule))


def test_fairseq_adam():
    def rule(weight, grad, state):
        m, v, t = moments(grad, state)
        return weight * (1 - 0.1 * 0.2) - 0.1 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (v.sqrt() + 1e-3)

    assert_same(run(type='FairseqAdam', lr=0.1, eps=1e-3, weight_decay=0.2), by_formula(rule))


def test_adam_weight_decay():
    def rule(weight, grad, state):
        m, v, _ = moments(grad, state)
        return weight - 0.1 * (m / (v.sqrt() + 1e-6) + 0.2 * weight)

    assert_same(run(type='AdamWeightDecay', lr=0.1, weight_decay=0.2), by_formula(rule))


@pytest.mark.parametrize('decay', [0, 0.2])
def test_lamb(decay):
    def rule(weight, grad, state):
        m, v, t = moments(grad, state)
        step = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + decay * weight
        return weight - 0.1 * (weight.norm() / step.norm() if decay and weight.norm() else 1) * step

    assert_same(run(type='LAMB', lr=0.1, weight_decay=decay), by_formula(rule))


def test_lars():
    def rule(weight, grad, state):
        if weight.ndim > 1:
            grad = grad + 0.2 * weight
            grad = grad * (0.001 * weight.norm() / grad.norm() if weight.norm() else 1)
        state['velocity'] = 0.9 * state.get('velocity', 0) + grad
        return weight - 0.1 * state['velocity']

    assert_same(run(type='LARS', lr=0.1, weight_decay=0.2), by_formula(rule))


@pytest.mark.parametrize('arguments', [{}, dict(nesterov=False), dict(adjust_lr_fn='match_rms_adamw')])
def test_muon_with_adamw(arguments):
    model = network()
    hidden = [model[0].weight, model[1].weight]
    rest = [param for param in model.parameters() if all(param is not other for other in hidden)]
    train(hidden, torch.optim.Muon(hidden, lr=0.02, **arguments), range(1, 5))
    train(rest, torch.optim.AdamW(rest, lr=0.001, weight_decay=0.1), range(1, 5))
    ours = network()
    optimizer = build_optimizer(
        ours, dict(type='Muon', lr=0.02, weight_decay=0.1, adamw=dict(lr=0.001), **arguments)
    )
    assert_same(train(ours.parameters(), optimizer, range(1, 5)), list(model.parameters()))


@pytest.mark.parametrize('shape', [(3, 4, 6), (3, 2, 6, 4)])
def test_muon_treats_each_expert_as_a_matrix(shape):
    torch.manual_seed(0)
    stack, grad = nn.Parameter(torch.randn(shape)), torch.randn(shape)
    singles = [nn.Parameter(matrix.clone()) for matrix in stack.detach().flatten(0, -3)]
    stack.grad = grad
    for single, part in zip(singles, grad.flatten(0, -3), strict=True):
        single.grad = part
    OPTIMIZERS.get('Muon')([stack], lr=0.1).step()
    torch.optim.Muon(singles, lr=0.1).step()
    torch.testing.assert_close(stack.flatten(0, -3), torch.stack(singles))


@pytest.mark.parametrize('name', TORCH + OWN)
def test_state_by_parameter_is_enough_to_resume(name):
    cfg = dict(type=name, lr=0.01, **(dict(warmup=0.3, t_total=5) if name == 'BertAdam' else {}))
    first = network()
    optimizer = build_optimizer(first, cfg)
    train(first.parameters(), optimizer, range(2))
    second = copy.deepcopy(first)
    resumed = build_optimizer(second, cfg)
    resumed.state.clear()
    for old, new in zip(first.parameters(), second.parameters(), strict=True):
        assert all(isinstance(value, (torch.Tensor, int, float)) for value in optimizer.state[old].values())
        resumed.state[new] = copy.deepcopy(optimizer.state[old])
    assert all(map(torch.equal, train(second.parameters(), resumed, range(2, 4)), run(**cfg)))


def test_composite_survives_load_state_dict():
    cfg = dict(type='Muon', groups=dict(last=dict(params=['2.'], type='Adagrad')))
    model = network()
    optimizer, resumed = build_optimizer(model, cfg), build_optimizer(model, cfg)
    train(model.parameters(), optimizer, range(2))
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert all(map(torch.equal, train(model.parameters(), resumed, range(2, 4)), run(**cfg)))


@pytest.mark.parametrize('name', OWN)
def test_gradients_are_left_as_they_were(name):
    model = network()
    train(model.parameters(), build_optimizer(model, dict(type=name, lr=0.1, weight_decay=0.1)), [1])
    assert all(torch.equal(param.grad, gradient(param, 1)) for param in model.parameters())


def test_bert_adam_schedule_lasts_the_run():
    model = network()
    optimizer = build_optimizer(model, dict(type='BertAdam', lr=0.1, warmup=0.5))
    build_schedule(None, optimizer, 4)
    assert_same(train(model.parameters(), optimizer), run(type='BertAdam', lr=0.1, warmup=0.5, t_total=4))


def test_bert_adam_without_warm_up_starts_at_the_full_rate():
    def first_step(**cfg):
        model = network()
        return train(model.parameters(), build_optimizer(model, dict(type='BertAdam', lr=0.1, **cfg)), [1])

    assert_same(first_step(t_total=10), first_step())


def test_sparse_gradients_are_refused():
    model = nn.Embedding(4, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(UserError, match='sparse=False'):
        build_optimizer(model, dict(type='LAMB')).step()


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (None, 'optimizer: found None'),
        (
            dict(type='LBFGS', groups=dict(a=dict(params=['*'], type='SGD'))),
            'optimizer.type: LBFGS needs a closure',
        ),
        (dict(type='SparseAdam'), 'optimizer.type: SparseAdam .* sparse'),
        (dict(type='Adamw'), "optimizer.type: .*'AdamW'"),
        (dict(type='AdamW', lr=-1), 'optimizer: Invalid learning rate'),
        (dict(type='AdamW', lr='1e-3'), 'optimizer.lr: found'),
        (dict(type='AdamW', betas=[0.9]), 'optimizer.betas: .* two numbers'),
        (dict(type='AdamW', fused=True, foreach=True), 'optimizer: .*fused'),
        (dict(type='AdamW', params=[]), 'optimizer.params: unknown'),
        (dict(type='AdamW', paramwise_cgf={}), "optimizer.paramwise_cgf: .*'paramwise_cfg'"),
        (
            dict(type='AdamW', paramwise_cfg=dict(bias_decay=0)),
            "paramwise_cfg.bias_decay: .*'bias_decay_mult'",
        ),
        (dict(type='AdamW', paramwise_cfg=dict(custom_keys=dict(a=dict(lr=1)))), 'custom_keys.a.lr: unknown'),
        (dict(type='AdamW', frozen='encoder'), 'optimizer.frozen: .* a list'),
        (dict(type='AdamW', constructor='Mine'), 'optimizer.constructor: .*custom_imports'),
        (dict(type='AdamW', groups=dict(a=dict(type='SGD'))), 'optimizer.groups.a.params: found None'),
        (dict(type='Muon', adamw=dict(beta=1)), 'optimizer.adamw.beta: unknown'),
        (dict(type='BertAdam'), 'optimizer.lr: is required'),
        (dict(type='BertAdam', lr=1, betas=[0.9, 0.99], b1=0.9), 'optimizer.betas: .* one spelling'),
        (dict(type='BertAdam', lr=1, eps=0.1, e=0.1), 'optimizer.eps: .* one spelling'),
        (dict(type='BertAdam', lr=1, betas=[0.9, 1]), r'optimizer.betas\[1\]'),
        (dict(type='BertAdam', lr=1, warmup=100), 'optimizer.warmup: .* fraction'),
    ],
)
def test_mistakes(cfg, message):
    with pytest.raises(ConfigError, match=message):
        check_optimizer(cfg)
