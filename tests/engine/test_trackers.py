"""Weights & Biases offline and MLflow on SQLite, with their real packages."""

import json
import os
import signal
import struct
import sys
from pathlib import Path

import pytest

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.errors import UserError
from imoe.registry import HOOKS
from tests.engine.probes import probe, run_command
from tests.engine.test_media import TEXT
from tests.toys import records, toy_config, train

SECRET = 'hunter2'
PLACES = 'WANDB_CACHE_DIR', 'WANDB_CONFIG_DIR', 'WANDB_DATA_DIR'


@HOOKS.register_module()
class KilledAt(Hook):
    """Its other arguments are there to be in the config."""

    priority = 'LOWEST'

    def __init__(self, iteration, url, api_key):
        self.iteration = iteration

    def prepare(self, runner):
        """W&B would write to the home folder."""
        os.environ.update({name: str(runner.work_dir / 'home') for name in PLACES})

    def after_train_iter(self, runner):
        if runner.iter == self.iteration:
            os.kill(os.getpid(), signal.SIGKILL)


def hooks(folder, killed_at):
    store = dict(tracking_uri=f'sqlite:///{folder}/mlflow.db', artifact_location=str(folder / 'artifacts'))
    return [
        dict(type='WandbLoggerHook', init_kwargs=dict(project='toy', mode='offline')),
        dict(type='MLflowLoggerHook', tags=dict(seed=0), **store),
        dict(type='LogsAllKinds'),
        dict(
            type='KilledAt', iteration=killed_at, url=f'https://me:{SECRET}@example.invalid', api_key=SECRET
        ),
    ]


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    """A run is saved after update 4 and killed after 7. Resumed, it has a lower learning rate from 7 on."""
    pytest.importorskip('wandb')
    pytest.importorskip('mlflow')
    folder = tmp_path_factory.mktemp('trackers')
    changes = dict(
        model=dict(type='ToyMoE'),
        total_iters=8,
        eval_iter_period=3,
        checkpoint_config=dict(iter_period=4, best_metric=None),
        custom_imports=dict(imports=['tests.engine.test_trackers']),
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in PLACES:  # So that they are restored.
            patch.setenv(name, str(folder))
        killed = hooks(folder, killed_at=7)
        status, output = run_command(folder / 'run', custom_hooks=killed, **changes)
        assert status == -signal.SIGKILL, output
        lower = dict(policy='MultiStepLR', milestones=[6])
        train(folder / 'run', True, custom_hooks=hooks(folder, None), lr_config=lower, **changes)
    sys.modules['wandb'].teardown()
    return folder


def wandb_records(file):
    """W&B's offline log has LevelDB's format: blocks of 32 KiB, whose chunks have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending = file.read_bytes(), 7, b''
    while place + 7 <= len(data):
        if -place % 32768 < 7:
            place += -place % 32768
        _, length, kind = struct.unpack_from('<IHB', data, place)
        place += 7 + length
        pending += data[place - length : place]
        if kind in (1, 4) and place <= len(data):  # A whole record, or its last part.
            yield Record.FromString(pending)
            pending = b''


def as_dict(items):
    return {item.key or '.'.join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_continues_its_run_after_a_kill(folder):
    first, second = sorted(folder.glob('run/wandb/offline-run-*/*.wandb'))
    assert first.name == second.name  # It holds the id.
    found = list(wandb_records(second))
    assert {record.run.project for record in found if record.HasField('run')} == {'toy'}
    rows = [as_dict(record.history.item) for record in found if record.HasField('history')]

    def curve(name):
        return [(row['iter'], row[name]) for row in rows if name in row]

    for mode in 'train', 'val':
        expected = [
            (line['iter'], line['loss']) for line in records(folder / 'run', mode) if line['iter'] > 4
        ]
        assert curve(f'{mode}/loss') == expected
    for name in 'timing/samples_per_second', 'expert_load/moe/3', 'a/image.path', 'weights.bins', 'rows.path':
        assert [iteration for iteration, _ in curve(name)] == [5, 6, 7, 8]
    assert any(r.metric.glob_name == '*' and r.metric.step_metric == 'iter' for r in found)
    page = (second.parent / 'files' / curve('note.path')[0][1]).read_text(encoding='utf-8')
    assert '&lt;b&gt;*é*' in page
    config = as_dict(item for record in found for item in record.config.update)
    assert config['lr_config']['milestones'] == [6]
    assert config['custom_hooks'][-1]['url'] == 'https://me:***@example.invalid'
    assert SECRET.encode() not in second.read_bytes()


@pytest.mark.slow
def test_mlflow_continues_its_run_after_a_kill(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f'sqlite:///{folder}/mlflow.db')
    (run,) = client.search_runs([client.get_experiment_by_name('imoe').experiment_id])
    assert (run.info.status, run.info.run_name, run.data.tags['seed']) == ('FINISHED', 'run', '0')

    def curve(name):
        points = sorted(client.get_metric_history(run.info.run_id, name), key=lambda p: (p.step, p.timestamp))
        return [(point.step, point.value) for point in points]

    rates = [(line['iter'], line['lr']) for line in records(folder / 'run', 'train')]
    assert curve('train/lr') == [*rates[:6], (7, 0.05), *rates[6:]]  # Only the record that differs recurs.
    assert curve('val/loss') == [(line['iter'], line['loss']) for line in records(folder / 'run', 'val')]
    assert [step for step, _ in curve('timing/samples_per_second')] == [1, 2, 3, 4, 5, 6, 7, 7, 8]
    assert run.data.params['optimizer.lr'] == '0.05'
    files = Path(run.info.artifact_uri)
    assert len([path for path in files.glob('media/**/*') if path.is_file()]) == 4 * 8
    assert (files / 'media/note/iter_8.txt').read_text(encoding='utf-8') == TEXT
    assert json.loads((files / 'media/rows/iter_8.json').read_text())['data'] == [['x|y', 8], ['z', 'nan']]
    config = (files / 'config/iter_4.json').read_text()
    assert json.loads(config)['lr_config']['milestones'] == [6]
    assert SECRET not in config + str(run.data.params)


@pytest.mark.slow
def test_training_outlives_its_tracker(folder, tmp_path, caplog):
    from mlflow import MlflowClient

    uri = f'sqlite:///{folder}/mlflow.db'
    client = MlflowClient(uri)
    experiment = client.create_experiment('deleted', str(tmp_path / 'artifacts'))

    def delete(runner):
        runner.metrics['acc@1'] = 0.5
        if runner.iter == 2:
            (run,) = client.search_runs([experiment])
            assert run.data.metrics['train/acc_1'] == 0.5
            client.delete_run(run.info.run_id)

    hook = dict(type='MLflowLoggerHook', tracking_uri=uri, exp_name='deleted')
    train(tmp_path / 'run', total_iters=3, custom_hooks=[hook, probe(after_train_iter=delete)])
    assert caplog.text.count('Cannot log to MLflow') == 1
    train(tmp_path / 'run', True, total_iters=4, custom_hooks=[hook])
    assert 'a new one starts here' in caplog.text and len(client.search_runs([experiment])) == 1
    with pytest.raises(UserError, match='Cannot open a run in MLflow'):
        train(tmp_path / 'other', custom_hooks=[dict(hook, tracking_uri='nothing:x')])


@pytest.mark.parametrize(
    ('hook', 'message'),
    [
        (dict(type='WandbLoggerHook'), r"pip install 'imoe\[wandb\]'"),
        (dict(type='MLflowLoggerHook'), r"pip install 'imoe\[mlflow\]'"),
        (dict(type='WandbLoggerHook', init_kwargs=dict(config={})), 'init_kwargs.config: cannot be set'),
        (dict(type='MLflowLoggerHook', tracking_uri='mysql://a:b@example.invalid'), 'tracking_uri: holds'),
    ],
)
def test_mistakes_show_before_training(tmp_path, monkeypatch, hook, message):
    for package in 'wandb', 'mlflow':
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=message):
        build_runner(toy_config(tmp_path, custom_hooks=[hook]))
