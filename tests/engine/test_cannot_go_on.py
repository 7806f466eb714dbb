"""Runs that memory, a worker, a dataset or a metric ends: the error names the key, and no update is lost."""

import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset

import imoe
from imoe import memory
from imoe.builder import build_runner
from imoe.builder import memory as planning
from imoe.builder.checking import check_config
from imoe.builder.model import build_model
from imoe.data import Loader, reader
from imoe.engine import Hook
from imoe.errors import ConfigError, UserError
from imoe.evaluation import Metric
from imoe.models import ModelOutput
from imoe.parallel import World
from imoe.solver import plan_groups
from tests.toys import ToyData, ToyModel, checkpoints, records, toy_config, train

BATCH_NORM = dict(model__batch_norm=True, lr_config=dict(policy='CosineAnnealingLR', T_max=12))


def exhaust_memory():
    torch.empty(2**60)


def fail_in_forward(patch, training, call):
    """Run out of memory at the end of that forward pass, counted among those in training or evaluation."""
    forward, calls = ToyModel.forward, []

    def failing(self, inputs, labels):
        output = forward(self, inputs, labels)
        calls.append(self.training)
        if self.training == training and calls.count(training) == call:
            exhaust_memory()
        return output

    patch.setattr(ToyModel, 'forward', failing)


def assert_resumes_exactly(tmp_path, **changes):
    resumed, unbroken = train(tmp_path / 'run', True, **changes), train(tmp_path / 'unbroken', **changes)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    losses = [[line['loss'] for line in records(tmp_path / name, 'train')] for name in ('run', 'unbroken')]
    assert losses[0] == losses[1]


def test_no_memory_in_a_forward_pass(tmp_path):
    changes = dict(BATCH_NORM, gradient_accumulation_steps=2)
    with pytest.MonkeyPatch.context() as patch:
        fail_in_forward(patch, training=True, call=8)
        with pytest.raises(ConfigError, match=r'^train_data\.batch_size: ran out of memory in a forward'):
            train(tmp_path / 'run', **changes)
    assert checkpoints(tmp_path / 'run') == {'iter_3'}
    assert_resumes_exactly(tmp_path, **changes)


def test_no_memory_in_evaluation(tmp_path):
    changes = dict(BATCH_NORM, eval_iter_period=5)
    with pytest.MonkeyPatch.context() as patch:
        fail_in_forward(patch, training=False, call=3)
        with pytest.raises(ConfigError, match=r'^val_data\.batch_size: ran out of memory in evaluation'):
            train(tmp_path / 'run', **changes)
    assert checkpoints(tmp_path / 'run') == {'iter_5'}
    assert_resumes_exactly(tmp_path, **changes)


def test_no_memory_in_the_optimizer_saves_no_half_updated_weights(tmp_path):
    runner = build_runner(toy_config(tmp_path, checkpoint_config=dict(iter_period=2)))
    runner.optimizer.register_step_post_hook(lambda *_: exhaust_memory() if runner.iter == 3 else None)
    with pytest.raises(ConfigError, match=r'^model: ran out of memory'):
        runner.train()
    assert checkpoints(tmp_path) == {'iter_2'}


@pytest.mark.parametrize(
    ('changes', 'key'),
    [
        (dict(model__hidden_size=2**58), 'model'),
        (dict(model__hidden_size=10**20), 'model'),
        (dict(val_data__dataset__size=2**58), 'val_data.dataset'),
    ],
)
def test_no_memory_for_a_class_of_the_users(tmp_path, changes, key):
    with pytest.raises(ConfigError, match=f'^{key}: ran out of memory while it was built'):
        train(tmp_path, **changes)


@pytest.mark.parametrize('workers', [0, pytest.param(1, marks=pytest.mark.slow)])
def test_no_memory_in_reading(tmp_path, monkeypatch, workers):
    read = ToyData.__getitem__
    monkeypatch.setattr(
        ToyData, '__getitem__', lambda self, i: exhaust_memory() if i == 13 else read(self, i)
    )
    with pytest.raises(
        ConfigError, match=r'^train_data\.batch_size: ran out of memory while a batch was read'
    ):
        train(tmp_path, train_data__shuffle=False, train_data__num_workers=workers)
    assert checkpoints(tmp_path) == {'iter_3'}


def allow(monkeypatch, size):
    """Pretend that the machine has that many bytes."""
    for module in memory, planning:
        monkeypatch.setattr(module, 'capacity', lambda device: memory.Capacity(size, 'the test allows'))


@pytest.mark.parametrize(('batch_size', 'accumulation'), [(1000, 1), (10, 100)])
def test_an_update_that_cannot_fit_is_refused_after_one_sample(monkeypatch, batch_size, accumulation):
    reads = []

    class Kilobytes:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            reads.append(index)
            return {'bytes': np.zeros(1000, np.uint8)}

    allow(monkeypatch, 10**6 - 1)
    with pytest.raises(ConfigError, match=r'^batch_size: 1,000 samples need at least'):
        next(Loader(Kilobytes(), batch_size, accumulation=accumulation).updates(0, 1))
    assert len(reads) == 1
    allow(monkeypatch, 10**6)
    assert next(Loader(Kilobytes(), batch_size, accumulation=accumulation).updates(0, 1)).samples == 1000


