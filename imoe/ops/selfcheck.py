"""Compares the CUDA kernels with the twin on first use, because no test of this project has run on a GPU."""

import warnings
from itertools import product
from typing import Any

import torch
from torch import Tensor

from imoe.ops import twin
from imoe.ops.staged import Staged

# The largest error, as a share of the largest value. That of fp32 leaves room for TF32 products.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def checked_kernels(native: Any, device: torch.device) -> Staged:
    """``native`` with grouped products or, if only those fail, with a loop. Otherwise it raises."""
    kernels = Staged(native, grouped=True)
    try:
        compare_with_twin(kernels, device)
    except RuntimeError as error:
        kernels = Staged(native)
        compare_with_twin(kernels, device)
        message = f'imoe multiplies one expert at a time, because with grouped_mm {error}'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return kernels


def compare_with_twin(kernels: Any, device: torch.device) -> None:
    """Raises RuntimeError if ``kernels`` on ``device`` differ from the twin on the CPU."""
    # A width of 272 takes the 16-byte loads, more than once per lane, and one of 7 the narrow ones.
    cases = product(_TOLERANCES, [(272, 'swiglu'), (7, 'gelu'), (16, 'gelu_tanh')])
    for dtype, (width, activation) in cases:
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autocast('cpu', enabled=False),
        ):
            expected = _run(Staged(twin), torch.device('cpu'), torch.float32, width, activation)
            found = _run(kernels, device, dtype, width, activation)
        for name, want in expected.items():
            limit = _TOLERANCES[dtype] * want.abs().max() if want.is_floating_point() else 0
            if not (found[name].cpu() - want).abs().max() <= limit:
                raise RuntimeError(f'the native {name} differs from the PyTorch one in {dtype}')


def _run(
    kernels: Any, device: torch.device, dtype: torch.dtype, width: int, activation: str
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)  # The user's random state must not move.

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device='cpu').to(device)

    tokens, top_k, experts, projections = 37, 2, 5, 2 if activation == 'swiglu' else 1
    expert_ids = (draw(tokens, top_k) * 100).long() % 3 * 2  # Experts 1 and 3 stay empty.
    grouping = offsets, assignments, slots = kernels.group(expert_ids, experts, draw(tokens, top_k) > -1)
    x, grad, weights = draw(tokens, width).to(dtype), draw(tokens, width).to(dtype), draw(tokens, top_k)
    shapes = (projections, width, width), (width, width), (projections, width), (width,)
    parameters = [(draw(experts, *shape) / width**0.5).to(dtype) for shape in shapes]
    up_weight, down_weight, _, down_bias = parameters

    rows = kernels.gather(x, weights, assignments, slots)
    out, up = kernels.ffn(x, weights, *parameters, *grouping, activation, True)
    gradients = kernels.ffn_backward(
        grad, up, x, weights, up_weight, down_weight, down_bias, *grouping, activation, [True] * 6
    )
    return {
        'grouping': torch.cat([offsets, assignments, slots.flatten()]),
        'gather': rows,
        'combine': kernels.combine(rows, weights, slots),
        'gradient of combine': kernels.dots(rows, grad, slots),
        'feed-forward': out,
        **{f'gradient {index} of the feed-forward': gradient for index, gradient in enumerate(gradients)},
    }
