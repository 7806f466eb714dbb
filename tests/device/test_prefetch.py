"""Reading ahead on a device. Each result must be that of a run that does not."""

import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from imoe.builder import build_runner
from imoe.engine.prefetch import Prefetcher, Uploads
from imoe.errors import UserError
from imoe.registry import DATASETS
from tests.device.traffic import watching_traffic
from tests.engine.probes import probe
from tests.engine.task_toys import tasks_config
from tests.parallel.runs import lm_config
from tests.toys import ToyData, checkpoints, records, toy_config

NOISY = dict(model__dropout=0.2, train_data__dataset__noise=0.1)
ON_DEVICE = dict(model_device='cuda')
slow = pytest.mark.slow


@DATASETS.register_module()
class BrokenToyData(ToyData):
    def __getitem__(self, index):
        if index == 13:
            raise UserError('sample 13 is broken')
        return super().__getitem__(index)


def train_ahead(config, resume=False):
    runner = build_runner(config | ON_DEVICE, resume)
    with watching_traffic() as events:
        runner.train()
    return events


def train_plainly(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prefetcher, 'read_ahead', lambda self: 0.0)
        build_runner(config | ON_DEVICE).train()


def losses(work_dir):
    return [{key: value for key, value in line.items() if 'loss' in key} for line in records(work_dir)]


def shortened(events):
    return ['sync' if event.startswith('imoe/') else event for event in events]


def events_of_three_updates(work_dir):
    def start(runner):
        assert runner.micro_batches[0].data['inputs'].is_cpu
        if not runner.iter:
            runner.model.head.weight.register_hook(lambda _: events.append('backward'))

    hook = probe(before_train_iter=start, after_train_iter=lambda runner: events.append('end'))
    runner = build_runner(
        toy_config(work_dir, total_iters=3, val_data=None, custom_hooks=[hook], **ON_DEVICE)
    )
    with watching_traffic() as events:
        runner.train()
    return shortened(events)


@slow
def test_the_next_update_is_sent_after_backward_and_before_the_sync(on_simulated, tmp_path):
    events = on_simulated(events_of_three_updates, tmp_path)
    sending, ending = ['backward', 'side copy', 'side copy'], ['sync', 'end']
    assert events[:15] == ['copy', 'copy', *sending, *ending, *sending, *ending, 'backward', *ending]


def events_of_evaluation(work_dir):
    runner = build_runner(toy_config(work_dir, **ON_DEVICE))
    with runner.resources, watching_traffic() as events:
        runner.evaluator(runner.executor)
    return shortened(events)


@slow
def test_evaluation_sends_each_batch_during_the_one_before(on_simulated, tmp_path):
    assert on_simulated(events_of_evaluation, tmp_path) == ['copy'] * 2 + ['side copy'] * 4 + ['sync']


@slow
@pytest.mark.parametrize(
    ('make', 'changes'),
    [
        (toy_config, NOISY | dict(gradient_accumulation_steps=2, total_iters=5)),
        (toy_config, NOISY | dict(total_epochs=2, train_data__batch_size=8)),
        (tasks_config, dict(total_iters=5)),
        (tasks_config, dict(total_iters=5, train_data__num_workers=1)),
    ],
)
def test_a_resumed_run_that_reads_ahead_equals_an_unbroken_one_that_does_not(
    on_simulated, tmp_path, make, changes
):
    changes = changes | dict(eval_iter_period=2)
    on_simulated(train_plainly, make(tmp_path / 'plain', **changes))
    stop = dict(type='StopAt', iteration=2)
    on_simulated(train_ahead, make(tmp_path / 'ahead', **changes, custom_hooks=[stop]))
    assert 'side copy' in on_simulated(train_ahead, make(tmp_path / 'ahead', **changes), True)
    assert losses(tmp_path / 'ahead') == losses(tmp_path / 'plain')


def draws_after_each_step(work_dir, train):
    draws = []

    def draw(*_):
        draws.append([torch.rand(()).item(), torch.rand((), device='cuda').item()])
        draws.append([random.random(), np.random.rand()])

    hook = probe(before_train=lambda runner: runner.optimizer.register_step_post_hook(draw))
    config = toy_config(work_dir, total_iters=3, custom_hooks=[hook], **NOISY)
    with pytest.MonkeyPatch.context() as patch:
        # Seeding for the sake of the hook would hide what reading ahead had drawn.
        patch.setattr('imoe.engine.runner.seed_all', lambda *parts, device: None)
        train(config)
    return draws


