"""A run that is stopped and resumed equals an unbroken one, bit for bit."""

from itertools import pairwise

import pytest
import torch

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.errors import ConfigError, UserError
from imoe.registry import OPTIMIZERS
from tests.engine.probes import (
    Meddler,
    assert_identical,
    assert_same_run,
    everything,
    probe,
    script_loss,
    weights,
)
from tests.toys import ToyData, checkpoints, records, toy_config, train

LENGTHS = pytest.mark.parametrize('length', [{}, dict(total_epochs=4)], ids=['by_iter', 'by_epoch'])


def stopping(changes, iteration, crash=False):
    hook = dict(type='StopAt', iteration=iteration, crash=crash, priority='LOWEST')
    return changes | dict(custom_hooks=[*changes.get('custom_hooks', ()), hook])


def compare(tmp_path, changes, stops):
    """Run once in one go and once in pieces, and return the former."""
    whole = train(tmp_path / 'whole', **changes)
    for stop in stops:
        assert train(tmp_path / 'pieces', True, **stopping(changes, stop)).iter == stop
    resumed = train(tmp_path / 'pieces', True, **changes)
    assert_identical(weights(resumed.model), weights(whole.model))
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')
    return whole


@LENGTHS
def test_stopping_after_every_update(tmp_path, length):
    compare(tmp_path, everything(**length), range(1, 12))
    lines = records(tmp_path / 'whole', 'train')
    assert [line['iter'] for line in lines] == list(range(1, 13))
    # The comparison means little unless the rate fell, and the scale both fell and rose.
    assert lines[-1]['lr'] < lines[0]['lr']
    scales = [line['loss_scale'] for line in lines]
    assert {later / earlier for earlier, later in pairwise(scales)} == {0.5, 1, 2}


@pytest.mark.parametrize('priority', ['HIGHEST', 'LOWEST'])
def test_a_stateful_hook_of_any_priority(tmp_path, priority):
    changes = everything(total_epochs=3, custom_hooks=[dict(type='Meddler', priority=priority)])
    compare(tmp_path, changes, [3, 4])
    state = Checkpoint(tmp_path / 'pieces').state(at='hooks')['Meddler']
    assert (state['opened'], state['closed'], state['iters']) == (3, 3, 9)


def test_state_that_is_kept_per_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(Meddler, 'per_rank', True)
    compare(tmp_path, dict(custom_hooks=[dict(type='Meddler')]), [5])
    assert Checkpoint(tmp_path / 'pieces').rank_state()['Meddler']['iters'] == 12


def test_two_hooks_of_one_class_keep_their_own_state(tmp_path):
    hooks = [dict(type='EMAHook', decay=0.5), dict(type='EMAHook', decay=0.9, evaluate=False)]
    compare(tmp_path, dict(custom_hooks=hooks), [5])
    states = [Checkpoint(tmp_path / name).state(at='hooks') for name in ('pieces', 'whole')]
    assert_identical(states[0]['EMAHook#2'], states[1]['EMAHook#2'])
    assert not states[0]['EMAHook']['averages']['head.bias'].equal(
        states[0]['EMAHook#2']['averages']['head.bias']
    )


@pytest.mark.parametrize(
    'changes',
    [
        dict(model=dict(type='ToyMoE', dropout=0.1, noise_std=0.5, bias_update_rate=0.05)),
        dict(bf16=True, log_config__period=5, eval_iter_period=4),
        dict(total_epochs=3, train_data__drop_last=True, custom_hooks=[dict(type='InitialEvalHook')]),
        dict(lr_config=dict(policy='OneCycleLR', max_lr=0.1)),
        dict(lr_config=dict(policy='CosineAnnealing', warmup_ratio=0.3), optimizer__frozen=['encoder.bias']),
        dict(optimizer=dict(type='BertAdam', lr=0.05, warmup=0.2, t_total=12)),
        dict(train_data__dataset__nan_at=[3], lr_config=dict(policy='ExponentialLR', gamma=0.9)),
        dict(
            lr_config=dict(policy='ReduceLROnPlateau', mode='max', patience=1),
            val_data__metrics=[dict(type='Accuracy')],
            eval_iter_period=1,
        ),
    ],
    ids=['expert_bias', 'sparse_log', 'drop_last', 'one_cycle', 'frozen', 'bert_adam', 'nan', 'plateau_max'],
)
def test_other_settings(tmp_path, changes):
    compare(tmp_path, changes, [4, 7])


