"""The device and the processes that a config asks for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from imoe.builder.precision import allowing_tf32
from imoe.builder.settings import RunSettings
from imoe.errors import ConfigError
from imoe.logs import log_to_console
from imoe.ops.backends import fixed_backend
from imoe.parallel import World
from imoe.parallel.joining import joining, launched_ranks
from imoe.parallel.layout import Layout


@contextmanager
def joining_world(settings: RunSettings, training: bool = True) -> Iterator[World]:
    """Join the launched ranks. One process may evaluate a model that trains in any layout."""
    size = launched_ranks()
    layout = settings.layout if training or size > 1 else Layout()
    layout.check_world(size)
    fixed_backend()  # A misspelt IMOE_OPS is refused before the data is prepared, which can take hours.
    if size > 1 and ':' in settings.model_device:
        raise ConfigError(
            'model_device', f"found {settings.model_device!r}, but each rank needs its own. Use 'cuda'."
        )
    device = choose_device(settings.model_device, int(os.environ.get('LOCAL_RANK', 0)))
    backend = settings.dist.backend or ('nccl' if device.type == 'cuda' else 'gloo')
    if size > 1 and backend == 'nccl' and device.type != 'cuda':
        raise ConfigError(
            'dist_params.backend', "found 'nccl', which needs CUDA devices. Use 'gloo' or None."
        )
    torch.backends.cudnn.benchmark = settings.CUDNN_BENCHMARK and training
    with joining(layout, device, backend, settings.dist.timeout) as world, allowing_tf32(settings.tf32):
        log_to_console(settings.log_level if world.rank == 0 else 'ERROR')
        yield world


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == 'auto':
        name = 'cuda' if torch.cuda.is_available() else 'cpu'
    kind, colon, index = name.partition(':')
    if kind not in ('cpu', 'cuda') or (colon and not index.isdigit()):
        raise ConfigError(
            'model_device', f"found {name!r}, expected 'auto', 'cpu', 'cuda' or such as 'cuda:1'."
        )
    if kind == 'cpu':
        return torch.device('cpu')
    number, count = int(index or local_rank), torch.cuda.device_count()
    if number >= count:
        advice = 'Start fewer ranks on each machine' if count and local_rank else "Use 'auto' or 'cpu'"
        raise ConfigError(
            'model_device', f'needs cuda:{number}, but torch sees {count} CUDA devices. {advice}.'
        )
    torch.cuda.set_device(number)
    return torch.device('cuda', number)
