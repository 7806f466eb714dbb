"""TF32 matmuls, and warnings for a device that gains nothing from TF32 or mixed precision."""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from imoe.logs import logger

_FIRST_WITH_TF32 = (8, 0)  # Ampere's compute capability.


def warn_without_tf32(device: torch.device) -> None:
    if device.type != 'cuda' or torch.cuda.get_device_capability(device) < _FIRST_WITH_TF32:
        logger.warning(
            f'tf32=True has no effect on {device}: it needs a GPU of compute capability 8.0 or more.'
        )


def warn_if_slow(dtype: torch.dtype | None, device: torch.device) -> None:
    """Most CPUs emulate half precision. Timing one matmul finds that out on any of them."""
    if dtype is None or device.type != 'cpu':
        return
    slowdown = _matmul_seconds(dtype) / _matmul_seconds(torch.float32)
    if slowdown > 1.5:
        off = 'fp16=None' if dtype == torch.float16 else 'bf16=False'
        logger.warning(f'On this CPU {dtype} matmuls are {slowdown:.0f} times slower than fp32. Try {off}.')


def _matmul_seconds(dtype: torch.dtype) -> float:
    matrix = torch.ones(256, 256, dtype=dtype)
    return min(timeit.repeat(lambda: torch.mm(matrix, matrix), number=1, repeat=3))


@contextmanager
def allowing_tf32(wanted: bool) -> Iterator[None]:
    """If it is not wanted, torch's own setting stays, which the user's program may have made."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if not wanted or before == 'tf32':
        yield
        return
    # This sets fp32_precision too. With that alone, torch's older getters raise, and Inductor calls them.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before