@slow
def test_reading_ahead_draws_nothing_from_what_follows(on_simulated, tmp_path):
    plain = on_simulated(draws_after_each_step, tmp_path / 'plain', train_plainly)
    assert on_simulated(draws_after_each_step, tmp_path / 'ahead', train_ahead) == plain


def train_on_a_bad_sample(work_dir):
    config = toy_config(work_dir, train_data__dataset__type='BrokenToyData', train_data__shuffle=False)
    with pytest.raises(UserError, match='sample 13'):
        train_ahead(config)


@slow
def test_a_bad_sample_fails_its_own_update_after_a_save(on_simulated, tmp_path):
    on_simulated(train_on_a_bad_sample, tmp_path)
    assert checkpoints(tmp_path) == {'iter_3'} and len(records(tmp_path)) == 3


def train_with_meddling_hooks(work_dir, train):
    def change(runner):
        data = runner.micro_batches[0].data
        data['inputs'].mul_(2)
        data['labels'] = data['labels'].flip(0)

    def next_epoch(runner):
        runner.loader.dataset.noise += 1

    hook = probe(before_train_iter=change, before_train_epoch=next_epoch)
    train(toy_config(work_dir, total_epochs=2, train_data__batch_size=8, custom_hooks=[hook]))


@slow
def test_what_hooks_do_to_a_batch_or_between_epochs_reaches_the_model(on_simulated, tmp_path):
    on_simulated(train_with_meddling_hooks, tmp_path / 'plain', train_plainly)
    on_simulated(train_with_meddling_hooks, tmp_path / 'ahead', train_ahead)
    assert losses(tmp_path / 'ahead') == losses(tmp_path / 'plain')


def train_with_room_for_one_micro_batch(work_dir):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr('imoe.engine.prefetch._MOST_BYTES', 4 * (4 * 4 + 8))
        return train_ahead(toy_config(work_dir, total_iters=2, val_data=None, gradient_accumulation_steps=3))


@slow
def test_only_so_much_is_sent_ahead(on_simulated, tmp_path):
    events = on_simulated(train_with_room_for_one_micro_batch, tmp_path)
    assert (events.count('side copy'), events.count('copy')) == (2, 10)


def copies_left_after_their_batch():
    uploads, batch = Uploads(torch.device('cuda', 0)), SimpleNamespace(data=torch.ones(3))
    uploads.start([batch])
    copy = weakref.ref(uploads._started[batch.data][0])
    del batch
    return copy() is not None


@slow
def test_a_copy_that_nobody_takes_goes_with_its_batch(on_simulated):
    assert not on_simulated(copies_left_after_their_batch)


@slow
def test_a_pipeline_takes_what_was_sent_ahead(ranks_of, tmp_path):
    changes = dict(parallel=dict(pipeline=2), total_iters=2, train_data__batch_size=4, val_data=None)
    changes |= dict(eval_iter_period=None)
    ranks = ranks_of('simulated', 2)
    ranks.run(train_plainly, lm_config(tmp_path / 'plain', **changes))
    events = ranks.run(train_ahead, lm_config(tmp_path / 'ahead', **changes))
    assert [each.count('side copy') for each in events] == [6, 6]
    assert losses(tmp_path / 'ahead') == losses(tmp_path / 'plain')


def batches_given_and_received(work_dir, workers):
    given, received = [], []

    def receive(model, args, kwargs):
        torch.cuda._sleep(20_000_000)  # The host runs ahead, and would reuse memory that it freed too soon.
        received.append(kwargs['inputs'].clone())

    hook = probe(
        before_train_iter=lambda runner: given.extend(b.data['inputs'] for b in runner.micro_batches)
    )
    changes = dict(train_data__num_workers=workers, gradient_accumulation_steps=2, custom_hooks=[hook])
    runner = build_runner(toy_config(work_dir, val_data=None, **ON_DEVICE, **changes))
    runner.model.register_forward_pre_hook(receive, with_kwargs=True)
    runner.train()
    return torch.cat(given).tolist(), torch.cat(received).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize('workers', [0, 2])
def test_a_busy_gpu_computes_on_the_batches_that_hooks_see(ranks_of, tmp_path, workers):
    [(given, received)] = ranks_of('gpu', 1).run(batches_given_and_received, tmp_path, workers)
    assert received == given
