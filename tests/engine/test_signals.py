"""Neither the signals of terminals and schedulers nor an outage of the data lose any work."""

import faulthandler
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.config import dump_config
from imoe.errors import RunError
from tests.engine.probes import assert_same_run, everything, probe, run_command
from tests.engine.task_toys import tasks_config
from tests.parallel.runs import on_ranks
from tests.toys import ToyData, checkpoints, toy_config, train


@pytest.fixture(autouse=True)
def _default_actions():
    """The tests themselves may run under nohup."""
    numbers = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    before = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def raising(number):
    return [probe(before_train_iter=lambda runner: runner.iter == 1 and signal.raise_signal(number))]


@pytest.mark.parametrize('name', ['SIGHUP', 'SIGUSR1', 'SIGUSR2', 'SIGXCPU'])
def test_a_signal_finishes_the_update_and_saves(tmp_path, name):
    number = signal.Signals[name]
    runner = train(tmp_path, custom_hooks=raising(number))
    assert (runner.stop_signal, checkpoints(tmp_path)) == (number, {'iter_2'})
    assert signal.getsignal(number) == signal.SIG_DFL


@pytest.mark.slow
@pytest.mark.parametrize('name', ['SIGUSR1', 'SIGUSR2', 'SIGXCPU'])
def test_loader_workers_outlive_a_signal_to_the_whole_group(tmp_path, name):
    number = signal.Signals[name]
    status, output = run_command(
        tmp_path / 'run',
        custom_imports=dict(imports=['tests.engine.probes']),
        custom_hooks=[dict(type='SignalGroup', iteration=4, number=int(number))],
        train_data__num_workers=2,
    )
    assert status == 128 + number and 'Traceback' not in output, output
    assert checkpoints(tmp_path / 'run') == {'iter_4'}


def test_nohup_and_the_handlers_of_the_program_are_respected(tmp_path):
    seen = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
    hooks = [*raising(signal.SIGHUP), *raising(signal.SIGUSR1), *raising(signal.SIGUSR2)]
    with (tmp_path / 'stacks').open('w') as stacks:
        faulthandler.register(signal.SIGUSR2, stacks)
        try:
            assert train(tmp_path / 'run', total_iters=3, custom_hooks=hooks).iter == 3
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert seen == [signal.SIGUSR1] and 'in _iterate' in (tmp_path / 'stacks').read_text()


@pytest.mark.slow
def test_closing_the_terminal_saves(tmp_path):
    config = toy_config(tmp_path / 'run', total_iters=10**6, train_data__num_workers=1)
    (tmp_path / 'run.py').write_text(dump_config(config))
    window, terminal = pty.openpty()
    # The first terminal that the leader of a session opens becomes its controlling one.
    shell = f'exec "$@" <> {os.ttyname(terminal)} >&0 2>&0'
    command = ['bash', '-c', shell, 'imoe', sys.executable, '-m', 'imoe.cli', 'train', tmp_path / 'run.py']
    with subprocess.Popen(command, start_new_session=True, cwd=Path(__file__).parents[2]) as process:
        try:
            shown = b''
            while b'train iter' not in shown:
                assert select.select([window], [], [], 600)[0], shown
                shown += os.read(window, 4096)
            os.close(window)
            assert process.wait(600) == 128 + signal.SIGHUP
        finally:
            os.close(terminal)
            process.kill()
    log = (tmp_path / 'run/train.log').read_text()
    assert f'Stopped after iteration {Checkpoint(tmp_path / "run").iteration}: SIGHUP' in log
    assert 'ERROR' not in log


def train_through_an_outage(config, rank, validation, kind):
    """From iteration 4 on, ``rank`` can read no training data, or no validation data. Returns the error."""
    runner, read = build_runner(config), ToyData.__getitem__

    def read_or_fail(dataset, index):
        if runner.rank == rank and runner.iter == 4 and runner.model.training != validation:
            raise kind('The store is down.')
        return read(dataset, index)

    with pytest.MonkeyPatch.context() as patch, pytest.raises((kind, RunError)) as raised:
        patch.setattr(ToyData, '__getitem__', read_or_fail)
        runner.train()
    return str(raised.value)


def compare_with_an_unbroken_run(folder, make_config, rank, validation, kind=RunError):
    config = make_config(folder / 'broken')
    assert train_through_an_outage(config, rank, validation, kind).endswith('The store is down.')
    assert Checkpoint(folder / 'broken').iteration == 4
    build_runner(config, True).train()
    build_runner(make_config(folder / 'whole')).train()
    assert_same_run(folder / 'broken', folder / 'whole')


@pytest.mark.parametrize(('length', 'kind'), [(4, RunError), (7, OSError)])
def test_an_update_whose_evaluation_fails_is_saved_and_evaluated_on_resuming(tmp_path, length, kind):
    changes = everything(total_iters=length)
    compare_with_an_unbroken_run(tmp_path, lambda work_dir: toy_config(work_dir, **changes), 0, True, kind)


def test_an_outage_at_the_start_of_an_epoch_saves(tmp_path):
    changes = dict(total_epochs=2, train_data__dataset__size=16, checkpoint_config__epoch_period=5)
    compare_with_an_unbroken_run(tmp_path, lambda work_dir: toy_config(work_dir, **changes), 0, False)
    assert checkpoints(tmp_path / 'broken') == {'best', 'iter_4', 'iter_8'}


def outages_on_the_second_rank(folder):
    def make_config(work_dir):
        return tasks_config(work_dir, total_iters=6, eval_iter_period=2, log_level='ERROR')

    compare_with_an_unbroken_run(folder / 'training', make_config, 1, False)
    compare_with_an_unbroken_run(folder / 'validation', make_config, 1, True)
    compare_with_an_unbroken_run(folder / 'own error', make_config, 1, True, OSError)


@pytest.mark.slow
def test_an_outage_on_one_of_two_ranks_saves(tmp_path):
    on_ranks(2, outages_on_the_second_rank, tmp_path)
