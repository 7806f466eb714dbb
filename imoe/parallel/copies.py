"""Copy each token to any number of rows, and sum those rows again. Each is the other's backward.

``imoe.ops.gather`` and ``combine`` allocate ``top_k`` rows for every token. Under expert parallelism most of
those would be unused, and the host knows the exact number anyway.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.tensors import widen


class Copies:
    """Row i is a copy of token ``sources[i]``, out of ``num_tokens``."""

    def __init__(self, sources: Tensor, num_tokens: int) -> None:
        self.sources = sources
        in_order, self.rows_by_token = sources.sort(stable=True)
        self.starts = torch.searchsorted(in_order, torch.arange(num_tokens, device=sources.device))

    def gather(self, tokens: Tensor) -> Tensor:
        return _GatherOrCombine.apply(tokens, self, True)

    def combine(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows, accumulated in fp32, or zeros if it has none."""
        return _GatherOrCombine.apply(rows, self, False)


class _GatherOrCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, copies: Copies, gathers: bool) -> Tensor:
        ctx.back = (copies, not gathers)
        if gathers:
            return x.index_select(0, copies.sources)
        # The CPU kernel rounds bf16 ties away from zero, which would bias the sums.
        terms = widen(x) if x.is_cpu else x
        # Unlike index_add_, it uses no atomics, so the result is the same on every run.
        return F.embedding_bag(copies.rows_by_token, terms.detach(), copies.starts, mode='sum').to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _GatherOrCombine.apply(gradient, *ctx.back), None, None
