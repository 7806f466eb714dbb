"""A whole run on videos, stopped the way a terminal or a scheduler does it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from imoe.engine import Hook
from imoe.registry import HOOKS, MODELS
from tests import toys
from tests.data.video.clips import write


@MODELS.register_module(force=True)
class ToyVideoModel(toys.ToyModel):
    def forward(self, pixels, labels):
        return super().forward(pixels[:, 0, 0, 0, ::16], labels)


@HOOKS.register_module(force=True)
class SignalVideoRun(Hook):
    def after_train_iter(self, runner):
        if runner.iter == 2:
            os.killpg(os.getpid(), signal.SIGTERM)  # The run leads a group of its own.


@pytest.mark.slow
@pytest.mark.parametrize('workers', [0, 1])
def test_a_signal_to_the_group_loses_no_video_and_leaves_no_process(tmp_path, workers):
    for name in 'abc':
        write(tmp_path / f'videos/{name}/1.mp4')
    dataset = dict(
        type='LabelledVideos', files=str(tmp_path / 'videos'), frames=2, stride=4, max_unreadable=0
    )
    settings = dict(model=dict(type='ToyVideoModel'), val_data=None, total_iters=8)
    settings |= dict(train_data=dict(dataset=dataset, batch_size=2, num_workers=workers))
    config = toys.toy_config(tmp_path / 'run', **settings, custom_hooks=[dict(type='SignalVideoRun')])
    config['custom_imports'] = dict(imports=['tests.data.video.test_runs'])
    (tmp_path / 'config.py').write_text('\n'.join(f'{key} = {value!r}' for key, value in config.items()))

    command = [sys.executable, '-m', 'imoe.cli', 'train', tmp_path / 'config.py']
    with subprocess.Popen(command, cwd=Path(toys.__file__).parents[1], start_new_session=True) as run:
        pass
    with pytest.raises(ProcessLookupError):
        os.killpg(run.pid, 0)
    assert toys.checkpoints(tmp_path / 'run') in ({'iter_2'}, {'iter_3'})

    toys.train(tmp_path / 'run', resume=True, **settings)
    toys.train(tmp_path / 'unbroken', **settings)
    assert toys.records(tmp_path / 'run') == toys.records(tmp_path / 'unbroken')
