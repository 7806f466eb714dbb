"""Write a launch as a script for sbatch."""

import argparse
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from imoe.cli import test, train
from imoe.cli.job import Job, read_number
from imoe.cli.options import naming_origins, read_config
from imoe.errors import UserError

_LONGEST_WARNING = 65535  # The seconds that sbatch's --signal takes.
# The script keeps those that are set, so that it runs the same job from any shell.
_VARIABLES = (
    'MAX_RESTARTS',
    'MAX_REQUEUES',
    'PORT',
    'SRUN_ARGS',
    'OMP_NUM_THREADS',
    'TORCH_ELASTIC_SHUTDOWN_TIMEOUT',
    'GLOO_SOCKET_IFNAME',
    'NCCL_SOCKET_IFNAME',
    'PYTHONPATH',
    'IMOE_OPS',
    'IMOE_CACHE_DIR',
)


def batch_script(job: Job, command: str, arguments: list[str]) -> str:
    """Only numbers go into the #SBATCH lines, which sbatch reads by other rules than the shell's."""
    cpus = job.nproc * read_number('CPUS_PER_GPU', 5, least=1)
    save_seconds = read_number('SAVE_SECONDS', 300)
    if save_seconds > _LONGEST_WARNING:
        raise UserError(f'SAVE_SECONDS: found {save_seconds}, expected at most {_LONGEST_WARNING}.')
    read_number('MAX_REQUEUES', 0)
    _check_command(command, arguments, job.nodes * job.nproc)
    launch = [sys.executable, '-m', 'imoe.cli', 'launch', command, str(job.nproc), *arguments]
    lines = [
        '#!/usr/bin/env bash',
        f'#SBATCH --nodes={job.nodes}',
        '#SBATCH --ntasks-per-node=1',
        f'#SBATCH --gres=gpu:{job.nproc}',
        f'#SBATCH --cpus-per-task={cpus}',
        f'#SBATCH --signal=USR1@{save_seconds}',
        '#SBATCH --requeue',
        '#SBATCH --open-mode=append',
        '# Written by `imoe launch --slurm`. Submit it as: sbatch --partition=NAME --time=LIMIT FILE',
        'set -euo pipefail',
        'export NNODES=${SLURM_JOB_NUM_NODES:?is not set. Submit this script with sbatch.}',
        f'cd {shlex.quote(os.getcwd())}',
        *(f'export {name}={shlex.quote(os.environ[name])}' for name in _VARIABLES if os.environ.get(name)),
        'request=(--nodes="$NNODES" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")',
        f'launch=({shlex.join(launch)})',
        '',
        Path(__file__).with_suffix('.sh').read_text(),
    ]
    return '\n'.join(lines)


def _check_command(command: str, arguments: list[str], world_size: int) -> None:
    """Find a wrong flag or config now, and not after hours in the queue."""
    from imoe.arguments import construct
    from imoe.ops.backends import fixed_backend
    from imoe.parallel.layout import Layout

    fixed_backend()
    parser = argparse.ArgumentParser(f'imoe {command}', allow_abbrev=False)
    (train if command == 'train' else test).add_arguments(parser)
    with redirect_stdout(sys.stderr):  # Whatever a config prints must not end up in the script.
        config, foreign = read_config(parser.parse_args(arguments), world_size)
    if command == 'train' or world_size > 1:  # One process may evaluate a model that trains in any layout.
        with naming_origins(foreign):
            construct(Layout, config.get('parallel') or {}, 'parallel').check_world(world_size)
