"""What the environment says about a launch."""

import os
from dataclasses import dataclass

from imoe.errors import UserError
from imoe.limits import MOST_PROCESSES, MOST_RANKS

_GRACE_SECONDS = 1800  # For the last update, the save and its upload.


@dataclass(frozen=True)
class Job:
    """The machines and processes of a launch, and this machine's place among them.

    Attributes:
        port: Node 0's, or 0 for any free one.
        grace_seconds: How long the ranks may take to stop.
    """

    nproc: int
    nodes: int
    node_rank: int
    port: int
    max_restarts: int
    grace_seconds: int


def read_job(nproc: int) -> Job:
    nodes, node_rank = read_number('NNODES', 1, least=1), read_number('NODE_RANK', 0)
    if nproc < 1 or node_rank >= nodes:
        raise UserError(
            f'NPROC must be 1 or more, and NODE_RANK below NNODES: found {nproc}, {node_rank}, {nodes}.'
        )
    if nproc > MOST_PROCESSES:
        raise UserError(f'NPROC: found {nproc:,}, expected at most {MOST_PROCESSES:,}.')
    if nodes * nproc > MOST_RANKS:
        raise UserError(f'NNODES: found {nodes:,}, which makes more than {MOST_RANKS:,} ranks.')
    port = read_number('PORT', 29500 if nodes > 1 else 0)
    if port > 65535 or (nodes > 1 and not port):
        raise UserError(f'PORT: found {port}, expected 1 to 65535.')
    grace_seconds = read_number('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', _GRACE_SECONDS)
    return Job(nproc, nodes, node_rank, port, read_number('MAX_RESTARTS', 0), grace_seconds)


def read_number(name: str, default: int, least: int = 0) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise UserError(f'{name}: found {text!r}, expected an integer of {least} or more.')
    return int(text)
