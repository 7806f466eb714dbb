"""Run train or test on several processes, through torchrun. NNODES, NODE_RANK, MASTER_ADDR, PORT and
MAX_RESTARTS come from the environment."""

import argparse
import logging
import os
import secrets
import sys
import tempfile
from contextlib import closing

from imoe.cli.job import Job, read_job
from imoe.cli.network import choose_gloo_interface
from imoe.cli.ranks import LAUNCHER, REPORTED
from imoe.cli.rendezvous import PORT_IN_USE, Attempt, Rendezvous
from imoe.cli.slurm import batch_script
from imoe.errors import RunError, UserError
from imoe.logs import logger
from imoe.signals import LAUNCH

_STORE_SECONDS = 120  # For torchrun's rendezvous, to which all machines come straight from the launchers'.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--slurm',
        action='store_true',
        help='run nothing, and print a script for sbatch that does this launch',
    )
    parser.add_argument('command', choices=['train', 'test'])
    parser.add_argument('nproc', type=int, metavar='NPROC', help='processes on this machine')
    parser.add_argument(
        'arguments', nargs=argparse.REMAINDER, metavar='...', help="the command's, from CONFIG on"
    )


def run(args: argparse.Namespace) -> int:
    job = read_job(args.nproc)
    if args.slurm:
        sys.stdout.buffer.write(os.fsencode(batch_script(job, args.command, args.arguments)))
        return 0
    if job.node_rank and not os.environ.get('MASTER_ADDR'):
        logger.warning('MASTER_ADDR is not set, so node 0 is sought on this machine.')
    address = os.environ.get('MASTER_ADDR') or '127.0.0.1'
    from torch.distributed.elastic.multiprocessing.api import SignalException

    from imoe.cli.supervision import supervising

    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    os.environ.setdefault('OMP_NUM_THREADS', str(max(1, cores // job.nproc)))
    os.environ[LAUNCHER] = str(os.getpid())
    with (
        tempfile.TemporaryDirectory(prefix='imoe-launch-') as os.environ[REPORTED],
        closing(Rendezvous(address, job.port, job.nodes, job.node_rank)) as rendezvous,
        supervising(job.grace_seconds, rendezvous.has_lost_peer),
    ):
        try:
            return _run_attempts(job, rendezvous, [args.command, *args.arguments])
        except SignalException as error:
            return 128 + error.sigval


def _run_attempts(job: Job, rendezvous: Rendezvous, command: list[str]) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    _silence_torchrun()
    attempt = Attempt(restarts=0, launch=secrets.token_hex(8))
    while True:
        attempt = rendezvous.meet(attempt)
        choose_gloo_interface(rendezvous.own_addresses())
        os.environ[LAUNCH] = attempt.launch if job.max_restarts else ''
        options = _torchrun_options(job, attempt, *rendezvous.store)
        try:
            torchrun.run(torchrun.parse_args([*options, '-m', 'imoe.cli', *command]))
            return 0
        except ChildFailedError as error:
            status, cause = _outcome({rank: failure.exitcode for rank, failure in error.failures.items()})
        except RunError:
            raise
        except RuntimeError as error:
            if 'EADDRINUSE' in str(error) and rendezvous.store[1] == job.port:
                raise UserError(PORT_IN_USE) from None
            status, cause = 1, f'Cannot bring the machines together: {error}.'
        if attempt.restarts >= job.max_restarts:
            if cause:
                raise RunError(f'{cause} --resume continues from the last checkpoint.')
            return status
        attempt = attempt._replace(restarts=attempt.restarts + 1)
        logger.warning(f'{cause or "A rank has failed."} Restart {attempt.restarts} of {job.max_restarts}.')


def _silence_torchrun() -> None:
    """The ranks say what went wrong, and in fewer words."""
    if 'LOGLEVEL' not in os.environ:
        for name in logging.root.manager.loggerDict:
            if name.startswith(('torch.distributed.elastic', 'torch.distributed.launcher')):
                logging.getLogger(name).setLevel(logging.CRITICAL)


def _torchrun_options(job: Job, attempt: Attempt, address: str, port: int) -> list[str]:
    options = {
        'nnodes': job.nodes,
        'node-rank': job.node_rank,
        'nproc-per-node': job.nproc,
        'master-addr': f'[{address}]' if ':' in address else address,
        'master-port': port,
        'max-restarts': 0,
        'rdzv-id': f'{attempt.launch}-{attempt.restarts}',
        'rdzv-conf': f'timeout={_STORE_SECONDS}',
        'signals-to-handle': 'SIGQUIT',  # `supervising` passes the others on to the ranks.
    }
    return [f'--{name}={value}' for name, value in options.items()]


def _outcome(codes: dict[int, int]) -> tuple[int, str | None]:
    """One status for the job, and its cause if no rank could say it.

    torchrun ends the other ranks with SIGTERM, so that one is no cause.
    """
    for rank, code in codes.items():
        if code < 0 and code != -15 and 2 not in codes.values():
            return 1, f'Rank {rank} was killed by signal {-code}.'
    return next((code for code in (2, 1) if code in codes.values()), max(*codes.values(), 1)), None
