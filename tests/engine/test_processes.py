"""What only a real process shows: signals, kills, locks and a full disk."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest
import torch

from imoe import signals
from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.errors import ConfigError
from tests.engine.probes import assert_same_run, command, everything, probe, run_command
from tests.toys import ToyData, checkpoints, toy_config, train


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.001)


def lines_logged(work_dir, phrase):
    log = work_dir / 'train.log'
    return log.read_text().count(phrase) if log.exists() else 0


@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGINT], ids=['SIGTERM', 'Ctrl-C'])
def test_a_signal_to_the_whole_group_finishes_the_update_and_saves(tmp_path, number):
    changes = everything(total_epochs=3)
    hooks = [*changes['custom_hooks'], dict(type='SignalGroup', iteration=4, number=int(number))]
    workers = dict(train_data__num_workers=2, val_data__num_workers=1)
    status, output = run_command(tmp_path / 'run', **changes | workers | dict(custom_hooks=hooks))
    assert status == 128 + number, output
    assert f'Stopped after iteration 4: {number.name}' in output and 'Traceback' not in output
    assert 'iter_4' in checkpoints(tmp_path / 'run')
    train(tmp_path / 'run', True, **changes)
    train(tmp_path / 'whole', **changes)
    assert_same_run(tmp_path / 'run', tmp_path / 'whole')


def test_a_second_ctrl_c_interrupts_at_once_and_the_handlers_are_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, '_ECHO_SECONDS', -1)
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    hook = probe(after_backward=lambda runner: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, custom_hooks=[hook])
    assert not checkpoints(tmp_path)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    assert train(tmp_path).iter == 12


@pytest.mark.slow
@pytest.mark.parametrize('background', [False, True])
def test_twenty_kills_with_one_checkpoint_kept(tmp_path, background):
    saving = dict(iter_period=1, max_num_checkpoints=1, background=background)
    changes = everything(total_epochs=60, checkpoint_config=saving)
    work_dir, moments, reached = tmp_path / 'run', random.Random(0), [0]
    for _ in range(20):
        saves = lines_logged(work_dir, 'checkpoints/iter')
        with command(work_dir, '--resume', **changes) as process:
            # After the line on resuming and those of two saves, since a background save may still be going.
            wait_for(lambda saves=saves: lines_logged(work_dir, 'checkpoints/iter') >= saves + 3, process)
            time.sleep(moments.uniform(0, 0.03))
            os.kill(process.pid, signal.SIGKILL)
            process.join()
            assert process.exitcode == -signal.SIGKILL
        reached.append(Checkpoint(work_dir).iteration)
        assert reached[-1] > reached[-2]
    assert 'damaged' not in (work_dir / 'train.log').read_text()
    train(work_dir, True, **changes)
    train(tmp_path / 'whole', **changes | dict(checkpoint_config=dict(epoch_period=60)))
    assert_same_run(work_dir, tmp_path / 'whole')
    assert checkpoints(work_dir) == {'best', 'iter_180'}


@pytest.mark.parametrize('background', [False, True])
def test_a_failed_write_names_the_path_and_keeps_the_last_checkpoint(tmp_path, background):
    saving = dict(iter_period=4, max_num_checkpoints=1, background=background)
    changes, work_dir = dict(model__hidden_size=2000, checkpoint_config=saving), tmp_path / 'run'
    train(work_dir, **changes, custom_hooks=[dict(type='StopAt', iteration=4)])
    status, output = run_command(work_dir, '--resume', file_size=30_000, **changes)
    assert status == 1 and 'Traceback' not in output
    assert f'error: Cannot write {work_dir}/checkpoints/iter_8' in output
    assert checkpoints(work_dir) == {'iter_4'}
    train(work_dir, True, **changes)
    train(tmp_path / 'whole', **changes)
    assert_same_run(work_dir, tmp_path / 'whole')


def test_logs_that_cannot_be_written_end_the_run_with_one_message(tmp_path):
    work_dir = tmp_path / 'run'
    work_dir.mkdir()
    (work_dir / 'train.log').write_text('full\n' * 1000)
    changes = dict(total_iters=500, log_level='WARNING', train_data__dataset__nan_at=[0])
    status, output = run_command(work_dir, file_size=4000, **changes)
    *warnings, last = output.splitlines()
    assert status == 1 and last.startswith(f'error: Cannot write {work_dir}/'), output
    expected = 'warning: Iteration', 'warning: Skipped updates'
    assert warnings and all(line.startswith(expected) for line in warnings), output


def test_the_run_outlives_its_curves(tmp_path):
    changes = dict(total_iters=60, log_level='WARNING', log_config__tensorboard=True)
    status, output = run_command(tmp_path / 'run', file_size=20_000, **changes)
    assert status == 0 and 'tensorboard: File too large. The run goes on' in output, output


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    work_dir = tmp_path / 'run'
    with command(work_dir, total_iters=10**6, train_data__num_workers=1) as process:
        wait_for(lambda: lines_logged(work_dir, 'train iter'), process)
        config = (work_dir / 'config.py').read_bytes()
        for resume in (False, True):
            with pytest.raises(ConfigError, match=rf'in use by a live run \(process {process.pid} '):
                build_runner(toy_config(work_dir), resume)
        assert (work_dir / 'config.py').read_bytes() == config and (work_dir / '.lock').exists()
        os.kill(process.pid, signal.SIGKILL)
        try:
            process.join()
            runner = train(work_dir, True)  # Its worker may still be alive.
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert runner.iter == 12


def test_an_error_in_a_worker_is_the_only_one_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(ToyData, '__getitem__', lambda self, index: {}['an unreadable sample'])
    with pytest.raises(KeyError, match='an unreadable sample') as held:
        train(tmp_path, train_data__num_workers=1)
    time.sleep(0.2)  # torch reports a killed worker from a signal handler, wherever this process then is.
    assert held.value


def test_a_worker_survives_a_signal_while_it_starts(tmp_path, monkeypatch):
    handling = torch.utils.data._utils.signal_handling
    install = handling._set_worker_signal_handlers
    monkeypatch.setattr(
        handling, '_set_worker_signal_handlers', lambda: (install(), signal.raise_signal(signal.SIGTERM))
    )
    assert train(tmp_path, total_iters=2, train_data__num_workers=1).iter == 2
