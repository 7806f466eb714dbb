"""How the Triton kernels are launched."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Runs ``kernel`` on the device of its first argument. The tests replace this, to compile or to count."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **options)


def dense(tensor: Tensor | None) -> Any:
    """The kernels take no strides."""
    return None if tensor is None else tensor.contiguous()


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()
