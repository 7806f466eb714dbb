"""Chooses the kernels for a tensor: native where they can be had, and otherwise the twin."""

import os
import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from imoe import storage
from imoe.errors import UserError
from imoe.ops import build, twin
from imoe.ops.selfcheck import checked_kernels
from imoe.ops.staged import Staged

TWIN = Staged(twin)
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)
_FORCED = 'IMOE_OPS=torch is set'

_lock = threading.Lock()
_loaded: dict[str, Any] = {}
_failures: dict[str, str] = {}


def backend(device: torch.device | str) -> str:
    """The back end that ops on ``device`` use: ``'cpu'``, ``'cuda'``, or ``'torch'`` for the twin.

    The first call for a type of device loads the native kernels, and builds them unless they are cached.
    """
    device = torch.device(device)
    return 'torch' if _kernels_on(device) is TWIN else device.type


def fallback_reason() -> str | None:
    """Why the twin stands in for native kernels on the devices used so far, or None if it does not."""
    return _FORCED if _twin_is_forced() else '; '.join(_failures.values()) or None


def kernels_for(tensor: Tensor) -> Any:
    """An object with ``group``, ``gather``, ``combine``, ``dots``, ``ffn`` and ``ffn_backward``."""
    return _kernels_on(tensor.device) if tensor.dtype in _NATIVE_DTYPES else TWIN


def _twin_is_forced() -> bool:
    choice = os.environ.get('IMOE_OPS') or 'auto'
    if choice not in ('auto', 'torch'):
        raise UserError(f"the environment variable IMOE_OPS must be 'auto' or 'torch', not {choice!r}")
    return choice == 'torch'


def _kernels_on(device: torch.device) -> Any:
    if _twin_is_forced():
        return TWIN
    kind = device.type
    if kind not in _loaded:
        with _lock:
            if kind not in _loaded:
                try:
                    _loaded[kind] = _load(device)
                except (OSError, RuntimeError) as error:
                    _loaded[kind], _failures[kind] = TWIN, str(error)
                    message = f'imoe uses its slower PyTorch expert op on {kind}, because {error}'
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _loaded[kind]


def _load(device: torch.device) -> Any:
    if device.type not in ('cpu', 'cuda'):
        raise RuntimeError(f'there are no native kernels for {device.type}')
    if device.type == 'cuda' and not (torch.version.cuda and torch.cuda.is_available()):
        raise RuntimeError('torch finds no NVIDIA device')
    # Otherwise `imoe cache clear` could delete the library, even while it is being built.
    storage.hold(build.cache_dir() / build.library_name(device.type))
    library = build.find_or_build(device.type)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise OSError(
            f'{library} does not load ({error.__cause__ or error}); delete it to rebuild'
        ) from error
    if device.type == 'cpu':
        return torch.ops.imoe_cpu
    return checked_kernels(torch.ops.imoe_cuda, device)
