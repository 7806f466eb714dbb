"""The ``tf32`` key: fp32 matmuls on a GPU's tensor cores."""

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
