"""Schedulers that count in epochs, against torch's and MMEngine's own loops."""

import logging
import random

import mmengine.hooks
import mmengine.runner
import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.optim import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS
from torch.optim import lr_scheduler

from imoe.builder import build_runner
from imoe.builder.plan import describe_run
from imoe.engine import Hook
from imoe.errors import ConfigError
from imoe.registry import HOOKS
from tests.toys import ToyData, ToyModel, records, toy_config, train

UPDATES = 6  # In an epoch of the toy data.


def rates(work_dir):
    return [record['lr'] for record in records(work_dir, 'train')]


def stop_at(iteration):
    return [dict(type='StopAt', iteration=iteration)]


def plain_loop(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.05)
    scheduler = make(optimizer)
    for _ in range(steps):
        yield optimizer.param_groups[0]['lr']
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ('cfg', 'make', 'length'),
    [
        (dict(policy='StepLR', step_size=2), lambda o: lr_scheduler.StepLR(o, 2), dict(total_epochs=3)),
        (
            dict(policy='CosineAnnealingLR'),
            lambda o: lr_scheduler.CosineAnnealingLR(o, 3),
            dict(total_epochs=3),
        ),
        (
            dict(policy='WarmupMultiStepLR', milestones=[2], warmup_iters=1, warmup_factor=0.5),
            lambda o: lr_scheduler.LambdaLR(o, lambda epoch: [0.5, 1, 0.1, 0][epoch]),
            dict(total_iters=18, train_data__dataset__size=24),
        ),
    ],
)
def test_stepping_once_an_epoch_equals_a_plain_loop_across_a_resume(tmp_path, cfg, make, length):
    changes = dict(lr_config=dict(cfg, by_epoch=True), train_data__dataset__nan_at=[3], **length)
    train(tmp_path, custom_hooks=stop_at(8), **changes)
    train(tmp_path, resume=True, **changes)
    assert records(tmp_path, 'train')[-1]['skipped'] == 3
    assert rates(tmp_path) == pytest.approx([rate for rate in plain_loop(make, 3) for _ in range(UPDATES)])


def test_counts_in_epochs_become_updates(tmp_path):
    members = [dict(policy='LinearLR'), dict(policy='MultiStepLR', milestones=[1])]
    cfg = dict(policy='SequentialLR', schedulers=members, milestones=[0.5])
    train(tmp_path, total_epochs=2, lr_config=dict(cfg, by_epoch=True, convert_to_iter_based=True))

    def make(o):
        both = [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.MultiStepLR(o, [UPDATES])]
        return lr_scheduler.SequentialLR(o, both, [3])

    assert rates(tmp_path) == pytest.approx(list(plain_loop(make, 12)))


@pytest.mark.parametrize(
    'cfg',
    [
        dict(policy='ExponentialLR', gamma=0.5, by_epoch=True),
        dict(policy='ParamSchedulers', schedulers=[dict(type='ExponentialLR', gamma=0.5)]),
    ],
)
def test_epochs_survive_another_batch_size(tmp_path, cfg):
    train(tmp_path, total_epochs=3, lr_config=cfg, custom_hooks=stop_at(UPDATES))
    train(tmp_path, resume=True, total_epochs=3, lr_config=cfg, train_data__batch_size=11)
    assert rates(tmp_path) == [0.05] * UPDATES + [0.025] * 2 + [0.0125] * 2


def test_a_dry_run_needs_no_epoch_length(tmp_path):
    converted = dict(type='LinearLR', end=2, convert_to_iter_based=True)
    for cfg in dict(policy='StepLR', step_size=2, by_epoch=True), listed(converted):
        assert describe_run(toy_config(tmp_path, lr_config=cfg))


