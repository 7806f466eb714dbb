"""Nothing in a work directory is lost to a mistake."""

import pickle

import pytest
import torch
from safetensors.torch import save_file

from imoe.builder import build_runner
from imoe.config import load_config
from imoe.engine import Hook
from imoe.errors import ConfigError, UserError
from imoe.registry import HOOKS
from tests.engine.probes import assert_identical, assert_same_run, everything, probe, snapshot, weights
from tests.toys import ToyModel, checkpoints, toy_config, train


@HOOKS.register_module()
class BadState(Hook):
    def __init__(self, kind):
        self.kind = kind

    def before_train(self, runner):
        self.late = {'count': 0}

    def state_dict(self):
        return self.late if self.kind == 'late' else {'object': {'x': object()}, 'list': [1]}[self.kind]

    def load_state_dict(self, state):
        pass


MISTAKES = [
    (dict(checkpoint_config=dict(best_metric='los', best_mode='min')), "best_metric.*Did you mean 'loss'"),
    (dict(custom_hooks=[dict(type='EarlyStoppingHook', metric='f1', mode='max', patience=1)]), "'f1'"),
    (dict(lr_config=dict(policy='ReduceLROnPlateau', metric='f1')), r'lr_config\.metric'),
    (dict(custom_hooks=[dict(type='BadState', kind='object')]), r'BadState\.state_dict'),
    (dict(custom_hooks=[dict(type='BadState', kind='list')]), 'expected a dict'),
    (dict(custom_hooks=[dict(type='BadState', kind='late')]), '__init__ or prepare'),
    (dict(custom_hooks=[dict(type='ProfilerHook', start=12)]), r'ProfilerHook\.start'),
    (dict(custom_hooks=[dict(type='EMAHook')] * 2), r'EMAHook\.evaluate'),
    (dict(custom_hooks=[dict(type='InitialEvalHook')], val_data=None), 'val_data'),
    (dict(checkpoint_config=dict(best_metric='loss'), val_data=None), 'best_metric: has no effect'),
    (dict(checkpoint_config=dict(epoch_period=2)), 'epoch_period: has no effect'),
    (dict(checkpoint_config=dict(max_num_checkpoint=2)), "Did you mean 'max_num_checkpoints'"),
    (dict(fp16=dict(loss_scale=8, growth_interval=3)), r'fp16\.growth_interval: has no effect'),
    (dict(optimizer_config=dict(grad_clip=dict(max_norm=1, clip_value=1))), 'grad_clip: give exactly one'),
    (dict(train_data__dataset__size=0), 'has no samples'),
]


@pytest.fixture(scope='module')
def finished(tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('finished')
    train(work_dir, checkpoint_config__iter_period=4)
    return work_dir


@pytest.mark.parametrize(('changes', 'message'), MISTAKES)
def test_a_mistake_is_found_before_anything_is_written_or_moved(tmp_path, finished, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / 'runs/new', **changes)
    assert not list(tmp_path.iterdir())
    before = snapshot(finished)
    with pytest.raises(UserError, match=message):
        train(finished, finished / 'checkpoints/iter_4', **changes)
    assert snapshot(finished) == before


def test_checkpoints_are_not_overwritten_unasked(tmp_path, finished):
    before = snapshot(finished)
    with pytest.raises(ConfigError, match='--resume'):
        train(finished)
    train(tmp_path, total_iters=1)
    with pytest.raises(ConfigError, match='other checkpoints'):
        train(finished, tmp_path / 'checkpoints/iter_1')
    with pytest.raises(UserError, match=r'iter_5.*does not exist'):
        train(finished, finished / 'checkpoints/iter_5')
    assert snapshot(finished) == before


@pytest.mark.parametrize('name', ['config.py', 'metrics.jsonl'])
def test_a_users_own_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('mine = 1\n')
    with pytest.raises(ConfigError, match='would overwrite'):
        train(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['mine = 1\n']


def test_a_file_is_no_work_directory(tmp_path):
    (tmp_path / 'file').touch()
    with pytest.raises(ConfigError, match='cannot write to'):
        train(tmp_path / 'file')


def test_one_process_cannot_claim_a_directory_twice(tmp_path):
    runner = build_runner(toy_config(tmp_path))
    with pytest.raises(ConfigError, match='in use'):
        train(tmp_path)
    runner.resources.close()
    runner = train(tmp_path)
    with pytest.raises(UserError, match='trains once'):
        runner.train()
    expected = {'checkpoints', 'config.py', 'confusion.json', 'metrics.jsonl', 'timing.jsonl', 'train.log'}
    assert {path.name for path in tmp_path.iterdir()} == expected


def test_a_damaged_checkpoint_is_skipped_and_all_damaged_is_refused(tmp_path, finished, caplog):
    def damage(name):
        next(tmp_path.glob(f'checkpoints/{name}/model-*')).write_bytes(b'torn')

    train(tmp_path, checkpoint_config__iter_period=4)
    damage('iter_12')
    damage('best')
    train(tmp_path, True, checkpoint_config__iter_period=4)
    assert 'Skipping it' in caplog.text and 'after iteration 8' in caplog.text
    assert_same_run(tmp_path, finished)
    for name in ('iter_4', 'iter_8', 'iter_12', 'best'):
        damage(name)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r'Every checkpoint .* is damaged'):
        train(tmp_path, True)
    assert snapshot(tmp_path) == before


def test_a_checkpoint_holds_no_pickle(finished):
    assert {path.suffix for path in finished.glob('checkpoints/*/*')} == {'.json', '.safetensors'}


def test_the_written_config_repeats_the_run(tmp_path):
    train(tmp_path / 'first', **everything(seed=None))
    config = load_config(tmp_path / 'first/config.py')
    config.work_dir = str(tmp_path / 'second')
    build_runner(config).train()
    assert_same_run(tmp_path / 'second', tmp_path / 'first')


def test_a_crash_is_logged_and_every_hook_is_closed(tmp_path):
    seen = []
    hooks = [
        dict(type='StopAt', iteration=3, crash=True),
        probe(after_train=lambda runner: {}['a second failure']),
        probe(after_train=lambda runner: seen.append(type(runner.error))),
    ]
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, custom_hooks=hooks)
    log = (tmp_path / 'train.log').read_text()
    assert seen == [ZeroDivisionError] and 'a planned crash' in log and 'a second failure' in log
    assert not checkpoints(tmp_path)


@pytest.mark.parametrize('name', ['weights.pth', 'weights.safetensors'])
def test_load_from_gives_the_weights_and_nothing_else(tmp_path, name):
    source, seen = ToyModel().state_dict(), []
    (torch.save if name.endswith('pth') else save_file)(source, tmp_path / name)
    hook = probe(before_train=lambda runner: seen.append((runner.iter, weights(runner.model))))
    train(tmp_path / 'run', load_from=str(tmp_path / name), custom_hooks=[hook])
    assert_identical(seen, [(0, dict(source))])


def test_load_from_refuses_what_does_not_fit_or_would_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / 'ran'), 'w')

    torch.save({'other.weight': torch.ones(2)}, tmp_path / 'other.pth')
    (tmp_path / 'code.pth').write_bytes(pickle.dumps(Payload(), protocol=2))
    for name in ('other.pth', 'code.pth', 'absent.pth'):
        with pytest.raises(ConfigError, match=f'(?s)load_from.*{name}'):
            train(tmp_path / 'run', load_from=str(tmp_path / name))
    assert {path.name for path in tmp_path.iterdir()} == {'other.pth', 'code.pth'}
