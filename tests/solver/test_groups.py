import copy

import pytest
import torch
from torch import nn

from imoe.errors import ConfigError, UserError
from imoe.layers import MoE
from imoe.registry import OPTIMIZER_BUILDERS, OPTIMIZERS
from imoe.solver import build_optimizer, freeze, plan_groups


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 2, 4))
        self.stem = nn.Conv2d(4, 4, 3, groups=4)
        self.table = nn.Embedding(9, 4)
        self.encoder = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2))
        self.head = nn.Linear(4, 9)

    def blocks(self):
        return list(self.encoder)


def settings(model=None, **cfg):
    optimizer = build_optimizer(model or Model(), {'type': 'SGD', 'lr': 1.0, 'weight_decay': 1.0, **cfg})
    return {name: (g['lr'], g['weight_decay']) for g in optimizer.param_groups for name in g['param_names']}


def layout(optimizer):
    return [(group['lr'], group['param_names']) for group in optimizer.param_groups]


@pytest.fixture
def register():
    added = []

    def add(registry, cls):
        registry.register_module(module=cls)
        added.append((registry, cls.__name__))

    yield add
    for registry, name in added:
        del registry.module_dict[name]


def test_rules_by_kind():
    rules = dict(bias_lr_mult=2, bias_decay_mult=0.1, norm_decay_mult=0.2, dwconv_decay_mult=0.3)
    found = settings(paramwise_cfg=rules)
    assert found['head.weight'] == (1, 1)
    assert found['head.bias'] == (2, 0.1)
    assert found['encoder.0.1.weight'] == found['encoder.0.1.bias'] == (1, 0.2)
    assert (found['stem.weight'], found['stem.bias']) == ((1, 0.3), (2, 0.3))


def test_flat_decay():
    model = Model()
    found = settings(model, paramwise_cfg=dict(flat_decay_mult=0))
    assert all(found[name] == (1, param.ndim > 1) for name, param in model.named_parameters())


def test_longest_custom_key_wins_alone():
    keys = {'encoder': dict(lr_mult=2), 'encoder.1': dict(lr_mult=3), 'head': dict(decay_mult=4), 'bias': {}}
    found = settings(paramwise_cfg=dict(custom_keys=keys, bias_decay_mult=0))
    assert found['encoder.0.0.bias'] == (2, 1)
    assert found['encoder.1.0.bias'] == (3, 1)
    assert (found['head.weight'], found['head.bias']) == ((1, 4), (1, 1))  # A tie goes by the alphabet.


def test_none_drops_a_custom_key():
    kept = {'encoder': dict(lr_mult=2)}
    found = settings(paramwise_cfg=dict(custom_keys=kept | {'encoder.1': None, 'nowhere': None}))
    assert found == settings(paramwise_cfg=dict(custom_keys=kept))


@pytest.mark.parametrize('has_blocks', [True, False])
def test_layer_decay(has_blocks):
    model = Model()
    if not has_blocks:
        model.blocks = None
    found = settings(model, paramwise_cfg=dict(layer_decay=0.5, bias_lr_mult=3))
    names = ['token', 'table.weight', 'encoder.0.0.weight', 'encoder.1.0.weight', 'head.weight', 'stem.bias']
    assert [found[name][0] for name in names] == [0.125, 0.125, 0.25, 0.5, 1, 0.375]


def test_encoder_multiplier():
    found = settings(training_encoder_lr_multiply=0.25, paramwise_cfg=dict(bias_lr_mult=2))
    assert [found[name][0] for name in ('encoder.0.0.weight', 'encoder.0.0.bias', 'head.weight')] == [
        0.25,
        0.5,
        1,
    ]


def test_equal_settings_share_a_group_and_the_plain_rate_is_first():
    with torch.device('meta'):
        model = Model()
    optimizer = build_optimizer(model, dict(type='AdamW', paramwise_cfg=dict(layer_decay=0.5)))
    assert [group['lr'] for group in optimizer.param_groups] == [0.001, 0.000125, 0.00025, 0.0005]
    assert optimizer.param_groups[0]['param_names'] == ['head.weight', 'head.bias']


def test_frozen():
    model, cfg = Model(), dict(type='SGD', frozen=['table', 'encoder.*.bias'])
    freeze(model, cfg)
    frozen = {name for name, param in model.named_parameters() if not param.requires_grad}
    assert frozen == {'table.weight', *(f'encoder.{i}.{j}.bias' for i in (0, 1) for j in (0, 1))}
    assert set(settings(**cfg)) == dict(model.named_parameters()).keys() - frozen


def test_trainable_freezes_the_rest():
    assert set(settings(type='SGD', trainable=['head'])) == {'head.weight', 'head.bias'}
    assert set(settings(type='SGD', trainable=['head'], frozen=['bias'])) == {'head.weight'}


def test_tied_parameter():
    model = Model()
    model.head.weight = model.table.weight
    rules = dict(custom_keys={'head': dict(lr_mult=2)})
    found = settings(model, paramwise_cfg=rules)
    assert found['table.weight'] == (2, 1) and 'head.weight' not in found
    assert settings(model, paramwise_cfg=dict(rules, bypass_duplicate=True))['table.weight'] == (1, 1)


def test_muon_gets_hidden_matrices_and_experts():
    model = Model()
    model.encoder.append(MoE(4, 6, 3, 2, bias=True))
    muon, adamw = build_optimizer(model, dict(type='Muon', lr=0.02, weight_decay=0.3)).param_groups
    expected = {f'encoder.2.{name}' for name, _ in model.encoder[2].named_parameters() if 'bias' not in name}
    assert set(muon['param_names']) == {'encoder.0.0.weight', 'encoder.1.0.weight', *expected}
    assert len(muon['params']) + len(adamw['params']) == len(list(model.parameters()))
    assert (adamw['lr'], adamw['weight_decay'], adamw['fused']) == (0.02, 0.3, True)


