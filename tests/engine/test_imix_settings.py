"""The effect of each setting that iMIX's tutorial on schedules and runtime shows.

Those of ``fp16``, ``grad_clip`` and ``load_from`` are in test_updates.py and test_work_dir.py.
"""

import copy

import pytest
import torch

from imoe.builder import build_runner
from imoe.errors import ConfigError
from imoe.evaluation import Metric
from imoe.registry import METRICS, OPTIMIZERS
from tests.engine.probes import probe, weights
from tests.toys import ToyData, checkpoints, records, toy_config, train


@METRICS.register_module()
class FlatScore(Metric):
    def collect(self, predictions, batch):
        return None

    def compute(self, results):
        return {'score': 0.5}


@OPTIMIZERS.register_module()
class SignDescent(torch.optim.Optimizer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, kwargs)

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group['params']:
                parameter.data -= group['lr'] * parameter.grad.sign()


def first_update(work_dir, **changes):
    """The model before the first update, with that update's gradients, and the model after it."""
    runner = build_runner(toy_config(work_dir, total_iters=1, train_data__shuffle=False, **changes))
    before, data = copy.deepcopy(runner.model), ToyData()
    before(data.inputs[:4], data.labels[:4])['loss'].backward()
    runner.train()
    return before, runner.model


def column(work_dir, key, mode='train'):
    return [line[key] for line in records(work_dir, mode)]


def test_an_optimizer_of_torch(tmp_path):
    before, after = first_update(tmp_path, optimizer=dict(type='Adam', lr=0.02, weight_decay=0.3))
    torch.optim.Adam(before.parameters(), lr=0.02, weight_decay=0.3).step()
    torch.testing.assert_close(weights(after), weights(before))


def test_an_optimizer_of_the_users(tmp_path):
    before, after = first_update(tmp_path, optimizer=dict(type='SignDescent', lr=0.25))
    torch.testing.assert_close(after.head.bias, before.head.bias - 0.25 * before.head.bias.grad.sign())


@pytest.mark.parametrize('multiplier', [1, 0.1])
def test_bert_adam_and_the_rate_of_the_encoder(tmp_path, multiplier):
    settings = dict(lr=0.01, weight_decay=0.2, eps=1e-3, betas=[0.8, 0.99])
    optimizer = dict(type='BertAdam', training_encoder_lr_multiply=multiplier, **settings)
    before, after = first_update(tmp_path, optimizer=optimizer)
    for name, weight in before.named_parameters():
        gradient = weight.grad / max(1, weight.grad.norm() + 1e-6)
        step = 0.2 * gradient / (0.1 * gradient.abs() + 1e-3) + 0.2 * weight
        rate = 0.01 * (multiplier if name.startswith('encoder') else 1)
        torch.testing.assert_close(after.get_parameter(name), weight - rate * step)
    assert column(tmp_path, 'lr') == [0.01]


def test_the_plateau_policy_follows_the_score(tmp_path, caplog):
    policy = dict(policy='ReduceOnPlateauSchedule', mode='max', factor=0.5, patience=1, cooldown=2)
    policy |= dict(verbose=True, use_warmup=False)
    train(
        tmp_path,
        total_iters=9,
        eval_iter_period=1,
        lr_config=policy,
        val_data__metrics=[dict(type='FlatScore')],
    )
    assert column(tmp_path, 'lr') == [0.05] * 3 + [0.025] * 4 + [0.0125] * 2
    assert caplog.text.count('score has stopped improving') == 2


@pytest.mark.parametrize(
    ('policy', 'factors'),
    [
        (dict(policy='BertWarmupLinearLR', warmup=0.5), [0, 0.5, 1, 0.5]),
        (
            dict(policy='MultiStepScheduler', use_warmup=False, lr_steps=[1, 3], lr_ratio=0.1),
            [1, 0.1, 0.1, 0.01],
        ),
        (None, [1, 1, 1, 1]),
    ],
)
def test_other_policies(tmp_path, policy, factors):
    train(tmp_path, total_iters=4, lr_config=policy)
    assert column(tmp_path, 'lr') == pytest.approx([0.05 * factor for factor in factors])


