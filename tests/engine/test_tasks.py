"""Whole runs on a mix of tasks, in one process."""

import copy
from pathlib import Path
from statistics import mean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from imoe.builder import build_runner, evaluate_checkpoint
from imoe.builder.plan import describe_run
from imoe.checkpoint import Checkpoint
from imoe.errors import ConfigError
from tests.engine.task_toys import part, tasks_config
from tests.parallel.runs import assert_identical_run
from tests.toys import ToyData, records

STOP = [dict(type='StopAt', iteration=7)]


def train(work_dir, resume=False, **changes):
    runner = build_runner(tasks_config(work_dir, **changes), resume)
    runner.train()
    return runner


def test_the_objective_is_each_tasks_mean_loss_times_its_share_of_the_slots(tmp_path):
    changes = dict(model__dropout=0.0, total_iters=1, train_data__global_micro_batches=8)
    runner = build_runner(tasks_config(tmp_path, optimizer=dict(type='SGD', lr=1.0), **changes))
    model = copy.deepcopy(runner.model)
    runner.train()
    loss, (line,) = 0, records(tmp_path, 'train')
    assert len(set(runner.tasks_seen[0])) > 1
    for task in set(runner.tasks_seen[0]):
        batches = [batch.data for batch in runner.micro_batches if batch.task == task]
        inputs, labels = (torch.cat([data[key] for data in batches]) for key in ('inputs', 'labels'))
        output = model(inputs, labels, task)
        own = output.losses['loss'] / (labels > 0).sum()
        assert line[f'{task}/loss'] == pytest.approx(own.item())
        assert line[f'{task}/accuracy'] == pytest.approx(output.logs['accuracy'].item())
        loss += own * len(batches) / 8
    assert line['loss'] == pytest.approx(loss.item())
    assert runner.routing['moe'].tokens == runner.samples == sum(b.rows for b in runner.micro_batches)
    loss.backward()
    for before, after in zip(model.parameters(), runner.model.parameters(), strict=True):
        torch.testing.assert_close(after, before if before.grad is None else before - before.grad)


def test_a_record_has_each_tasks_mean_over_the_updates_that_it_ran_in(tmp_path):
    train(tmp_path / 'each', train_data__together=True)
    train(tmp_path / 'some', train_data__together=True, log_config=dict(period=5))
    each = records(tmp_path / 'each', 'train')
    assert all(sum(name.endswith('/loss') for name in line) == 1 for line in each)
    for line, window in zip(
        records(tmp_path / 'some', 'train'), (each[:5], each[5:10], each[10:]), strict=True
    ):
        names = {name for update in window for name in update if '/' in name}
        expected = {name: mean(update[name] for update in window if name in update) for name in names}
        assert {name: value for name, value in line.items() if '/' in name} == pytest.approx(expected)
        assert line['loss'] == window[-1]['loss']
    tags = EventAccumulator(str(tmp_path / 'some/tensorboard')).Reload().Tags()['scalars']
    assert {'train/a/loss', 'val/b/accuracy', 'timing/samples_per_second'} <= set(tags)
    log = (tmp_path / 'some/train.log').read_text()
    assert 'a/accuracy' in log and 'no data for them: the tasks idle.' in log


@pytest.mark.parametrize(
    'changes',
    [
        {},
        dict(train_data__together=True),
        pytest.param(dict(train_data__num_workers=2), marks=pytest.mark.slow),
    ],
)
def test_a_resume_is_exact(tmp_path, changes):
    common = dict(log_config__period=5, eval_iter_period=4, **changes)
    train(tmp_path / 'whole', **common | dict(train_data__num_workers=0))
    train(tmp_path / 'broken', custom_hooks=STOP, **common)
    train(tmp_path / 'broken', resume=True, **common)
    assert_identical_run(tmp_path / 'broken', tmp_path / 'whole')
    assert 'mix of tasks has changed' not in (tmp_path / 'broken/train.log').read_text()


@pytest.mark.parametrize(
    ('changes', 'said'),
    [
        (dict(train_data__tasks__a__weight=1), 'a/weight was 2 and is 1'),
        (dict(train_data__tasks__b__batch_size=5), 'b/batch_size was 2 and is 5'),
        (dict(train_data__tasks__c=None), "tasks was ['a', 'b', 'c'] and is ['a', 'b']"),
        (dict(train_data__global_micro_batches=2), 'micro-batches an update was 4 and is 2'),
    ],
)
def test_a_resume_with_another_mix_says_so_and_each_task_goes_on(tmp_path, changes, said):
    before = train(tmp_path, custom_hooks=STOP).loader.positions
    runner = build_runner(tasks_config(tmp_path, **changes), resume=True)
    assert runner.loader.positions.items() <= before.items()
    runner.train()
    assert said in (tmp_path / 'train.log').read_text()


