"""The effect of each built-in hook."""

import copy
import itertools
import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.engine.hooks import LoggerHook, timer
from imoe.registry import HOOKS
from tests.engine.probes import assert_identical, probe, script_loss, spoil, weights
from tests.toys import ToyData, checkpoints, records, toy_config, train


def validation_loss(model):
    data = ToyData(10, seed=1)
    return pytest.approx(model.eval()(data.inputs, data.labels)['loss'].item(), rel=1e-5)


def best(work_dir):
    return Checkpoint(work_dir / 'checkpoints/best').iteration


@pytest.mark.parametrize('evaluate', [False, True])
def test_ema_equals_torchs_average(tmp_path, evaluate):
    hooks = [
        dict(type='EMAHook', decay=0.7, evaluate=evaluate),
        probe(after_train_iter=lambda runner: average.update_parameters(runner.model)),
    ]
    runner = build_runner(toy_config(tmp_path, custom_hooks=hooks))
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(runner.model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7))
    average.update_parameters(runner.model)
    runner.train()
    saved = Checkpoint(tmp_path)
    torch.testing.assert_close(saved.state(at='hooks')['EMAHook']['averages'], weights(average.module))
    assert_identical(dict(saved.weights()), weights(runner.model))
    assert runner.val_metrics['loss'] == validation_loss(average.module if evaluate else runner.model)


@pytest.mark.parametrize(
    ('settings', 'losses'),
    [
        (dict(patience=2), [3, 3, 2, 2, 5]),
        (dict(patience=2, min_delta=0.5), [3, 2, 1.9, 1.6]),
        (dict(patience=1, mode='max'), [1, 2, 1]),
        (dict(patience=2), [1, math.nan, math.nan]),
        (dict(target=1.5), [3, 4, 1.5]),
        (dict(target=2, mode='max', patience=5), [1, 3]),
    ],
)
def test_early_stopping_ends_at_the_last_of_these_losses(tmp_path, settings, losses):
    hooks = [script_loss(*map(float, losses)), dict(type='EarlyStoppingHook', **settings)]
    assert train(tmp_path, eval_iter_period=1, custom_hooks=hooks).iter == len(losses)
    assert checkpoints(tmp_path) == {'best', f'iter_{len(losses)}'}


@pytest.mark.parametrize('priority', ['HIGHEST', 'LOWEST'])
def test_the_initial_evaluation_is_logged_but_neither_stops_nor_is_best(tmp_path, priority):
    hooks = [dict(type='InitialEvalHook', priority=priority), dict(type='EarlyStoppingHook', target=100)]
    changes = dict(total_iters=2, optimizer__maximize=True, log_config__tensorboard=True, custom_hooks=hooks)
    runner = build_runner(toy_config(tmp_path, **changes))
    expected = validation_loss(copy.deepcopy(runner.model))
    runner.train()
    first, last = records(tmp_path, 'val')
    assert first == dict(mode='val', iter=0, loss=expected) and first['loss'] < last['loss']
    assert best(tmp_path) == 2


@pytest.mark.parametrize(('saving', 'expected'), [({}, 3), (dict(best_mode='max'), 4)])
def test_best_follows_the_direction(tmp_path, saving, expected):
    hook = script_loss(math.nan, 2.0, 1.0, 3.0, 1.0)
    train(tmp_path, total_iters=5, eval_iter_period=1, checkpoint_config=saving, custom_hooks=[hook])
    assert best(tmp_path) == expected


def test_best_follows_a_named_metric(tmp_path):
    saving = dict(best_metric='accuracy', best_mode='max')
    train(tmp_path, eval_iter_period=1, checkpoint_config=saving, val_data__metrics=[dict(type='Accuracy')])
    lines = records(tmp_path, 'val')
    assert best(tmp_path) == max(lines, key=lambda line: line['accuracy'])['iter']
    assert best(tmp_path) != min(lines, key=lambda line: line['loss'])['iter']


def test_best_holds_only_weights_that_were_evaluated(tmp_path):
    hooks = [
        probe(before_train_iter=lambda runner: runner.iter == 1 and runner.evaluate()),
        script_loss(1.0, 2.0),
    ]
    train(tmp_path, total_iters=4, custom_hooks=hooks)
    assert best(tmp_path) == 4


@pytest.mark.parametrize(
    ('saving', 'expected'),
    [
        (dict(epoch_period=2), {'best', 'iter_12', 'iter_18'}),
        (dict(iter_period=4, max_num_checkpoints=3, best_metric=None), {'iter_12', 'iter_16', 'iter_18'}),
    ],
)
def test_which_checkpoints_are_kept(tmp_path, saving, expected):
    found = []
    hook = probe('HIGHEST', after_train=lambda runner: found.append(checkpoints(tmp_path)))
    train(tmp_path, total_epochs=3, checkpoint_config=saving | dict(background=True), custom_hooks=[hook])
    assert found == [expected]


def test_the_expert_bias_moves_against_the_load_of_the_whole_update(tmp_path):
    model = dict(type='ToyMoE', bias_update_rate=0.125)
    runner = train(
        tmp_path, model=model, total_iters=6, gradient_accumulation_steps=2, custom_hooks=[spoil(3)]
    )
    shares = torch.tensor(
        [line['expert_load']['moe'] for line in records(tmp_path, 'train') if line['iter'] != 3]
    )
    expected = 0.125 * (0.25 - shares).sign().sum(0)
    assert expected.any() and runner.model.moe.router.selection_bias.equal(expected)


