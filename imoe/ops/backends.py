"""Chooses the kernels for a device."""

from typing import Any

import torch

from imoe.ops import twin
from imoe.ops.staged import Staged


def backend(device: torch.device | str) -> str:
    return 'torch'


def fallback_reason() -> str | None:
    return 'the native op is not built'


def kernels_for(tensor: torch.Tensor) -> Any:
    return Staged(twin)