def listed(*schedulers):
    return dict(policy='ParamSchedulers', schedulers=list(schedulers))


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(policy='StepLR', step_size=1, by_epoch=1), 'by_epoch: found 1'),
        (dict(policy='StepLR', step_size=1, by_epochs=True), "mean 'by_epoch'"),
        (dict(policy='StepLR', step_size=0.5, by_epoch=True), 'step_size: found 0.5'),
        (dict(policy='StepLR', step_size=1, convert_to_iter_based=True), 'needs by_epoch'),
        (dict(policy='ExponentialLR', gamma=1, by_epoch=True, convert_to_iter_based=True), 'no argument'),
        (dict(policy='ReduceLROnPlateau', by_epoch=True), 'counts evaluations'),
        (dict(policy='WarmupCosineLR', by_epoch=True), 'warmup_iters: is required'),
        (dict(policy='ChainedScheduler', schedulers=[dict(policy='LinearLR', by_epoch=True)]), 'beside'),
        (listed(), 'schedulers: found'),
        (listed(dict(type='LinearLr')), r"schedulers\[0\].type: .* mean 'LinearLR'"),
        (listed(dict(type='torch.optim.lr_scheduler.StepLR')), 'is not in'),
        (listed(dict(type='LinearLR', start=1)), r"schedulers\[0\]: .*'start'"),
        (listed(dict(type='LinearLR', begin=3, end=2)), r'schedulers\[0\]: end should'),
        (listed(dict(type='ReduceOnPlateauLR', monitor='acc')), "monitor='acc', but validation gives"),
    ],
)
def test_mistakes_name_their_key(tmp_path, cfg, message):
    with pytest.raises(ConfigError, match=f'^lr_config.*{message}'):
        build_runner(toy_config(tmp_path, lr_config=cfg))


@PARAM_SCHEDULERS.register_module(force=True)
class ShiftLR(_ParamScheduler):
    """A user's scheduler. It does not commute with the others, so their order shows."""

    def __init__(self, optimizer, **kwargs):
        super().__init__(optimizer, 'lr', **kwargs)

    def _get_value(self):
        return [group['lr'] + 1e-4 * self.last_step for group in self.optimizer.param_groups]


def random_schedulers(rng, epochs, iterations):
    """``epochs`` is None for a run by iteration."""
    choices = [
        dict(type='LinearLR', start_factor=0.1),
        dict(type='CosineAnnealingLR', eta_min=1e-3),
        dict(type='MultiStepLR', milestones=[1, 2], gamma=0.7),
        dict(type='PolyLR', power=2, eta_min=1e-3),
        dict(type='ExponentialLR', gamma=0.9),
        dict(type='CosineAnnealingMomentum', eta_min=0.5),
        dict(type='StepMomentum', step_size=2, gamma=0.9),
    ]
    schedulers = [dict(cfg) for cfg in rng.sample(choices, 3)]
    for cfg in schedulers:
        unit = rng.choice(['iteration', 'converted', 'epoch' if epochs else 'iteration'])
        cfg |= dict(by_epoch=unit != 'iteration', convert_to_iter_based=unit == 'converted')
        if rng.random() < 0.6:
            length = iterations if unit == 'iteration' else 4
            cfg['begin'] = rng.randrange(length - 2)
            cfg['end'] = rng.randrange(cfg['begin'] + 2, length + 1)
    schedulers.append(dict(type='ShiftLR', by_epoch=bool(epochs) and rng.random() < 0.5))
    schedulers.append(dict(type='ReduceOnPlateauLR', monitor='score', patience=0, factor=0.5))
    rng.shuffle(schedulers)
    return schedulers


def values_of(optimizer):
    return sorted({(group['lr'], group['betas'][0]) for group in optimizer.param_groups})


def score_after(iterations):
    return float(iterations % 5)


