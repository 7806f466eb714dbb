"""How long ``imoe launch`` waits, and what becomes of the ranks when it is signalled or killed."""

import os
import re
import signal
import subprocess
import sys

import pytest
from torch.distributed import run as torchrun
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from imoe.cli import main
from imoe.cli.supervision import supervising
from imoe.errors import RunError
from tests.parallel.runs import free_port


def test_a_failed_rendezvous_of_torchrun_is_tried_again(monkeypatch, capsys):
    def give_up(rendezvous):
        raise RuntimeError('no store')

    monkeypatch.setattr(os, 'environ', dict(os.environ, LOGLEVEL='ERROR', MAX_RESTARTS='1'))
    monkeypatch.setattr(StaticTCPRendezvous, 'next_rendezvous', give_up)
    assert main(['launch', 'train', '1', 'run.py']) == 1
    errors = capsys.readouterr().err
    assert 'no store. Restart 1 of 1.' in errors and 'error: Cannot bring the machines together' in errors


@pytest.mark.slow
def test_only_sigterm_sets_the_ranks_a_deadline(monkeypatch):
    """The rank is a shell with handlers of its own, which signals its launcher."""

    def launch(name, handler):
        pause = 'for i in {1..600}; do sleep 0.1; done; false'
        script = f"trap '{handler}' {name}; sleep 1; kill -s {name} $PPID; {pause}"
        options = [f'--master-port={free_port()}', '--signals-to-handle=SIGQUIT', '--no-python']
        with supervising(grace_seconds=0):
            torchrun.run(torchrun.parse_args([*options, 'bash', '-c', script]))

    monkeypatch.setattr(os, 'environ', dict(os.environ))
    before = signal.getsignal(signal.SIGQUIT)
    try:
        launch('USR1', 'sleep 0.5; exit 0')
        with pytest.raises(RunError, match='had not stopped after 0 s'):
            launch('TERM', ':')
    finally:
        signal.signal(signal.SIGQUIT, before)


@pytest.mark.slow
def test_the_ranks_of_a_killed_launcher_save_and_stop(quickstart, tiny, tmp_path):
    options = [quickstart, '--work-dir', tmp_path, *tiny, 'total_iters=3000', 'eval_iter_period=None']
    with subprocess.Popen(
        [sys.executable, '-m', 'imoe.cli', 'launch', 'train', '2', *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {'OMP_NUM_THREADS': '1'},
    ) as launcher:
        assert any(line.startswith('train iter') for line in launcher.stdout)
        launcher.kill()
        output = launcher.stdout.read()  # It ends when the last rank has.
    stopped = re.search(r'Stopped after iteration (\d+): SIGTERM', output)
    assert stopped and 'Traceback' not in output, output
    assert (tmp_path / f'checkpoints/iter_{stopped[1]}').is_dir()
    assert not (tmp_path / '.lock').exists()
