"""Copy each token to any number of rows, and sum those rows again. Each is the other's backward.

``imoe.ops.gather`` and ``combine`` allocate ``top_k`` rows for every token. Under expert parallelism most of
those would be unused, and the host knows the exact number anyway.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.parallel.collectives import LinearOp
from imoe.tensors import widen


class Copies:
    """Row i is a copy of token ``sources[i]``, out of ``num_tokens``."""

    def __init__(self, sources: Tensor, num_tokens: int) -> None:
        self.sources = sources
        in_order, self.rows_by_token = sources.sort(stable=True)
        self.starts = torch.searchsorted(in_order, torch.arange(num_tokens, device=sources.device))

    def gather(self, tokens: Tensor) -> Tensor:
        return LinearOp.apply(tokens, self._gather, self._combine)

    def combine(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows, accumulated in fp32, or zeros if it has none."""
        return LinearOp.apply(rows, self._combine, self._gather)

    def _gather(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.sources)

    def _combine(self, rows: Tensor) -> Tensor:
        # The CPU kernel rounds bf16 ties away from zero, which would bias the sums.
        terms = widen(rows) if rows.is_cpu else rows
        # Unlike index_add_, it uses no atomics, so the result is the same on every run.
        return F.embedding_bag(self.rows_by_token, terms.detach(), self.starts, mode='sum').to(rows.dtype)