@LENGTHS
@pytest.mark.parametrize('background', [False, True])
def test_crashes_between_periodic_saves(tmp_path, length, background):
    saving = dict(iter_period=4, max_num_checkpoints=1, background=background)
    changes = everything(checkpoint_config=saving, **length)
    train(tmp_path / 'whole', **changes | dict(checkpoint_config=None))
    for crash in (1, 5, 8, 11):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / 'pieces', True, **stopping(changes, crash, crash=True))
    train(tmp_path / 'pieces', True, **changes)
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')
    assert checkpoints(tmp_path / 'pieces') == {'best', 'iter_12'}


@LENGTHS
def test_going_back_to_best_keeps_what_came_later(tmp_path, length):
    changes = everything(**length) | dict(checkpoint_config__best_mode='max')  # So that it comes early.
    train(tmp_path / 'whole', **changes)
    train(tmp_path / 'again', **changes)
    best = Checkpoint(tmp_path / 'again/checkpoints/best')
    assert best.iteration < 12
    train(tmp_path / 'again', best.path, **changes)
    assert_same_run(tmp_path / 'again', tmp_path / 'whole')
    aside = tmp_path / f'again/checkpoints/set_aside_after_iter_{best.iteration}'
    assert Checkpoint(aside / 'iter_12').iteration == 12
    assert records(aside) == records(tmp_path / 'whole')


@pytest.mark.filterwarnings('ignore:This DataLoader will create')
def test_a_changed_worker_count(tmp_path):
    changes = everything(total_epochs=3)
    train(tmp_path / 'whole', **changes)
    train(tmp_path / 'pieces', **stopping(changes, 4), train_data__num_workers=2)
    train(tmp_path / 'pieces', True, **changes, train_data__num_workers=1)
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')


def test_early_stopping_remembers_its_count(tmp_path):
    hook = dict(type='EarlyStoppingHook', patience=3, min_delta=10)
    changes = dict(eval_iter_period=2, custom_hooks=[hook])
    assert compare(tmp_path, changes, [4, 7]).iter == 8
    assert train(tmp_path / 'pieces', True, **changes).iter == 8
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')


def test_an_evaluation_that_a_late_hook_asks_for(tmp_path):
    hook = probe('LOWEST', after_train_iter=lambda runner: runner.every(3) and runner.evaluate())
    compare(tmp_path, dict(custom_hooks=[hook]), [3, 7])
    order = [(line['mode'], line['iter']) for line in records(tmp_path / 'whole')]
    assert order[2:5] == [('train', 3), ('val', 3), ('train', 4)]


def test_a_stop_that_arrives_while_best_is_saved(tmp_path):
    """The checkpoint is then written in ``after_train``, where ``Meddler`` throws its state away."""
    changes = everything(fp16=None)
    runner = build_runner(toy_config(tmp_path / 'pieces', **changes))
    store = runner.hooks[-1]._store
    save = store.save
    store.save = lambda *args, **kwargs: (runner.stop(), save(*args, **kwargs))
    runner.train()
    assert checkpoints(tmp_path / 'pieces') == {'best', 'iter_2'}
    train(tmp_path / 'pieces', True, **changes)
    train(tmp_path / 'whole', **changes)
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')


def test_no_skipped_sample_is_read(tmp_path, monkeypatch):
    changes = dict(val_data=None, train_data__shuffle=False, total_epochs=2)
    train(tmp_path, **stopping(changes, 9))
    read, original = [], ToyData.__getitem__
    monkeypatch.setattr(ToyData, '__getitem__', lambda self, i: read.append(i) or original(self, i))
    assert train(tmp_path, True, **changes).iter == 12
    assert read == list(range(12, 22))