@pytest.fixture
def language_model(tmp_path):
    """The changes that train a dense model that has two tables, 7 matrices and 3 norms."""
    (tmp_path / 'text.txt').write_text('some text\n' * 20)
    sizes = dict(
        vocab_size=256, hidden_size=16, num_layers=1, num_heads=2, num_kv_heads=2, ffn_hidden_size=16
    )
    data = dict(dataset=dict(type='PackedText', files=str(tmp_path / 'text.txt'), seq_len=8), batch_size=2)
    return dict(model=dict(type='MoELM', **sizes), train_data=data, val_data=None, total_iters=2)


WEIGHT_BYTES = 4 * (2 * 256 * 16 + 7 * 16 * 16 + 3 * 16)
STEP_BYTES = 4 * 12  # Adam counts the steps of each tensor.


@pytest.mark.parametrize(
    ('changes', 'needed'),
    [
        ({}, 4 * WEIGHT_BYTES + STEP_BYTES),
        (dict(optimizer=dict(type='SGD', lr=0.1)), 2 * WEIGHT_BYTES),
        (dict(optimizer=dict(type='SGD', lr=0.1, trainable=['head'])), WEIGHT_BYTES + 4 * 256 * 16),
        (dict(custom_hooks=[dict(type='StopAt', iteration=9)]), WEIGHT_BYTES),  # It could freeze anything.
    ],
)
def test_only_a_model_that_cannot_fit_is_refused(tmp_path, monkeypatch, language_model, changes, needed):
    changes = language_model | changes
    unguarded = train(tmp_path / 'unguarded', **changes)
    allow(monkeypatch, needed - 1)
    with pytest.raises(ConfigError, match=r'^model: its weights.* need at least'):
        train(tmp_path / 'refused', **changes)
    allow(monkeypatch, needed)
    guarded = train(tmp_path / 'guarded', **changes)
    torch.testing.assert_close(guarded.model.state_dict(), unguarded.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('parallel', 'ranks'),
    [({}, 4), (dict(fsdp=True), 4), (dict(expert=2, tensor=2), 8), (dict(pipeline=2, context=2), 4)],
)
def test_a_layout_is_refused_only_below_what_its_fullest_rank_holds(
    tmp_path, monkeypatch, language_model, parallel, ranks
):
    language_model['model'] |= dict(num_layers=2, num_heads=4, moe=dict(num_experts=4, top_k=2))
    settings = check_config(toy_config(tmp_path, parallel=parallel, **language_model))
    model, layout = build_model(settings, 0), settings.layout
    groups, world = plan_groups(model, settings.optimizer), World(0, ranks, torch.device('cpu'), layout)
    fullest = max(rank.total for rank in planning.plan_memory(model, settings, groups, layout, ranks))
    allow(monkeypatch, fullest)
    planning.check_memory(model, settings, groups, world)
    allow(monkeypatch, fullest // 4)
    with pytest.raises(ConfigError, match='need at least'):
        planning.check_memory(model, settings, groups, world)


def test_an_ordinary_start_takes_no_trial_step(tmp_path, monkeypatch, language_model):
    monkeypatch.delattr(planning, '_state_shapes')
    assert train(tmp_path / 'run', **language_model).iter == 2


class KillWorker(Hook):
    """Kills a worker in the middle of an update, as the kernel does when memory runs out."""

    def __init__(self):
        self._others = set(multiprocessing.active_children())

    def after_backward(self, runner):
        if runner.iter == 3:
            worker = (set(multiprocessing.active_children()) - self._others).pop()
            worker.kill()
            worker.join()


@pytest.mark.slow
def test_a_killed_worker_ends_the_run_with_a_checkpoint(tmp_path):
    config = toy_config(tmp_path / 'run', train_data__num_workers=2, **BATCH_NORM)
    with pytest.raises(ConfigError, match=r'^train_data\.num_workers: a worker was killed by SIGKILL'):
        imoe.train(config, custom_hooks=[KillWorker()])
    assert checkpoints(tmp_path / 'run') == {'iter_4'}
    assert_resumes_exactly(tmp_path, **BATCH_NORM)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('die', 'message'),
    [
        (lambda: signal.raise_signal(signal.SIGKILL), 'was killed by SIGKILL'),
        (lambda: os._exit(3), 'ended with status 3'),
    ],
)
def test_a_worker_that_dies_while_it_is_waited_for(tmp_path, monkeypatch, die, message):
    read = ToyData.__getitem__
    monkeypatch.setattr(ToyData, '__getitem__', lambda self, i: die() if len(self) == 10 else read(self, i))
    with pytest.raises(ConfigError, match=rf'^val_data\.num_workers: a worker {message}'):
        train(tmp_path, val_data__num_workers=1)