def mmengine_values(work_dir, schedulers, loop, accumulation, halve_at):
    """The learning rates and momenta of each of the optimizer's steps in MMEngine's Runner."""
    seen = []

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.toy = ToyModel()

        def forward(self, inputs, labels, mode):
            return {'loss': self.toy(inputs, labels)['loss']} if mode == 'loss' else list(labels)

    class Score(BaseMetric):
        def process(self, data_batch, data_samples):
            self.results.append(0)

        def compute_metrics(self, results):
            return {'score': score_after(len(seen))}

    class Record(mmengine.hooks.Hook):
        def before_train(self, runner):
            optimizer = runner.optim_wrapper.optimizer
            optimizer.register_step_pre_hook(lambda *_: seen.append(values_of(optimizer)))

        def before_train_iter(self, runner, batch_idx, data_batch):
            if runner.iter == halve_at:
                for group in runner.optim_wrapper.optimizer.param_groups:
                    group['lr'] /= 2

    loader = torch.utils.data.DataLoader(ToyData(), batch_size=4)
    mmengine.runner.Runner(
        Model(),
        str(work_dir),
        train_dataloader=loader,
        val_dataloader=torch.utils.data.DataLoader(ToyData(size=1)),
        train_cfg=loop,
        val_cfg={},
        val_evaluator=[Score()],
        optim_wrapper=dict(
            optimizer=dict(type='AdamW', lr=0.05),
            paramwise_cfg=dict(custom_keys={'head': dict(lr_mult=0.1)}),
            accumulative_counts=accumulation,
        ),
        param_scheduler=schedulers,
        custom_hooks=[Record()],
        default_hooks=dict(checkpoint=None, logger=None, timer=None),
        default_scope=None,
        log_level=logging.ERROR,
    ).train()
    return seen


@HOOKS.register_module()
class RecordGroups(Hook):
    """Also gives each evaluation the score that MMEngine's run has."""

    priority = 'VERY_HIGH'

    def __init__(self):
        self.seen = []

    def after_backward(self, runner):
        self.seen.append(values_of(runner.optimizer))

    def prepare(self, runner):
        runner.val_metric_names = lambda: ['score']

    def after_val(self, runner):
        runner.val_metrics['score'] = score_after(runner.iter)


@HOOKS.register_module()
class HalveRates(Hook):
    def __init__(self, iteration):
        self.iteration = iteration

    def before_train_iter(self, runner):
        if runner.iter == self.iteration:
            for group in runner.optimizer.param_groups:
                group['lr'] /= 2


@pytest.mark.filterwarnings('ignore:.*(instance named of|Detected call of)')  # Of MMEngine's own run.
@pytest.mark.parametrize('seed', [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
def test_random_lists_equal_mmengines_runner_across_a_resume(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(mmengine.runner.Runner, '_log_env', lambda *_: None)  # It takes a second.
    monkeypatch.setattr(mmengine.runner.Runner, 'setup_env', setup_one_process)
    monkeypatch.setattr('mmengine.runner.loops.time.sleep', lambda seconds: None)
    rng = random.Random(seed)
    epochs = None if seed % 3 == 2 else 4
    accumulation = 1 if seed % 2 == 0 else rng.choice([2, 3])
    halve_at = 2 if accumulation == 1 else None
    schedulers = random_schedulers(rng, epochs, 24)
    loop = dict(by_epoch=True, max_epochs=4) if epochs else dict(by_epoch=False, max_iters=24, val_interval=6)
    expected = mmengine_values(tmp_path / 'mmengine', schedulers, loop, accumulation, halve_at)

    updates = 24 // accumulation
    changes = dict(total_epochs=4) if epochs else dict(total_iters=updates, eval_iter_period=updates // 4)
    changes |= dict(
        lr_config=listed(*schedulers),
        optimizer__paramwise_cfg=dict(custom_keys={'head': dict(lr_mult=0.1)}),
        gradient_accumulation_steps=accumulation,
        is_lr_accumulation=False,
    )
    own = [dict(type='RecordGroups'), dict(type='HalveRates', iteration=halve_at)]
    first = train(tmp_path / 'imoe', custom_hooks=own + stop_at(rng.randrange(1, updates)), **changes)
    second = train(tmp_path / 'imoe', resume=True, custom_hooks=own, **changes)
    assert first.hooks[0].seen + second.hooks[0].seen == expected


def setup_one_process(runner, env_cfg):
    """MMEngine's own would change this process's threads and its way of starting workers."""
    runner._rank, runner._world_size, runner._timestamp = 0, 1, 'now'
