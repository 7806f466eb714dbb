"""Chooses the kernels for a device: the fastest backend that loads and agrees with the reference kernels."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from imoe import storage
from imoe.errors import UserError
from imoe.ops import build, reference
from imoe.ops.selfcheck import compare_with_reference, with_grouped_mm
from imoe.ops.staged import Staged

REFERENCE = Staged(reference)
_CANDIDATES = {'cpu': ('cpu', 'torch'), 'cuda': ('triton', 'cuda', 'torch')}  # The fastest first.
_NAMES = ('auto', 'triton', 'cuda', 'cpu', 'torch')
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)

_lock = threading.Lock()
# By type of device and backend: the kernels, or why they cannot be used.
_loaded: dict[tuple[str, str], Any] = {}
_failures: dict[tuple[str, str], str] = {}
_held: dict[str, str] = {}  # By type of device, the backend that the present run keeps to.


def backend(device: torch.device | str) -> str:
    """The backend that ops on ``device`` use: ``'triton'``, ``'cuda'``, ``'cpu'`` or ``'torch'``.

    The first call for a type of device loads the kernels, and builds them unless they are cached.
    """
    device = torch.device(device)
    if device.type in _held:
        return _held[device.type]
    fixed = fixed_backend()
    if fixed in candidates(device):
        if reason := failure(device, fixed):
            raise UserError(f'IMOE_OPS={fixed} is set, but that backend cannot be used, because {reason}')
        return fixed
    for name in candidates(device):
        is_new = (device.type, name) not in _failures
        if not (reason := failure(device, name)):
            return name
        if is_new:
            message = f'imoe uses slower kernels than those of its {name} backend, because {reason}'
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return 'torch'


def fallback_reason() -> str | None:
    """Why the fastest backend is not in use on the devices used so far, or None if it is."""
    if fixed_backend() in ('cuda', 'torch'):
        return f'IMOE_OPS={fixed_backend()} is set'
    return '; '.join(_failures.values()) or None


def kernels_for(tensor: Tensor) -> Any:
    """An object with the kernels of ``reference``, and the ``ffn`` and ``ffn_backward`` of ``Staged``."""
    if tensor.dtype not in _NATIVE_DTYPES:
        return REFERENCE
    device = tensor.device
    return _loaded.get((device.type, backend(device)), REFERENCE)


def is_eager() -> bool:
    """Whether nothing traces or transforms the present call."""
    return not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active()


def fits_cpu_kernels(*tensors: Tensor) -> bool:
    """Whether the C++ kernels are in use, and can be called directly on these: plain fp32 CPU tensors."""
    is_plain = is_eager() and all(
        type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype == torch.float32 for x in tensors
    )
    return is_plain and kernels_for(tensors[0]) is torch.ops.imoe_cpu


def candidates(device: torch.device) -> tuple[str, ...]:
    """The backends that exist for this type of device, the fastest first."""
    return _CANDIDATES.get(device.type, ('torch',))


def fixed_backend() -> str | None:
    """What the environment variable ``IMOE_OPS`` asks for."""
    name = os.environ.get('IMOE_OPS') or 'auto'
    if name not in _NAMES:
        raise UserError(f'the environment variable IMOE_OPS must be one of {", ".join(_NAMES)}, not {name!r}')
    return None if name == 'auto' else name


def failure(device: torch.device, name: str) -> str | None:
    """Loads a backend, once. Returns why it cannot be used, or None if it can."""
    key = device.type, name
    if key not in _loaded:
        with _lock:
            if key not in _loaded and key not in _failures:
                try:
                    _loaded[key] = _load(device, name)
                except Exception as error:  # Compilers and drivers raise errors of many types.
                    _failures[key] = str(error) or repr(error)
    return _failures.get(key)


@contextmanager
def holding(device: torch.device, name: str) -> Iterator[None]:
    """Keeps to a backend that has been loaded, whatever ``backend`` would choose."""
    before = dict(_held)
    _held[device.type] = name
    try:
        yield
    finally:
        _held.clear()
        _held.update(before)


def _load(device: torch.device, name: str) -> Any:
    is_nvidia = device.type == 'cuda' and torch.version.cuda and torch.cuda.is_available()
    if name == 'torch':
        with suppress(RuntimeError):  # It is the last resort, so a failed check costs only the grouped GEMMs.
            return with_grouped_mm(reference, device) if is_nvidia else REFERENCE
        return REFERENCE
    if name == 'cpu':
        _load_library('cpu')
        return torch.ops.imoe_cpu
    if not is_nvidia:
        raise RuntimeError('torch finds no NVIDIA device')
    if name == 'cuda':
        _load_library('cuda')
        return with_grouped_mm(torch.ops.imoe_cuda, device)
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError('Triton needs a GPU of compute capability 8.0 or more')
    from imoe.ops import triton_kernels

    compare_with_reference(triton_kernels, device)
    return triton_kernels


def _load_library(kind: str) -> None:
    # Otherwise `imoe cache clear` could delete the library, even while it is being built.
    storage.mark_in_use(build.cache_dir() / build.library_name(kind))
    library = build.find_or_build(kind)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise OSError(
            f'{library} does not load ({error.__cause__ or error}); delete it to rebuild'
        ) from error