def test_by_epoch_every_epoch_is_evaluated_and_saved(tmp_path):
    assert train(tmp_path, total_epochs=3).position == 3 * 22
    assert column(tmp_path, 'iter', 'val') == [6, 12, 18] and column(tmp_path, 'epoch', 'val') == [1, 2, 3]
    assert checkpoints(tmp_path) == {'best', 'iter_6', 'iter_12', 'iter_18'}


@pytest.mark.parametrize('length', [dict(total_iters=8), dict(total_iters=None, max_iter=8)])
def test_by_iter_the_run_outlasts_the_data(tmp_path, length):
    assert train(tmp_path, **length).position == 32
    assert column(tmp_path, 'iter', 'val') == [8] and checkpoints(tmp_path) == {'best', 'iter_8'}


@pytest.mark.parametrize(
    ('length', 'expected'), [({}, [5, 10, 12]), (dict(total_epochs=2), [5, 6, 10, 12])], ids=['iter', 'epoch']
)
def test_the_periods_of_evaluating_and_saving(tmp_path, length, expected):
    train(tmp_path, eval_iter_period=5, checkpoint_config=dict(iter_period=5), **length)
    assert column(tmp_path, 'iter', 'val') == expected
    assert checkpoints(tmp_path) == {'best', *(f'iter_{n}' for n in expected)}


def test_the_period_of_the_log(tmp_path):
    train(tmp_path, log_config__period=5)
    assert column(tmp_path, 'iter') == [5, 10, 12]
    assert (tmp_path / 'train.log').read_text().count('train iter') == 3


@pytest.mark.parametrize('level', ['INFO', 'WARNING'])
def test_the_level_of_the_log(tmp_path, capsys, level):
    train(tmp_path, log_level=level, train_data__dataset__nan_at=[0])
    printed = ''.join(capsys.readouterr())
    for text in (printed, (tmp_path / 'train.log').read_text()):
        assert 'skipped: non-finite' in text and ('train iter 1/12' in text) == (level == 'INFO')


def test_the_work_directory_may_be_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train('./runs/a', total_iters=1)
    assert checkpoints(tmp_path / 'runs/a') == {'best', 'iter_1'}


def test_the_seed_decides_the_run(tmp_path):
    for name, seed in dict(a=13, b=13, c=0).items():
        train(tmp_path / name, seed=seed, model__dropout=0.2, total_iters=2)
    assert records(tmp_path / 'a') == records(tmp_path / 'b') != records(tmp_path / 'c')


@pytest.mark.parametrize('flag', [False, True])
def test_cudnn_benchmark(tmp_path, monkeypatch, flag):
    monkeypatch.setattr(torch.backends.cudnn, 'benchmark', not flag)
    seen = []
    hook = probe(before_train_iter=lambda runner: seen.append(torch.backends.cudnn.benchmark))
    train(tmp_path, total_iters=1, CUDNN_BENCHMARK=flag, custom_hooks=[hook])
    assert seen == [flag]


def test_the_device(tmp_path):
    found = train(tmp_path / 'auto', total_iters=1, model_device='auto').model.head.weight.device
    assert found.type == ('cuda' if torch.cuda.is_available() else 'cpu')
    with pytest.raises(ConfigError, match=r'model_device.*CUDA devices'):
        train(tmp_path / 'absent', model_device='cuda:99')


def test_settings_for_several_ranks_do_not_hinder_one(tmp_path):
    train(tmp_path / 'plain', total_iters=2)
    train(tmp_path / 'set', total_iters=2, dist_params=dict(backend='nccl'), find_unused_parameters=True)
    assert records(tmp_path / 'set') == records(tmp_path / 'plain')
