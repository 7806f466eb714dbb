"""Context parallelism: each rank has a stretch of every sequence."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from imoe.layers import Attention, MoE
from imoe.layers.capacity import Capacity
from imoe.parallel.collectives import all_reduce, all_to_all


def split_sequences(block: nn.Module, group: ProcessGroup) -> None:
    """Make all in ``block`` that looks along a sequence see the whole of it."""
    for module in list(block.modules()):
        if isinstance(module, Attention):
            module.core = UlyssesAttention(module.core, group)
        elif isinstance(module, MoE):
            module.whole_sequence_counts = functools.partial(all_reduce, group=group)  # type: ignore[method-assign]
            module.capacity = _SharedCapacity(module.capacity, group)  # type: ignore[assignment]


class UlyssesAttention(nn.Module):
    """DeepSpeed-Ulysses (Jacobs et al., 2023): for the attention, trade some heads for all positions.

    Any core works unchanged inside, and causal attention costs every rank the same.
    """

    def __init__(self, core: nn.Module, group: ProcessGroup) -> None:
        super().__init__()
        self.core, self._group = core, group

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if k.shape[1] % self._group.size():  # Too few key heads to go round.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        q, k, v = (self._trade(x, cut=1, join=2) for x in (q, k, v))  # [batch, heads, length, head_size]
        return self._trade(self.core(q, k, v, mask), cut=2, join=1)

    def _trade(self, x: Tensor, cut: int, join: int) -> Tensor:
        pieces = all_to_all(x.unflatten(cut, (self._group.size(), -1)).movedim(cut, 0), self._group)
        return pieces.movedim(0, join).flatten(join, join + 1)


class _SharedCapacity:
    """Fills the experts' slots as one rank with the whole sequences would."""

    def __init__(self, capacity: Capacity, group: ProcessGroup) -> None:
        self._capacity, self._group, self.factor = capacity, group, capacity.factor

    def keep(self, ids: Tensor, scores: Tensor, mask: Tensor, num_experts: int, factor: float) -> Tensor:
        whole = self._capacity.keep(
            self._join(ids), self._join(scores), self._join(mask), num_experts, factor
        )
        return whole.chunk(self._group.size(), 1)[self._group.rank()]

    def _join(self, stretch: Tensor) -> Tensor:
        stretch = stretch.contiguous()
        stretches = [torch.empty_like(stretch) for _ in range(self._group.size())]
        dist.all_gather(stretches, stretch, group=self._group)
        return torch.cat(stretches, 1)