def test_timing_leaves_out_evaluation_and_lies_apart_from_the_metrics(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timer.time, 'perf_counter', lambda: clock[0])
    seconds = itertools.count(1)

    def spend(amount):
        clock[0] += amount

    hook = probe(after_backward=lambda runner: spend(next(seconds)), after_val=lambda runner: spend(100))
    train(tmp_path, total_iters=4, eval_iter_period=1, log_config__period=2, custom_hooks=[hook])
    lines = [json.loads(line) for line in (tmp_path / 'timing.jsonl').read_text().splitlines()]
    assert [(line['iter'], line['iter_time'], line['samples_per_second']) for line in lines] == [
        (2, 1.5, 8 / 3),
        (4, 3.5, 8 / 7),
    ]
    assert lines[0]['seconds_left'] == 103 and 50 < lines[0]['peak_memory_mb'] < 50_000
    assert records(tmp_path, 'train')[0].keys() == {'mode', 'iter', 'loss', 'lr', 'grad_norm'}


def test_tensorboard_shows_each_point_once_after_a_crash(tmp_path):
    adding = probe(after_train_iter=lambda runner: runner.metrics.update(mine=torch.tensor(runner.iter / 2)))
    changes = dict(log_config__tensorboard=True, checkpoint_config__iter_period=4, model=dict(type='ToyMoE'))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, **changes, custom_hooks=[adding, dict(type='StopAt', iteration=7, crash=True)])
    train(tmp_path, True, **changes, custom_hooks=[adding])
    events, lines = EventAccumulator(str(tmp_path / 'tensorboard')).Reload(), records(tmp_path, 'train')
    for tag, values in {
        'train/loss': [line['loss'] for line in lines],
        'train/mine': [n / 2 for n in range(1, 13)],
        'expert_load/moe/1': [line['expert_load']['moe'][1] for line in lines],
    }.items():
        assert [point.value for point in events.Scalars(tag)] == pytest.approx(values)
    assert [point.step for point in events.Scalars('val/loss')] == [12]


@pytest.mark.parametrize(('settings', 'logged'), [({}, [5, 10, 12]), (dict(period=8), [8, 12])])
def test_a_users_logger_follows_the_period_of_the_log_unless_it_has_its_own(tmp_path, settings, logged):
    seen = []

    @HOOKS.register_module(force=True)
    class Listing(LoggerHook):
        def write(self, runner, mode, values):
            seen.append((mode, values['iter']))

    train(tmp_path, log_config__period=5, custom_hooks=[dict(type='Listing', **settings)])
    assert seen == [*(('train', iteration) for iteration in logged), ('val', 12)]


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv('TERM', 'xterm')
    monkeypatch.setattr('rich._console', None)
    monkeypatch.setattr('sys.stdout.isatty', lambda: True)
    train(tmp_path, log_config__period=100)
    output = capsys.readouterr().out
    assert ' 0/12' in output and 'train iter 12/12' in output


@pytest.mark.parametrize(('start', 'steps'), [(2, 3), (10, 2)])
def test_the_profile_covers_its_window(tmp_path, start, steps):
    train(tmp_path, custom_hooks=[dict(type='ProfilerHook', start=start, iters=3)])
    stem = tmp_path / f'profile/iter_{start}_rank_0'
    events = json.loads(stem.with_suffix('.json').read_text())['traceEvents']
    assert sum(event['name'].startswith('Optimizer.step') for event in events) == steps
    assert 'aten::addmm' in stem.with_suffix('.txt').read_text()


@pytest.mark.parametrize(
    ('ending', 'status'),
    [
        (dict(type='EarlyStoppingHook', target=2), 'success'),
        (dict(type='EarlyStoppingHook', target=1), 'fail'),
        (dict(type='StopAt', iteration=4), 'aborted'),
    ],
)
def test_the_mlperf_lines(tmp_path, ending, status):
    changes = dict(
        total_iters=4 if status == 'fail' else 8,
        eval_iter_period=2,
        lr_config=dict(policy='WarmupHoldPolicy', warmup_ratio=0.25),
        optimizer_config__grad_clip=dict(max_norm=3),
    )
    mlperf = dict(type='MLPerfLoggerHook', org='lab')
    train(tmp_path, **changes, custom_hooks=[mlperf, script_loss(3.0, 2.0), ending | dict(priority='HIGH')])
    lines = (tmp_path / 'mlperf_compliance.log').read_text().splitlines()
    events = [json.loads(line.removeprefix(':::MLLOG ')) for line in lines]
    block = ['block_start', 'train_loss', 'block_stop', 'eval_accuracy']
    keys = [event['key'] for event in events]
    assert keys[:2] == ['cache_clear', 'init_start']
    assert keys[-11:] == ['init_stop', 'run_start', *block, *block, 'run_stop']
    values = {event['key']: event['value'] for event in events}
    expected = dict(submission_org='lab', global_batch_size=4, eval_samples=10, opt_gradient_clip_norm=3)
    expected |= dict(opt_learning_rate_warmup_factor=0.25, opt_base_learning_rate=0.05, run_stop=2.0)
    expected |= dict(train_samples=22)
    assert values.items() >= expected.items()
    assert events[-1]['event_type'] == 'INTERVAL_END'
    assert events[-1]['metadata'] == dict(status=status, samples_count=16)
