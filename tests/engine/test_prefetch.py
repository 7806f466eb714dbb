"""Reading ahead, with a stand-in for the GPU. Each result must be that of the plain CPU run."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from imoe.builder import build_runner
from imoe.errors import UserError
from imoe.registry import DATASETS
from tests.engine.devices import Device, on_device
from tests.engine.probes import probe
from tests.engine.task_toys import tasks_config
from tests.parallel.runs import lm_config, on_ranks, train_all
from tests.toys import ToyData, checkpoints, records, toy_config

NOISY = dict(model__dropout=0.2, train_data__dataset__noise=0.1)


@DATASETS.register_module()
class BrokenToyData(ToyData):
    def __getitem__(self, index):
        if index == 13:
            raise UserError('sample 13 is broken')
        return super().__getitem__(index)


def train_on(device, config, resume=False):
    runner = build_runner(config, resume)
    with device.holding(torch.nn.Identity()):
        runner.train()
    return runner


def losses(work_dir):
    return [{key: value for key, value in line.items() if 'loss' in key} for line in records(work_dir)]


def test_the_next_update_is_sent_after_backward_and_before_the_wait(tmp_path, monkeypatch):
    device = Device(monkeypatch)

    def start(runner):
        assert not on_device(runner.micro_batches[0].data['inputs'])
        if not runner.iter:
            runner.model.head.weight.register_hook(lambda _: device.events.append('backward'))

    hook = probe(before_train_iter=start, after_train_iter=lambda runner: device.events.append('end'))
    train_on(device, toy_config(tmp_path, total_iters=3, val_data=None, custom_hooks=[hook]))
    sending, ending = ['backward', 'side copy', 'side copy'], ['wait: cpu', 'end']
    assert device.events[:15] == ['copy', 'copy', *sending, *ending, *sending, *ending, 'backward', *ending]


def test_evaluation_sends_each_batch_during_the_one_before(tmp_path, monkeypatch):
    device = Device(monkeypatch)
    runner = build_runner(toy_config(tmp_path))
    with runner.resources, device.holding(runner.model):
        runner.evaluator(runner.executor)
    assert device.events == ['copy'] * 2 + ['side copy'] * 4 + ['wait: cpu']


@pytest.mark.parametrize(
    ('make', 'changes'),
    [
        (toy_config, NOISY | dict(gradient_accumulation_steps=2, total_iters=5)),
        (toy_config, NOISY | dict(total_epochs=2, train_data__batch_size=8)),
        (tasks_config, dict(total_iters=5)),
        pytest.param(tasks_config, dict(total_iters=5, train_data__num_workers=1), marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_that_reads_ahead_equals_an_unbroken_one_that_does_not(
    tmp_path, monkeypatch, make, changes
):
    changes = changes | dict(eval_iter_period=2)
    train_all([make(tmp_path / 'plain', **changes)])
    device = Device(monkeypatch)
    train_on(device, make(tmp_path / 'ahead', **changes, custom_hooks=[dict(type='StopAt', iteration=2)]))
    train_on(device, make(tmp_path / 'ahead', **changes), resume=True)
    assert 'side copy' in device.events
    assert losses(tmp_path / 'ahead') == losses(tmp_path / 'plain')


def test_reading_ahead_draws_nothing_from_what_follows(tmp_path, monkeypatch):
    def draws(name, context):
        seen, runner = [], build_runner(toy_config(tmp_path / name, total_iters=3, **NOISY))
        runner.optimizer.register_step_post_hook(
            lambda *_: seen.append((torch.rand(()).item(), random.random(), np.random.rand()))
        )
        with context:
            runner.train()
        return seen

    assert draws('plain', nullcontext()) == draws('ahead', Device(monkeypatch).holding(torch.nn.Identity()))


def test_a_bad_sample_fails_its_own_update_after_a_save(tmp_path, monkeypatch):
    config = toy_config(tmp_path, train_data__dataset__type='BrokenToyData', train_data__shuffle=False)
    with pytest.raises(UserError, match='sample 13'):
        train_on(Device(monkeypatch), config)
    assert checkpoints(tmp_path) == {'iter_3'} and len(records(tmp_path)) == 3


def test_what_hooks_do_to_a_batch_or_between_epochs_reaches_the_model(tmp_path, monkeypatch):
    def change(runner):
        data = runner.micro_batches[0].data
        data['inputs'].mul_(2)
        data['labels'] = data['labels'].flip(0)

    def next_epoch(runner):
        runner.loader.dataset.noise += 1

    hook = probe(before_train_iter=change, before_train_epoch=next_epoch)
    changes = dict(total_epochs=2, train_data__batch_size=8, custom_hooks=[hook])
    train_all([toy_config(tmp_path / 'plain', **changes)])
    train_on(Device(monkeypatch), toy_config(tmp_path / 'ahead', **changes))
    assert losses(tmp_path / 'ahead') == losses(tmp_path / 'plain')


def test_only_so_much_is_sent_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr('imoe.engine.prefetch._MOST_BYTES', 4 * (4 * 4 + 8))  # One micro-batch.
    device = Device(monkeypatch)
    train_on(device, toy_config(tmp_path, total_iters=2, val_data=None, gradient_accumulation_steps=3))
    assert (device.events.count('side copy'), device.events.count('copy')) == (2, 10)


def _plain_and_ahead(plain, ahead):
    train_all([plain])
    with pytest.MonkeyPatch.context() as patch:
        device = Device(patch)
        train_on(device, ahead)
    return device.events.count('side copy')


@pytest.mark.slow
def test_a_pipeline_takes_what_was_sent_ahead(tmp_path):
    changes = dict(parallel=dict(pipeline=2), total_iters=2, train_data__batch_size=4, val_data=None)
    changes |= dict(eval_iter_period=None)
    configs = [lm_config(tmp_path / name, **changes) for name in ('plain', 'ahead')]
    assert on_ranks(2, _plain_and_ahead, *configs) == [6, 6]
    assert losses(tmp_path / 'ahead')[0] == losses(tmp_path / 'plain')[0]
    assert losses(tmp_path / 'ahead')[1] == pytest.approx(losses(tmp_path / 'plain')[1], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize('workers', [0, 2])
def test_a_busy_gpu_computes_on_the_batches_that_hooks_see(tmp_path, workers):
    given, received = [], []

    def receive(model, args, kwargs):
        torch.cuda._sleep(20_000_000)  # The host runs ahead, and would reuse memory that it freed too soon.
        received.append(kwargs['inputs'].clone())

    hook = probe(
        before_train_iter=lambda runner: given.extend(b.data['inputs'] for b in runner.micro_batches)
    )
    changes = dict(train_data__num_workers=workers, gradient_accumulation_steps=2, custom_hooks=[hook])
    runner = build_runner(toy_config(tmp_path, model_device='cuda', val_data=None, **changes))
    runner.model.register_forward_pre_hook(receive, with_kwargs=True)
    runner.train()
    assert torch.equal(torch.cat(received).cpu(), torch.cat(given))
