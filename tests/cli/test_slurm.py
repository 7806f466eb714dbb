"""The script of ``imoe launch --slurm``, run by bash with stand-ins for srun and scontrol."""

import os
import random
import signal
import subprocess
import sys

import pytest

from imoe.cli import main
from tests.parallel.test_launching import with_stand_ins

# It runs the task of node 1, and the task's Python says what it was given.
SRUN = 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=1 SLURM_JOB_NODELIST=nodes "$@"'
PYTHON = """printf '%s\\0' "$PWD" "$NNODES $NODE_RANK $MASTER_ADDR $PORT" "${GLOO_SOCKET_IFNAME:-}" "$@"
    exit ${STATUS:-0}"""
IN_A_JOB = dict(SLURM_JOB_ID='7', SLURM_JOB_NUM_NODES='3', SLURM_CPUS_PER_TASK='4')


@pytest.fixture
def write(tmp_path, monkeypatch, capfdbinary):
    """Gives the script for these words after ``--slurm``."""

    def write(*words):
        with monkeypatch.context() as patch:
            patch.setattr(sys, 'executable', str(tmp_path / 'python'))
            assert main(['launch', '--slurm', *map(str, words)]) == 0
        return capfdbinary.readouterr().out

    return write


@pytest.fixture
def submit(tmp_path):
    path = with_stand_ins(tmp_path, srun=SRUN, scontrol='echo first; echo second', python=PYTHON)

    def submit(script, **environment):
        (tmp_path / 'job.sh').write_bytes(script)
        environment = dict(environment, PATH=path)
        return subprocess.run(['bash', tmp_path / 'job.sh'], env=environment, cwd='/', capture_output=True)

    return submit


def test_the_script_asks_for_the_job_and_starts_a_launcher_on_each_node(
    write, submit, quickstart, tmp_path, monkeypatch
):
    for name, value in dict(NNODES='4', CPUS_PER_GPU='3', SAVE_SECONDS='90', SRUN_ARGS='--label').items():
        monkeypatch.setenv(name, value)
    script = write('train', 2, quickstart, '--seed', 4)
    asked = {line.split()[1] for line in script.decode().splitlines() if line.startswith('#SBATCH')}
    assert asked >= {'--nodes=4', '--gres=gpu:2', '--cpus-per-task=6', '--signal=USR1@90', '--requeue'}

    _, place, _, *words = submit(script, **IN_A_JOB).stdout.decode().split('\0')[:-1]
    assert place == '3 1 first 20007'  # The options of sbatch's command line win.
    assert words == ['-m', 'imoe.cli', 'launch', 'train', '2', str(quickstart), '--seed', '4']
    options = (tmp_path / 'srun.txt').read_text().split()
    assert {'--nodes=3', '--cpus-per-task=4', '--label'} <= set(options)

    assert submit(script, **IN_A_JOB, STATUS='1').returncode == 1
    assert 'requeue' not in (tmp_path / 'scontrol.txt').read_text()
    submit(script, **IN_A_JOB, STATUS=str(128 + signal.SIGUSR1))
    assert 'requeue 7' in (tmp_path / 'scontrol.txt').read_text()
    assert b'Submit this script with sbatch' in submit(script).stderr


def test_the_users_text_stays_text(write, submit, quickstart, tmp_path, monkeypatch):
    pieces = [
        *'\'"\\ \t\n*?#;&|<>(){}~!é猫',
        '$HOME',
        '$(echo x)',
        '`echo x`',
        '\n#SBATCH --nodes=9',
        '\udcff',
    ]
    draw = random.Random(0)
    for index in range(8):
        folder, value, word = (f'{index}' + ''.join(draw.choices(pieces, k=12)) for _ in range(3))
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setenv('GLOO_SOCKET_IFNAME', value)
        script = write('test', 1, quickstart, word)
        found = os.fsdecode(submit(script, **IN_A_JOB).stdout).split('\0')[:-1]
        assert (found[0], found[2], found[-1]) == (os.getcwd(), value, word)
        assert b'--nodes=9' not in script.partition(b'\nset -euo')[0]  # sbatch reads no further.


def test_the_script_keeps_the_backend_and_the_cache(write, quickstart, monkeypatch):
    monkeypatch.setenv('IMOE_OPS', 'torch')
    monkeypatch.setenv('IMOE_CACHE_DIR', '/shared/cache')
    lines = write('train', 1, quickstart).decode().splitlines()
    assert {'export IMOE_OPS=torch', 'export IMOE_CACHE_DIR=/shared/cache'} <= set(lines)


def test_what_a_config_prints_stays_out_of_the_script(write, tmp_path):
    (tmp_path / 'loud.py').write_text("print('hello')\nmodel = dict(type='MoELM')\n")
    assert write('train', 1, tmp_path / 'loud.py').startswith(b'#!')


@pytest.mark.parametrize(
    ('variables', 'option', 'message'),
    [
        (dict(SAVE_SECONDS='5m'), 'seed=1', 'SAVE_SECONDS'),
        (dict(SAVE_SECONDS='70000'), 'seed=1', 'at most 65535'),
        (dict(MAX_REQUEUES='-1'), 'seed=1', 'MAX_REQUEUES'),
        (dict(CPUS_PER_GPU='0'), 'seed=1', 'CPUS_PER_GPU'),
        (dict(IMOE_OPS='troch'), 'seed=1', 'IMOE_OPS'),
        ({}, 'sead=1', 'sead'),
        ({}, 'parallel.expert=16', 'needs a multiple of 16 ranks'),
        ({}, 'parallel.hybrid_shard=2', 'needs fsdp=True'),
    ],
)
def test_a_mistake_is_found_before_the_queue(quickstart, monkeypatch, capsys, variables, option, message):
    monkeypatch.setattr(os, 'environ', os.environ | variables)
    assert main(['launch', '--slurm', 'train', '8', str(quickstart), '--cfg-options', option]) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out
