"""Join the ranks that torchrun has started, and say plainly when one of them is lost."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from imoe.errors import RunError
from imoe.parallel.layout import Layout
from imoe.parallel.meshes import set_timeout
from imoe.parallel.world import World, gloo_groups

_START_TIMEOUT = timedelta(minutes=30)  # Machines can be slow to start, whatever dist_params.timeout is.
_PREPARATION_SECONDS = 86400  # For one rank to download a checkpoint, say, or to tokenize a corpus.
_INTERFACES = (
    'Unless a rank has died, set GLOO_SOCKET_IFNAME on each machine to the network interface that reaches '
    'the others, such as eth0, and with GPUs NCCL_SOCKET_IFNAME too. A job with NCCL also uses gloo.'
)


def launched_ranks() -> int:
    """The size of the world that this process was started in."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get('WORLD_SIZE', 1))


@contextmanager
def joining(layout: Layout, device: torch.device, backend: str, timeout: float) -> Iterator[World]:
    """Be one of the ranks. A process group that the caller has set up is used, and left as it is.

    Until ``finish_start``, the ranks wait very long for each other in the world's gloo group.
    """
    if launched_ranks() == 1:
        yield World(device=device, layout=layout)
        return
    owned = not dist.is_initialized()
    try:
        group = _connect(device, backend)
        everyone: Any = dist.group.WORLD
        gloo_groups[everyone] = group
        set_timeout(group, max(timeout, _PREPARATION_SECONDS))
        if owned:
            set_timeout(everyone, timeout)
        yield World(dist.get_rank(), dist.get_world_size(), device, layout, group, timeout)
    except RuntimeError as error:
        if explanation := _explain(error, timeout):
            raise RunError(
                f'{explanation} The checkpoints are intact; --resume continues the run.'
            ) from error
        raise
    # After an error the groups are left to the end of the process: taking them down could wait for ever.
    if owned:
        with suppress(RuntimeError):  # The work is done, so a rank that has left by now costs nothing.
            dist.barrier(group)
        dist.destroy_process_group()


def finish_start(world: World) -> None:
    """Wait until all ranks are ready. From then on, one that takes longer than the timeout ends the job."""
    if world.size > 1:
        dist.barrier(world.group)
        set_timeout(world.group, world.timeout)


@contextmanager
def pretending(layout: Layout, rank: int, size: int) -> Iterator[World]:
    """Be rank ``rank`` of a world that does not exist, on the meta device."""
    if size == 1:
        yield World(device=torch.device('meta'), layout=layout)
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group('fake', store=FakeStore(), rank=rank, world_size=size)
    try:
        yield World(rank, size, torch.device('meta'), layout)
    finally:
        dist.destroy_process_group()


def _connect(device: torch.device, backend: str) -> dist.ProcessGroup:
    """A gloo group of all ranks, after the default group if there is none yet."""
    try:
        if not dist.is_initialized():
            _initialize(device, backend)
        group = dist.new_group(backend='gloo', timeout=_START_TIMEOUT)
        dist.barrier(group)
    except RuntimeError as error:
        if not _is_from_backend(error):
            raise
        reason = ' '.join(str(error).split('\nException raised from')[0].split())  # Without the C++ stack.
        raise RunError(f'Cannot connect the ranks: {reason}\n{_INTERFACES}') from error
    return group


def _initialize(device: torch.device, backend: str) -> None:
    store, rank, size = next(dist.rendezvous('env://', timeout=_START_TIMEOUT))
    if os.environ.get('TORCHELASTIC_USE_AGENT_STORE') == 'True':
        # That store outlives a restart, and gloo would dial the addresses of the dead ranks.
        attempt = os.environ.get('TORCHELASTIC_RUN_ID'), os.environ.get('TORCHELASTIC_RESTART_COUNT')
        store = dist.PrefixStore(f'attempt {attempt}', store)
    bound = device if backend == 'nccl' else None
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_START_TIMEOUT, device_id=bound
    )


def _is_from_backend(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or bool(re.search('gloo|nccl', str(error), re.IGNORECASE))


def _explain(error: BaseException | None, timeout: float) -> str | None:
    """What a failed collective means, or None for any other error. Pipelines wrap theirs."""
    while error is not None and not isinstance(error, RunError):
        text = str(error)
        if _is_from_backend(error):
            if re.search('timed out|timeout', text, re.IGNORECASE):
                causes = 'it is frozen or slow, or its link is down'
                return f'A rank did not answer within {timeout:g} s (dist_params.timeout): {causes}.'
            if re.search(r'closed|reset|broken pipe|remote process exited', text, re.IGNORECASE):
                return 'Lost contact with another rank, which has probably died.'
        error = error.__cause__
    return None
