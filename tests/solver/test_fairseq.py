"""fairseq's cosine schedule, and its ``composite``: groups with an optimizer and a policy of their own."""

import pytest
import torch

from imoe.errors import ConfigError
from imoe.solver import build_optimizer, build_schedule, check_optimizer
from tests.parallel.runs import assert_same_run, lm_config, on_ranks, train_all
from tests.toys import ToyModel, records, train

CONSTANT = dict(policy='ConstantSchedule')
HALVING = dict(policy='ExponentialLR', gamma=0.5)


def rates(optimizer, policy, steps, length=10):
    """The rate of each parameter after each of these numbers of updates."""
    built = build_optimizer(ToyModel(), optimizer)
    schedule, found = build_schedule(policy, built, length), {}
    for step in steps:
        schedule.apply(step)
        for group in built.param_groups:
            for name in group['param_names']:
                found.setdefault(name, []).append(group['lr'])
    return found


def with_head(policy, params=('head.*',), **changes):
    head = dict(params=list(params), type='SGD', lr=0.4, momentum=0.9, lr_config=policy)
    return dict(type='FairseqAdam', lr=0.1, groups=dict(head=head)) | changes


def test_cosine_gives_fairseqs_rates():
    steps = [0, 1, 2000, 3999, 4000, 100000, 302000, 500000, 599999, 600000]
    expected = [0, 2.5e-8, 5e-5, 9.9975e-5, 1e-4, 9.373382449e-5, 5e-5, 6.786849133e-6, 6.946221e-16, 1e-5]
    policy = dict(policy='FairseqCosine', warmup_updates=4000)
    found = rates(dict(type='FairseqAdam', lr=1e-4), policy, steps, 600000)['head.weight']
    assert found == pytest.approx(expected, rel=1e-9, abs=1e-22)


def test_cosine_starts_and_ends_at_min_lr():
    optimizer = dict(type='SGD', lr=1.0, paramwise_cfg=dict(bias_lr_mult=2))
    policy = dict(policy='FairseqCosine', warmup_updates=2, max_update=6, min_lr=0.2)
    found = rates(optimizer, policy, [0, 1, 2, 4, 6, 8])
    assert found['head.weight'] == pytest.approx([0.2, 0.6, 1, 0.6, 0.1, 0.06])
    assert found['head.bias'] == pytest.approx([0.4, 1.2, 2, 1.2, 0.2, 0.12])
    with pytest.raises(ConfigError, match=r'lr_config\.min_lr'):
        rates(optimizer, policy | dict(min_lr=2), [])


def test_each_group_follows_its_own_policy():
    optimizer = with_head(HALVING, paramwise_cfg=dict(bias_lr_mult=2))
    optimizer['groups']['plain'] = dict(params=['encoder.bias'], type='SGD', lr=1.0)
    found = rates(optimizer, dict(policy='WarmupLinearSchedule', num_warmup_steps=0), [0, 1, 3])
    assert found == {
        'encoder.weight': pytest.approx([0.1, 0.09, 0.07]),
        'encoder.bias': pytest.approx([2, 1.8, 1.4]),
        'head.weight': pytest.approx([0.4, 0.2, 0.05]),
        'head.bias': pytest.approx([0.8, 0.4, 0.1]),
    }


def test_one_group_may_take_everything():
    assert rates(with_head(HALVING, ['*']), CONSTANT, [0, 1])['encoder.weight'] == [0.4, 0.2]


def test_muons_companion_follows_its_group():
    muon = dict(params=['encoder.*'], type='Muon', lr=0.4, adamw=dict(lr=0.2), lr_config=HALVING)
    found = rates(dict(type='SGD', lr=1.0, groups=dict(muon=muon)), CONSTANT, [1])
    assert (found['encoder.weight'], found['encoder.bias'], found['head.bias']) == ([0.2], [0.1], [1.0])


def test_a_plateau_leaves_such_a_group_alone():
    optimizer = build_optimizer(ToyModel(), with_head(HALVING))
    schedule = build_schedule(dict(policy='ReduceLROnPlateau', patience=0), optimizer, 10)
    schedule.apply(1)
    for loss in (1.0, 2.0):
        schedule.report({'loss': loss})
    assert [group['lr'] for group in optimizer.param_groups] == pytest.approx([0.01, 0.2])


@pytest.mark.parametrize(
    ('policy', 'message'),
    [
        (dict(policy='FairseqCosine', warmup_update=1), r"\.warmup_update: .*'warmup_updates'"),
        (dict(policy='ReduceLROnPlateau'), ': .*follow a metric'),
        ('cosine', ": found 'cosine'"),
    ],
)
def test_mistakes_in_a_groups_policy(policy, message):
    with pytest.raises(ConfigError, match=rf'^optimizer\.groups\.head\.lr_config{message}'):
        check_optimizer(with_head(policy))


def test_no_policy_is_ignored():
    with pytest.raises(ConfigError, match='lr_config: is required beside'):
        rates(with_head(HALVING), None, [])
    with pytest.raises(ConfigError, match='lr_config: has no effect'):
        rates(with_head(HALVING, ['*']), HALVING, [])


@pytest.mark.parametrize('policy', [dict(policy='FairseqCosine'), dict(policy='OneCycleLR', max_lr=0.4)])
def test_resume_is_exact(tmp_path, policy):
    changes = dict(optimizer=with_head(policy), lr_config=HALVING)
    whole = train(tmp_path / 'whole', **changes)
    train(tmp_path / 'pieces', custom_hooks=[dict(type='StopAt', iteration=5)], **changes)
    resumed = train(tmp_path / 'pieces', True, **changes)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert records(tmp_path / 'pieces', 'train') == records(tmp_path / 'whole', 'train')
    expected = rates(changes['optimizer'], HALVING, [11], 12)['head.weight']
    assert [resumed.optimizer.param_groups[1]['lr']] == expected != [0.4]


@pytest.mark.slow
def test_layouts_equal_one_process(tmp_path):
    """The first pipeline stage holds nothing of the group."""
    changes = dict(
        optimizer=with_head(HALVING, ['layers.3.'], type='SGD'),
        lr_config=dict(policy='FairseqCosine', warmup_updates=1),
    )
    layouts = [{}, dict(fsdp=True), dict(expert=2), dict(tensor=2), dict(context=2), dict(pipeline=2)]
    configs = [lm_config(tmp_path / str(i), parallel=layout, **changes) for i, layout in enumerate(layouts)]
    train_all([lm_config(tmp_path / 'one', **changes)])
    on_ranks(2, train_all, configs)
    for config in configs:
        assert_same_run(config['work_dir'], tmp_path / 'one')