def test_resume_from_elsewhere_with_a_seed_that_was_drawn(tmp_path):
    first = train(tmp_path / 'first', seed=None, model__dropout=0.2, checkpoint_config__iter_period=5)
    source = str(tmp_path / 'first/checkpoints/iter_5')
    second = train(tmp_path / 'second', seed=None, model__dropout=0.2, resume_from=source)
    assert_identical(weights(second.model), weights(first.model))
    assert records(tmp_path / 'second') == records(tmp_path / 'first')[5:]


def test_a_torn_line_of_the_metrics_is_dropped(tmp_path):
    train(tmp_path / 'whole')
    train(tmp_path / 'pieces', **stopping({}, 5))
    with (tmp_path / 'pieces/metrics.jsonl').open('a') as file:
        file.write('{"mode": "train", "it')
    train(tmp_path / 'pieces', True)
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')


def test_a_finished_run_stays_as_it_is_until_it_is_lengthened(tmp_path, caplog):
    train(tmp_path, total_epochs=1)
    before = records(tmp_path)
    train(tmp_path, True, total_epochs=1)
    assert records(tmp_path) == before and 'The run is complete' in caplog.text
    assert train(tmp_path, True, total_epochs=2).iter == 12


def test_the_best_value_outlives_a_resume(tmp_path):
    train(tmp_path, total_iters=2, eval_iter_period=1, custom_hooks=[script_loss(1.0, 3.0)])
    train(tmp_path, True, total_iters=3, custom_hooks=[script_loss(2.0)])
    assert Checkpoint(tmp_path / 'checkpoints/best').iteration == 1


def test_changes_are_reported_and_take_effect(tmp_path, caplog):
    train(tmp_path, total_iters=2)
    ema = [dict(type='EMAHook')]
    runner = train(
        tmp_path, True, total_iters=3, optimizer__lr=0.01, train_data__batch_size=2, custom_hooks=ema
    )
    assert (runner.position, runner.metrics['lr']) == (10, 0.01)
    for phrase in ('optimizer.lr: 0.05 -> 0.01', 'batch size was 4 and is now 2', 'no state for EMAHook'):
        assert phrase in caplog.text


def test_changes_that_cannot_be_followed_are_refused(tmp_path):
    train(tmp_path, **stopping(dict(total_epochs=2), 2))
    with pytest.raises(ConfigError, match=r'optimizer\.type.*--load-from'):
        train(tmp_path, True, total_epochs=2, optimizer__type='SGD')
    with pytest.raises(UserError, match='middle of an epoch'):
        train(tmp_path, True, total_epochs=2, train_data__dataset__size=30)
    with pytest.raises(UserError, match='does not fit the model'):
        train(tmp_path, True, total_epochs=2, model__hidden_size=4)


@OPTIMIZERS.register_module(force=True)
class CountsInGroups(torch.optim.SGD):
    """Keeps its counter in the group, as Apex's optimizers do."""

    def step(self):
        for group in self.param_groups:
            group['count'] = group.get('count', 0) + 1
            group['lr'] = group['lr'] * (1 - 0.5 / group['count'])
        super().step()


def test_what_an_optimizer_writes_into_its_groups_survives_a_resume(tmp_path):
    optimizer = dict(type='CountsInGroups', lr=0.5)
    train(tmp_path / 'unbroken', optimizer=optimizer)
    train(tmp_path / 'broken', optimizer=optimizer, custom_hooks=[dict(type='StopAt', iteration=5)])
    train(tmp_path / 'broken', True, optimizer=optimizer)
    assert records(tmp_path / 'broken') == records(tmp_path / 'unbroken')
    assert [line['lr'] for line in records(tmp_path / 'broken', 'train')[:2]] == [0.25, 0.1875]
