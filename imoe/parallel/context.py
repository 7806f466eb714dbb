"""Context parallelism: each rank has a part of every sequence."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from imoe.errors import ConfigError
from imoe.layers import MoE
from imoe.layers.capacity import Capacity
from imoe.layers.plan import ParallelPlan, find_modules
from imoe.parallel.collectives import all_reduce, all_to_all


def split_sequences(model: nn.Module, plan: ParallelPlan, group: ProcessGroup) -> None:
    """Make all that looks along a sequence see the whole of it."""
    cores = {
        core: UlyssesAttention(core.forward, group) for core in find_modules(model, plan.attention_cores)
    }
    for name, module in model.named_modules():
        for child in module.children():
            if child in cores:
                child.forward = cores[child]  # A wrapping module would rename the core's parameters.
                module.register_forward_hook(functools.partial(_require_call, cores[child], name))
        if isinstance(module, MoE):
            module.whole_sequence_counts = functools.partial(all_reduce, group=group)  # type: ignore[method-assign]
            module.capacity = _SharedCapacity(module.capacity, group)  # type: ignore[assignment]


def _require_call(core: 'UlyssesAttention', name: str, *hook_arguments: object) -> None:
    if not core.was_called:
        problem = f'{name} does not call its attention core, so it sees only a part of each sequence.'
        raise ConfigError('parallel.context', problem)


class UlyssesAttention:
    """DeepSpeed-Ulysses (Jacobs et al., 2023): for the attention, trade some heads for all positions.

    Any core works unchanged inside, and causal attention costs every rank the same.
    """

    def __init__(self, core: Callable[..., Tensor], group: ProcessGroup) -> None:
        self._core = core
        self._group = group
        self.was_called = False

    def __call__(self, q: Any = None, k: Any = None, v: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)):
            problem = 'a module in attention_cores must take q, k and v as [batch, heads, length, head_size].'
            raise ConfigError('parallel.context', problem)
        self.was_called = True
        if k.shape[1] % self._group.size():  # Too few key heads to go round.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        q, k, v = (self._all_to_all(x, cut=1, join=2) for x in (q, k, v))
        return self._all_to_all(self._core(q, k, v, *args, **kwargs), cut=2, join=1)

    def _all_to_all(self, x: Tensor, cut: int, join: int) -> Tensor:
        pieces = all_to_all(x.unflatten(cut, (self._group.size(), -1)).movedim(cut, 0), self._group)
        return pieces.movedim(0, join).flatten(join, join + 1)


class _SharedCapacity:
    """Fills the experts' slots as one rank with the whole sequences would."""

    def __init__(self, capacity: Capacity, group: ProcessGroup) -> None:
        self._capacity = capacity
        self._group = group
        self.factor = capacity.factor

    def keep(self, ids: Tensor, scores: Tensor, mask: Tensor, num_experts: int, factor: float) -> Tensor:
        ids, scores, mask = map(self._all_gather, (ids, scores, mask))
        whole = self._capacity.keep(ids, scores, mask, num_experts, factor)
        return whole.chunk(self._group.size(), 1)[self._group.rank()]

    def _all_gather(self, chunk: Tensor) -> Tensor:
        chunk = chunk.contiguous()
        chunks = [torch.empty_like(chunk) for _ in range(self._group.size())]
        dist.all_gather(chunks, chunk, group=self._group)
        return torch.cat(chunks, 1)
