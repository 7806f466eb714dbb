"""Cross-entropy that replaces the logits by their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imoe.ops.reference import IGNORE_INDEX
from imoe.ops.triton_kernels import launching
from imoe.ops.triton_kernels.launching import dense


def cross_entropy(logits: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    rows = dense(logits)
    sizes = dict(WIDTH=logits.shape[1], IGNORED=IGNORE_INDEX, COLUMNS=4096)
    options = dict(num_warps=16, sanitize_overflow=False)  # `debug` would also check every addition.
    launching.launch(_cross_entropy, len(rows), rows, dense(targets), scale, losses, **sizes, **options)
    if scale is not None and rows is not logits:
        logits.copy_(rows)
    return losses


@triton.jit(debug=True)  # Without `debug`, the assertion is left out.
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    scale: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    IGNORED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes a row: a pass for the log-sum-exp, and one, mostly from cache, for the gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    counted, in_range = target != IGNORED, (target >= 0) & (target < WIDTH)
    tl.device_assert(in_range | ~counted, 'every_target_is_in_the_vocabulary')
    target_logit = tl.load(logits + target, in_range, other=0).to(tl.float32)
    largest, total = -3e38, 0.0
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(logits + column, column < WIDTH, other=-float('inf')).to(tl.float32)
        before, largest = largest, tl.maximum(largest, tl.max(values))
        total = total * tl.exp(before - largest) + tl.sum(tl.exp(values - largest))
    tl.store(losses + row, tl.where(counted, largest - target_logit + tl.log(total), 0))
    if scale is not None:
        tl.debug_barrier()  # The target's logit is read before any thread overwrites it.
        factor = tl.where(counted, tl.load(scale), 0)
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            values = tl.load(logits + column, column < WIDTH).to(tl.float32)
            grad = tl.exp(values - largest) * (1 / total) - (column == target.to(tl.int32)).to(tl.float32)
            tl.store(logits + column, grad * factor, column < WIDTH)
