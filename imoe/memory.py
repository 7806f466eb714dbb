"""How much memory a process can have, and what it says when that is not enough."""

import errno
import math
import re
import resource
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from imoe.errors import ConfigError

_PROC = Path('/proc')
_CGROUPS = Path('/sys/fs/cgroup')

# Only CUDA's caching allocator has an exception of its own. The others raise a plain RuntimeError.
_FAILED_ALLOCATION = re.compile(
    "can't allocate memory|Cannot allocate memory|not enough memory|std::bad_alloc|Insufficient memory"
    '|CUDA error: out of memory|_STATUS_ALLOC_FAILED|</torch_.*No space left'
    "|size calculation overflowed|argument 'size'.*Overflow when unpacking"
)

ADVICE_FOR_UPDATES = 'Choose a smaller model or batch_size, or shard the model with parallel.fsdp=True.'


class OutOfMemory(ConfigError, torch.OutOfMemoryError, MemoryError):
    """What a config key asks for does not fit. Code that catches torch's or Python's error catches it too."""


class Capacity(NamedTuple):
    """The most bytes that a process could ever hold on a device, and what sets that bound."""

    size: float
    source: str


def capacity(device: torch.device) -> Capacity:
    """What other programs use is not subtracted, so whatever needs more is certain to fail."""
    if device.type == 'cuda':
        return Capacity(torch.cuda.get_device_properties(device).total_memory, 'the GPU has')
    memory, swap = _machine_memory()
    bounds = [
        Capacity(memory + swap, 'this machine has'),
        Capacity(_cgroup_limit() + swap, "this job's cgroup allows"),
    ]
    for kind, flag in (resource.RLIMIT_AS, '-v'), (resource.RLIMIT_DATA, '-d'):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            bounds.append(Capacity(limit, f'ulimit {flag} allows'))
    return min(bounds)


def require_memory(size: int, device: torch.device, key: str, what: str, advice: str) -> None:
    """Raise ``OutOfMemory`` if ``what``, which takes ``size`` bytes, cannot fit on ``device``."""
    most = capacity(device)
    if size > most.size:
        raise OutOfMemory(
            key,
            f'{what} need at least {_gibibytes(size)}, and {most.source} {_gibibytes(most.size)}. {advice}',
        )


def is_failed_allocation(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return bool(_FAILED_ALLOCATION.search(str(error)))


@contextmanager
def explaining_memory(key: str, when: str, advice: str) -> Iterator[None]:
    """Report an allocation that fails inside as ``OutOfMemory`` under ``key``."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ConfigError) or not is_failed_allocation(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the memory that a last save needs.
        reason = str(error).partition('\n')[0] or type(error).__name__
        raise OutOfMemory(key, f'ran out of memory {when}. {advice}\n{reason:.400}') from error


def _gibibytes(size: float) -> str:
    return f'{size / 2**30:,.1f} GiB'


def _machine_memory() -> tuple[float, float]:
    """The bytes of RAM and of swap. Other systems than Linux grow their swap as needed, so have no bound."""
    text = _read(_PROC / 'meminfo')
    sizes = {name: int(kibibytes) * 1024 for name, kibibytes in re.findall(r'(\w+):\s+(\d+) kB', text)}
    return sizes.get('MemTotal', math.inf), sizes.get('SwapTotal', 0)


def _cgroup_limit() -> float:
    """The lowest limit on this process's cgroup and those above it, as Slurm and containers set them."""
    limits = [math.inf]
    for line in _read(_PROC / 'self/cgroup').splitlines():
        _, controllers, name = line.split(':', 2)
        if not controllers:
            root, file = _CGROUPS, 'memory.max'
        elif 'memory' in controllers.split(','):  # Version 1 has a tree for each controller.
            root, file = _CGROUPS / controllers, 'memory.limit_in_bytes'
        else:
            continue
        group = Path(name.lstrip('/'))
        for folder in (group, *group.parents):
            text = _read(root / folder / file).strip()
            if text.isdigit():
                limits.append(int(text))
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors='replace')
    except OSError:
        return ''