def test_groups_with_their_own_optimizer():
    model = Model()
    before = copy.deepcopy(model)
    groups = dict(head=dict(params=['head'], type='SGD', lr=0.5))
    optimizer = build_optimizer(
        model, dict(type='Adam', lr=0.1, groups=groups, paramwise_cfg=dict(bias_lr_mult=2))
    )
    for param in model.parameters():
        param.grad = torch.full_like(param, 3)
    optimizer.step()
    for name, moved in {'head.weight': 1.5, 'head.bias': 3, 'stem.weight': 0.1, 'stem.bias': 0.2}.items():
        torch.testing.assert_close(model.get_parameter(name), before.get_parameter(name) - moved)


@pytest.mark.parametrize('name', ['AdamW', 'SGD', 'Muon', 'LAMB', 'LARS', 'BertAdam'])
def test_a_pipeline_stage_takes_its_part_of_the_plan(name):
    cfg = dict(type=name, lr=0.1, frozen=['stem', 'head.bias'], paramwise_cfg=dict(layer_decay=0.5))
    whole, stage = Model(), Model()
    stage.load_state_dict(whole.state_dict())
    with torch.device('meta'):
        plan = plan_groups(Model(), cfg)
    stage.stem = stage.table = stage.token = stage.encoder[0] = None
    optimizers = build_optimizer(whole, cfg), build_optimizer(stage, cfg, groups=plan)
    held = dict(stage.named_parameters())
    assert layout(optimizers[1]) == [
        (lr, [n for n in names if n in held]) for lr, names in layout(optimizers[0])
    ]
    assert not stage.head.bias.requires_grad
    for model, optimizer in zip((whole, stage), optimizers, strict=True):
        sum(param.square().sum() for param in model.parameters()).backward()
        optimizer.step()
    assert all(torch.equal(param, whole.get_parameter(name)) for name, param in held.items())


def test_a_parameter_outside_the_plan_is_an_error():
    with pytest.raises(ConfigError, match='none of the planned groups'):
        build_optimizer(nn.Linear(2, 2), dict(type='SGD'), groups=plan_groups(Model(), dict(type='SGD')))


@pytest.mark.parametrize('style', ['groups', 'registry', 'own class'])
def test_users_constructor(register, style, caplog):
    class HeadFirst:
        def __init__(self, optimizer_cfg, paramwise_cfg=None):
            self.cfg, self.head_lr = optimizer_cfg, paramwise_cfg.pop('head_lr')

        def __call__(self, model):
            groups = [
                dict(params=model.head.parameters(), lr=self.head_lr),
                dict(params=model.encoder.parameters()),
            ]
            if style == 'own class':
                return torch.optim.RMSprop(groups, lr=self.cfg['lr'], alpha=0.5)
            return groups if style == 'groups' else OPTIMIZERS.build(self.cfg, params=groups)

    register(OPTIMIZER_BUILDERS, HeadFirst)
    cfg = dict(type='AdamW', lr=1.0, constructor='HeadFirst', paramwise_cfg=dict(head_lr=7.0))
    model = Model()
    optimizer = build_optimizer(model, dict(cfg, training_encoder_lr_multiply=0.5))
    encoder = [name for name, _ in model.encoder.named_parameters('encoder')]
    assert layout(optimizer) == [(0.5, encoder), (7, ['head.weight', 'head.bias'])]
    assert (
        optimizer.param_groups[0]['alpha'] == 0.5
        if style == 'own class'
        else optimizer.param_groups[0]['fused']
    )
    assert not model.token.requires_grad and 'put token in no group' in caplog.text


def test_users_optimizer(register):
    class Sign(torch.optim.Optimizer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, kwargs)

    register(OPTIMIZERS, Sign)
    assert settings(type='Sign', paramwise_cfg=dict(bias_lr_mult=2))['head.bias'] == (2, 1)
    with pytest.raises(UserError, match='force=True'):
        OPTIMIZERS.register_module('BertAdam', module=Sign)


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(frozen=['wieght']), "optimizer.frozen: 'wieght' matches no parameter.*weight, bias"),
        (dict(trainable=['wieght']), "optimizer.trainable: 'wieght' matches no parameter"),
        (dict(frozen=['*']), 'no parameter left'),
        (
            dict(paramwise_cfg=dict(custom_keys={'x': {}})),
            "optimizer.paramwise_cfg.custom_keys: 'x' matches no",
        ),
        (dict(paramwise_cfg=dict(bias_decay_mult=0)), 'optimizer.weight_decay: is required'),
        (
            dict(paramwise_cfg=dict(layer_decay=0.5)),
            'optimizer.paramwise_cfg.layer_decay: Linear has no blocks',
        ),
        (dict(training_encoder_lr_multiply=2), 'optimizer.training_encoder_lr_multiply: .* named encoder'),
        (dict(groups=dict(a=dict(type='SGD', params=['x']))), "optimizer.groups.a.params: 'x' matches no"),
        (dict(groups={name: dict(type='SGD', params=['bias']) for name in 'ab'}), 'groups.b.params: earlier'),
        (dict(type='Muon'), 'optimizer.type: Muon found no hidden matrix'),
    ],
)
def test_mistakes(cfg, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(nn.Linear(2, 2, device='meta'), {'type': 'AdamW', **cfg})