def test_validation_is_per_task_and_can_choose_the_best_and_stop(tmp_path):
    changes = dict(
        eval_iter_period=1,
        checkpoint_config=dict(best_metric='b/loss'),
        custom_hooks=[dict(type='EarlyStoppingHook', metric='a/accuracy', mode='max', patience=2)],
    )
    runner = train(tmp_path, **changes)
    assert runner.iter < 12
    assert runner.model.bound == [('a', 7, 9), ('b', 11, 6), ('c', 5, None)]
    lines, data = records(tmp_path, 'val'), ToyData(9, seed=9)
    loss = runner.model.eval()(data.inputs, data.labels, 'a').losses['loss'] / (data.labels > 0).sum()
    assert lines[-1]['a/loss'] == pytest.approx(loss.item())
    assert lines[-1]['loss'] == pytest.approx((lines[-1]['a/loss'] + lines[-1]['b/loss']) / 2)
    best = min(lines, key=lambda line: line['b/loss'])
    assert Checkpoint(tmp_path / 'checkpoints/best').iteration == best['iter']
    config = tasks_config(tmp_path, test_data=dict(tasks=dict(b=part(6, 2))))
    found = evaluate_checkpoint(config, tmp_path / 'checkpoints/best')
    assert found == {'loss': best['b/loss'], 'b/loss': best['b/loss'], 'b/accuracy': best['b/accuracy']}


def test_the_plan_lists_the_tasks(tmp_path):
    plan = describe_run(tasks_config(tmp_path), 2)
    assert '4 micro-batches = 2 accumulated x 2 data-parallel' in plan
    assert 'a:  57.1% of the micro-batches, batch size 3' in plan


def test_rates_scale_where_the_tasks_have_one_batch_size(tmp_path):
    tasks = dict(a=part(7, 3), b=part(5, 3))
    train(tmp_path, train_data__tasks=tasks, auto_scale_lr=dict(base_batch_size=6), total_iters=1)
    assert records(tmp_path)[0]['lr'] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(total_epochs=2), 'by_iter: must be True'),
        (dict(train_data__tasks={}), 'train_data.tasks: found none'),
        (dict(train_data__tasks={'a/b': part(3, 1)}), 'without a slash'),
        (dict(train_data__tasks__idel=part(3, 1)), "train_data.tasks.idel: .* Did you mean 'idle'"),
        (dict(val_data__tasks__d=part(3, 1)), 'val_data.tasks.d: the model has no such task'),
        (dict(train_data__tasks__a__wieght=1), 'train_data.tasks.a.wieght: unknown key'),
        (dict(train_data__tasks__a__weight=0), 'train_data.tasks.a.weight: found 0'),
        (dict(train_data__tasks__a__dataset__sise=1), 'train_data.tasks.a.dataset.sise: unknown key'),
        (dict(train_data__sampling='round_robin'), 'train_data.tasks.a.weight: has no effect'),
        (dict(train_data__batch_size=2), 'train_data.batch_size: cannot stand beside tasks'),
        (dict(train_data__global_batch_size=2), 'Use global_micro_batches'),
        (dict(train_data__global_micro_batches=3), 'global_micro_batches: found 3, .* such as 2 or 4'),
        (dict(train_data=part(3, 1)), 'train_data.dataset: belongs to no task'),
        (dict(val_data=part(3, 1)), 'val_data.dataset: belongs to no task'),
        (dict(model=dict(type='ToyModel')), 'needs a task argument in ToyModel.forward'),
        (dict(auto_scale_lr=dict(base_batch_size=8)), 'auto_scale_lr: needs one batch size'),
        (dict(model__collective=['b']), "train_data.together: must be True, since the task 'b'"),
    ],
)
def test_mistakes_show_without_data(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        describe_run(tasks_config(tmp_path, **changes), 2)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(train_data__tasks__b=part(0, 1)), 'train_data.tasks.b.dataset: has no samples'),
        (dict(train_data__tasks=dict(a=part(0, 1), d=part(0, 1))), 'tasks.d: the model has no such task'),
        (dict(checkpoint_config=dict(best_metric='c/loss')), "gives no metric 'c/loss'"),
        (dict(custom_hooks=[dict(type='MLPerfLoggerHook')]), 'not tasks'),
    ],
)
def test_a_refused_run_leaves_nothing(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path / 'run', **changes)
    assert not Path(tmp_path, 'run').exists()


@pytest.mark.parametrize(('ranks', 'together'), [(1, False), (2, True)])
def test_a_task_with_a_collective_is_accepted_where_all_ranks_run_it(tmp_path, ranks, together):
    config = tasks_config(tmp_path, model__collective=['b'], train_data__together=together)
    assert 'weighted' in describe_run(config, ranks)
