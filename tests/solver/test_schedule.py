import json
import logging
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from imoe.errors import ConfigError, UserError
from imoe.registry import LR_SCHEDULERS
from imoe.solver import build_schedule, check_schedule

pytestmark = pytest.mark.filterwarnings('error')

PLATEAU = dict(
    policy='ReduceOnPlateauSchedule',
    use_warmup=False,
    factor=0.5,
    mode='max',
    patience=1,
    verbose=True,
    cooldown=2,
)


class Counting(lr_scheduler.LRScheduler):
    """A user's policy, with state of its own and each rate made from the last."""

    def __init__(self, optimizer, max_iters):
        self.left = max_iters + 2
        super().__init__(optimizer)

    def get_lr(self):
        self.left -= 1
        return [group['lr'] * self.left / (self.left + 1) for group in self.optimizer.param_groups]


# Each with the arguments that a run of 20 iterations fills in.
TORCH = [
    (dict(policy='StepLR', step_size=3), {}),
    (dict(policy='MultiStepLR', milestones=[2, 9], gamma=0.3), {}),
    (dict(policy='ExponentialLR', gamma=0.9), {}),
    (dict(policy='ConstantLR'), {}),
    (dict(policy='LinearLR', start_factor=0.2), dict(total_iters=20)),
    (dict(policy='PolynomialLR', power=2), dict(total_iters=20)),
    (dict(policy='CosineAnnealingLR'), dict(T_max=20)),
    (dict(policy='CosineAnnealingWarmRestarts', T_0=3, T_mult=2), {}),
    (dict(policy='OneCycleLR', max_lr=[1, 2]), dict(total_steps=20)),
    (dict(policy='CyclicLR', base_lr=[0.1, 0.2], max_lr=[1, 2], step_size_up=4), {}),
    (dict(policy='LambdaLR', lr_lambda=lambda step: 1 / (step + 1)), {}),
    (dict(policy='MultiplicativeLR', lr_lambda=lambda step: 0.9), {}),
]
OWN = [
    (dict(policy='WarmupCosineLR', warmup_iters=3), 'max_iters'),
    (dict(policy='BertWarmupLinearLR', warmup=0.2), 'max_iters'),
    (dict(policy='WarmupLinearScheduleNonZero'), 't_total'),
    (dict(policy='WarmupLinearSchedule', num_warmup_steps=3), 'num_training_steps'),
    (dict(policy='WarmupCosineSchedule', num_warmup_steps=3), 'num_training_steps'),
    (dict(policy='WarmupCosineWithHardRestartsSchedule', num_warmup_steps=3), 'num_training_steps'),
    (dict(policy='WarmupPolynomialSchedule', num_warmup_steps=3), 'num_training_steps'),
    (dict(policy='WarmupHoldPolicy', warmup_ratio=0.2), 'max_steps'),
    (dict(policy='CosineAnnealing', warmup_ratio=0.2), 'max_steps'),
    (dict(policy=Counting), 'max_iters'),
]
SEQUENTIAL = dict(
    policy='SequentialLR',
    schedulers=[dict(policy='LinearLR', start_factor=0), dict(policy='CosineAnnealingLR')],
    milestones=[4],
)
CHAINED = dict(
    policy='ChainedScheduler', schedulers=[dict(policy='LinearLR'), dict(policy='StepLR', step_size=3)]
)


def sgd(lr=1.0):
    groups = [{'params': [torch.zeros(1)]}, {'params': [torch.zeros(1)], 'lr': lr / 2}]
    return torch.optim.SGD(groups, lr=lr, momentum=0.9)


def read(optimizer):
    return [(group['lr'], group['momentum']) for group in optimizer.param_groups]


def trace(cfg, steps=range(20), total=20, lr=1.0, state=None):
    optimizer = sgd(lr)
    schedule = build_schedule(cfg, optimizer, total)
    if state:
        schedule.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
    rows = []
    for step in steps:
        schedule.apply(step)
        rows.append(read(optimizer))
    return rows, schedule.state_dict()


def rates(cfg, **kwargs):
    return [row[0][0] for row in trace(cfg, **kwargs)[0]]


