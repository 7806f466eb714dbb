"""The device and the processes that a config asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from imoe.config.settings import Settings
from imoe.errors import ConfigError
from imoe.parallel import World


@contextmanager
def joining_world(settings: Settings) -> Iterator[World]:
    torch.backends.cudnn.benchmark = settings.CUDNN_BENCHMARK
    yield World(device=choose_device(settings.model_device))


def choose_device(name: str) -> torch.device:
    if name == 'auto':
        name = 'cuda' if torch.cuda.is_available() else 'cpu'
    kind, colon, index = name.partition(':')
    if kind not in ('cpu', 'cuda') or (colon and not index.isdigit()):
        raise ConfigError(
            'model_device', f"found {name!r}, expected 'auto', 'cpu', 'cuda' or such as 'cuda:1'."
        )
    if kind == 'cpu':
        return torch.device('cpu')
    number, count = int(index or 0), torch.cuda.device_count()
    if number >= count:
        raise ConfigError('model_device', f"found {name!r}, but torch sees {count} CUDA devices. Use 'auto'.")
    torch.cuda.set_device(number)
    return torch.device('cuda', number)