@pytest.mark.slow
def test_full_shared_memory_is_no_hang(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError('unable to write to file </torch_1_2_0>: No space left on device (28)')

    monkeypatch.setattr(ToyData, 'collate', lambda self, samples: samples[0], raising=False)
    monkeypatch.setattr(torch.UntypedStorage, '_share_fd_cpu_', refuse)
    monkeypatch.setattr(torch.UntypedStorage, '_share_filename_cpu_', refuse)
    with pytest.raises(ConfigError, match=r'^train_data\.num_workers: ran out of memory.*/dev/shm'):
        train(tmp_path, train_data__num_workers=1, val_data=None)


class Streamed(IterableDataset):
    def __len__(self):
        return 8

    def __iter__(self):
        return iter(ToyData(8))


class Endless(ToyData):
    def __len__(self):
        return 2**70


@pytest.mark.parametrize('section', ['train_data', 'val_data'])
@pytest.mark.parametrize(
    ('dataset', 'message'),
    [
        (Streamed(), 'needs __len__ and __getitem__'),
        (ChainDataset([Streamed()]), 'needs __len__ and __getitem__'),
        (Endless(), r'its __len__ must give an integer below 2\*\*63'),
    ],
)
def test_a_dataset_that_cannot_be_indexed_is_refused(tmp_path, section, dataset, message):
    with pytest.raises(ConfigError, match=rf'^{section}\.dataset: {message}'):
        imoe.build_runner(toy_config(tmp_path, **{f'{section}__dataset': dataset}))


class Returning(Metric):
    """Gives ``result`` once there are that many batches."""

    def __init__(self, result, batches=1):
        self.result, self.batches = result, batches

    def collect(self, predictions, batch):
        return None

    def compute(self, results):
        return self.result if len(results) >= self.batches else {}


@pytest.mark.parametrize(
    ('result', 'found'),
    [
        ({'confusion': torch.eye(3)}, r"an array of shape \[3, 3\] as 'confusion'"),
        ({'confusion': np.eye(3)}, r"an array of shape \[3, 3\] as 'confusion'"),
        ({'recalls': [0.5, 0.5]}, "a list as 'recalls'"),
        ({'score': None}, "None as 'score'"),
        (torch.eye(2), r'an array of shape \[2, 2\], expected a dict'),
        (0.5, 'a float, expected a dict'),
    ],
)
def test_a_metric_that_gives_no_numbers_is_refused_before_training(tmp_path, result, found):
    runner = imoe.build_runner(toy_config(tmp_path, val_data__metrics=[Returning(result)]))
    with pytest.raises(ConfigError, match=rf'^val_data\.metrics\[0\]: Returning.compute returned {found}'):
        runner.train()
    assert runner.iter == 0


def test_an_array_of_one_element_counts_as_a_number(tmp_path, monkeypatch):
    forward, expected = ToyModel.forward, train(tmp_path / 'plain', total_iters=2).val_metrics['loss']

    def summing(self, inputs, labels):
        return ModelOutput({'loss': forward(self, inputs, labels)['loss'].reshape(1) * len(labels)})

    monkeypatch.setattr(ToyModel, 'forward', summing)
    metric = Returning({'score': np.array([0.25])})
    runner = imoe.train(toy_config(tmp_path / 'arrays', total_iters=2, val_data__metrics=[metric]))
    assert runner.val_metrics == {'loss': pytest.approx(expected), 'score': 0.25}


def test_a_metric_that_fails_only_at_the_end_loses_no_update(tmp_path):
    with pytest.raises(ConfigError, match=r'^val_data\.metrics\[0\]'):
        imoe.train(toy_config(tmp_path, val_data__metrics=[Returning({'confusion': np.eye(3)}, batches=2)]))
    assert checkpoints(tmp_path) == {'iter_12'}


@pytest.mark.parametrize('draws_from', [0, 70, 100])
def test_a_large_first_batch_has_the_samples_of_small_ones(monkeypatch, draws_from):
    class Drawing:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return torch.rand(()) + (np.random.rand() if index >= draws_from else 0)

    monkeypatch.setattr(reader, '_LARGE_BATCH', 80)
    large, small = (Loader(Drawing(), size, shuffle=False).updates(0, 100 // size) for size in (100, 1))
    expected = torch.cat([update.micro_batches[0].data for update in small])
    assert torch.equal(next(large).micro_batches[0].data, expected)


@pytest.mark.parametrize(
    ('output', 'found'),
    [
        (lambda loss: ModelOutput({'loss': loss}, {'confusion': torch.eye(3)}), r"\[3, 3\] as 'confusion'"),
        (lambda loss: ModelOutput({'loss': loss.expand(4)}), r"\[4\] as the loss term 'loss'"),
    ],
)
def test_a_model_that_gives_an_array_for_a_number(tmp_path, monkeypatch, output, found):
    monkeypatch.setattr(ToyModel, 'forward', lambda self, inputs, labels: output(self.encoder(inputs).sum()))
    with pytest.raises(UserError, match=f'^model: forward returned an array of shape {found}'):
        train(tmp_path)