def test_none_is_constant():
    assert rates(None) == [1] * 20
    assert build_schedule(None, sgd(), 5).metric is None


def test_every_scheduler_of_torch_is_registered():
    assert all(LR_SCHEDULERS.get(name) for name in lr_scheduler.__all__ if name != 'LRScheduler')


@pytest.mark.parametrize(('cfg', 'length'), TORCH)
def test_torch_schedulers(cfg, length):
    optimizer, arguments = sgd(), {**cfg, **length}
    scheduler = getattr(lr_scheduler, arguments.pop('policy'))(optimizer, **arguments)
    for row in trace(cfg)[0]:
        assert row == read(optimizer)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(('cfg', 'name'), OWN)
def test_length_defaults_to_the_runs(cfg, name):
    assert rates(cfg) == rates({**cfg, name: 20}, total=99) != rates(cfg, total=99)


def test_sequential_fills_each_stretch():
    want = [step / 4 for step in range(4)] + [(1 + math.cos(math.pi * step / 16)) / 2 for step in range(16)]
    assert rates(SEQUENTIAL) == pytest.approx(want)


def test_chained_multiplies():
    assert rates(CHAINED) == pytest.approx([(1 + step / 10) / 3 * 0.1 ** (step // 3) for step in range(20)])


def test_one_cycle_keeps_the_ratio_of_the_groups():
    rows, _ = trace(dict(policy='OneCycleLR', max_lr=3))
    assert max(first[0] for first, _ in rows) == pytest.approx(3)
    assert all(first[0] == 2 * second[0] for first, second in rows)


def test_minus_one_means_no_warm_up():
    want = pytest.approx([1 - step / 20 for step in range(20)])
    assert rates(dict(policy='BertWarmupLinearLR', warmup=-1)) == want
    assert rates(dict(policy='WarmupLinearSchedule', num_warmup_steps=-1)) == want


@pytest.mark.parametrize('cfg', [cfg for cfg, _ in TORCH + OWN] + [SEQUENTIAL, CHAINED])
@pytest.mark.parametrize(('lr', 'total'), [(1.0, 20), (0.3, 31)])
def test_resume_equals_an_unbroken_run_of_the_new_config(cfg, lr, total):
    _, state = trace(cfg, [0, 1, 1, 2, 7])
    resumed, _ = trace(cfg, range(8, 20), total, lr, state)
    assert resumed == trace(cfg, total=total, lr=lr)[0][8:]


@given(st.sampled_from(OWN[:-1]), st.integers(1, 50), st.integers(0, 80))
def test_rates_stay_in_range_for_any_length(case, total, step):
    assert 0 <= rates(case[0], steps=[step], total=total)[0] <= 1


def test_a_subclass_may_override_get_lr():
    class Halved(LR_SCHEDULERS.get('WarmupConstantSchedule')):
        def get_lr(self):
            return [rate / 2 for rate in super().get_lr()]

    assert rates(dict(policy=Halved, num_warmup_steps=2), steps=range(4)) == [0, 0.25, 0.5, 0.5]


def test_tutorial_plateau_follows_the_only_score(caplog):
    caplog.set_level(logging.INFO, 'imoe')
    optimizer = sgd()
    schedule, seen = build_schedule(PLATEAU, optimizer, 20), []
    for step, accuracy in enumerate([1, 2, 3, 3, 3, 3, 3, 3, 3]):
        schedule.report({'loss': -step, 'aux_loss': 0, 'accuracy': accuracy})
        schedule.apply(step)
        seen.append(optimizer.param_groups[0]['lr'])
    assert seen == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.25]
    assert schedule.metric == 'accuracy' and 'from 1 to 0.5' in caplog.text


@pytest.mark.parametrize('cfg', [PLATEAU, dict(policy='ReduceLROnPlateau', patience=0)])
@given(st.lists(st.sampled_from([0.1, 0.2, 0.3, math.nan, math.inf]), max_size=12), st.integers(0, 12))
def test_plateau_resumes_with_a_new_rate(cfg, values, stop):
    def feed(values, lr, state=None):
        optimizer = sgd(lr)
        schedule = build_schedule(cfg, optimizer, 20)
        if state:
            schedule.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
        for value in values:
            schedule.report({'loss': value, 'accuracy': value})
        return read(optimizer), schedule.state_dict()

    assert feed(values[stop:], 0.3, feed(values[:stop], 1.0)[1]) == feed(values, 0.3)


def test_plateau_starts_afresh_on_another_metric(caplog):
    state = {'format_version': 1, 'metric': 'f1', 'history': [1, 1, 1]}
    assert rates(dict(PLATEAU, metric='f1'), steps=[3], state=state) == [0.5]
    assert rates(dict(PLATEAU, metric='top1'), steps=[3], state=state) == [1]
    assert 'no longer follows f1' in caplog.text


@pytest.mark.parametrize(
    ('cfg', 'names'),
    [(PLATEAU, ['loss']), (PLATEAU, ['loss', 'top1', 'top5']), (dict(PLATEAU, metric='f1'), ['loss'])],
)
def test_plateau_lists_the_metrics(cfg, names):
    with pytest.raises(ConfigError, match=f'lr_config.metric: .* gives: {", ".join(names)}'):
        build_schedule(cfg, sgd(), 5).check_metrics(names)


def test_unknown_state_format():
    with pytest.raises(UserError, match='format 2'):
        trace(None, state={'format_version': 2})


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(policy='WarmupCosineLR'), 'outlasts the run'),
        (dict(policy='WarmupLinearScheduleNonZero', min_lr=1), 'stays at min_lr'),
        (dict(policy='PythiaScheduler', lr_steps=[5], warmup_iterations=2), 'no effect without use_warmup'),
    ],
)
def test_warnings(cfg, message, caplog):
    build_schedule(cfg, sgd(), 20)
    assert message in caplog.text


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(type='StepLR'), 'lr_config.policy: is required'),
        (dict(policy='StepLR'), 'lr_config.step_size: is required'),
        (dict(policy='StepLR', step_size=0), 'lr_config.step_size: found 0'),
        (dict(policy='StepLR', step_size=1, metric='loss'), 'lr_config.metric: unknown'),
        (dict(policy='ConstantLR', factor='0.5'), 'lr_config.factor: found'),
        (dict(policy='MultiStepLR', milestones=5), 'lr_config.milestones: found 5'),
        (dict(policy='LambdaLR', lr_lambda='x'), 'lr_config.lr_lambda: .* function'),
        (dict(policy='WarmupMultiStepLR', milestones=[5, 2]), 'lr_config.milestones: .* ascending'),
        (dict(policy='CosineAnnealing', warmup_step=1), "lr_config.warmup_step: .*'warmup_steps'"),
        (dict(PLATEAU, use_warmup=True), 'lr_config.use_warmup: .* no warm-up'),
        (dict(SEQUENTIAL, milestones=[]), 'lr_config.milestones: .* one fewer'),
        (dict(CHAINED, schedulers=[PLATEAU]), r'lr_config.schedulers\[0\]: .* follows a metric'),
        (dict(CHAINED, schedulers=[dict(policy='WarmupCosineLR')]), 'Use SequentialLR'),
    ],
)
def test_mistakes_found_without_an_optimizer(cfg, message):
    with pytest.raises(ConfigError, match=message):
        check_schedule(cfg)


@pytest.mark.parametrize(
    ('cfg', 'key'),
    [
        (dict(policy='CosineAnnealing', warmup_steps=1, warmup_ratio=0.1), 'warmup_ratio'),
        (dict(policy='CosineAnnealing', min_lr=0.7), 'min_lr'),
        (dict(policy='WarmupPolynomialSchedule', num_warmup_steps=0, lr_end=1), 'lr_end'),
        (dict(policy='MultiStepScheduler', lr_steps=[2], use_warmup=True, warmup_iterations=3), 'lr_steps'),
        (dict(policy='PythiaScheduler', lr_steps=[2], use_warmup=True), 'warmup_iterations'),
        (dict(policy='OneCycleLR', max_lr=1, total_steps=10), 'total_steps'),
    ],
)
def test_mistakes_found_in_building(cfg, key):
    with pytest.raises(ConfigError, match=f'lr_config.{key}: '):
        build_schedule(cfg, sgd(), 20)
