"""Run train or test on several processes, through torchrun. NNODES, NODE_RANK, MASTER_ADDR, PORT and
MAX_RESTARTS come from the environment."""

import argparse
import logging
import os
import socket
import tempfile

from imoe.cli.ranks import LAUNCHER, REPORTED
from imoe.errors import RunError, UserError
from imoe.limits import MOST_PROCESSES, MOST_RANKS
from imoe.logs import logger

_RENDEZVOUS_SECONDS = 1800  # The machines wait for each other as long as their ranks do when they start.
_GRACE_SECONDS = 1800  # For the last update, the save and its upload.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('command', choices=['train', 'test'])
    parser.add_argument('nproc', type=int, metavar='NPROC', help='processes on this machine')
    parser.add_argument(
        'arguments', nargs=argparse.REMAINDER, metavar='...', help="the command's, from CONFIG on"
    )


def run(args: argparse.Namespace) -> int:
    options = _torchrun_options(args.nproc)
    grace_seconds = _number('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', _GRACE_SECONDS)
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from imoe.cli.supervision import LEFT_TO_TORCHRUN, supervising

    options += [f'--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}', f'--signals-to-handle={LEFT_TO_TORCHRUN}']
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    os.environ.setdefault('OMP_NUM_THREADS', str(max(1, cores // args.nproc)))
    if 'LOGLEVEL' not in os.environ:  # The ranks say what went wrong, and in fewer words.
        for name in logging.root.manager.loggerDict:
            if name.startswith(('torch.distributed.elastic', 'torch.distributed.launcher')):
                logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ[LAUNCHER] = str(os.getpid())
    with (
        tempfile.TemporaryDirectory(prefix='imoe-launch-') as os.environ[REPORTED],
        supervising(grace_seconds),
    ):
        try:
            torchrun.run(torchrun.parse_args([*options, '-m', 'imoe.cli', args.command, *args.arguments]))
        except SignalException as error:
            return 128 + error.sigval
        except ChildFailedError as error:
            return _status({rank: failure.exitcode for rank, failure in error.failures.items()})
        except RunError:
            raise
        except RuntimeError as error:
            if 'EADDRINUSE' in str(error):
                raise UserError(
                    'PORT: another program, perhaps an earlier job, listens there. Set another.'
                ) from None
            raise RunError(f'Cannot bring the machines together (MASTER_ADDR, PORT): {error}') from error
    return 0


def _torchrun_options(nproc: int) -> list[str]:
    nodes, node_rank = _number('NNODES', 1, least=1), _number('NODE_RANK', 0)
    if nproc < 1 or node_rank >= nodes:
        raise UserError(
            f'NPROC must be 1 or more, and NODE_RANK below NNODES: found {nproc}, {node_rank}, {nodes}.'
        )
    if nproc > MOST_PROCESSES:
        raise UserError(f'NPROC: found {nproc:,}, expected at most {MOST_PROCESSES:,}.')
    if nodes * nproc > MOST_RANKS:
        raise UserError(f'NNODES: found {nodes:,}, which makes more than {MOST_RANKS:,} ranks.')
    if nodes > 1 and node_rank and not os.environ.get('MASTER_ADDR'):
        logger.warning('MASTER_ADDR is not set, so node 0 is sought on this machine.')
    port = _number('PORT', 29500 if nodes > 1 else 0)
    if port > 65535 or (nodes > 1 and not port):
        raise UserError(f'PORT: found {port}, expected 1 to 65535.')
    options = {
        'nnodes': nodes,
        'node-rank': node_rank,
        'nproc-per-node': nproc,
        'master-addr': os.environ.get('MASTER_ADDR') or '127.0.0.1',
        'master-port': port or _free_port(),
        'max-restarts': _number('MAX_RESTARTS', 0),
    }
    return [f'--{name}={value}' for name, value in options.items()]


def _number(name: str, default: int, least: int = 0) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise UserError(f'{name}: found {text!r}, expected an integer of {least} or more.')
    return int(text)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def _status(codes: dict[int, int]) -> int:
    """One status for the job. torchrun ends the other ranks with SIGTERM, so that one is no cause."""
    for rank, code in codes.items():
        if code < 0 and code != -15 and 2 not in codes.values():
            raise RunError(
                f'Rank {rank} was killed by signal {-code}. --resume continues from the last checkpoint.'
            )
    return next((code for code in (2, 1) if code in codes.values()), max(*codes.values(), 1))
