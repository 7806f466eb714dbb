"""A limit on the assignments that one expert accepts (Lepikhin et al., 2020)."""

from dataclasses import dataclass, fields
from typing import Literal

import torch
from torch import Tensor

from imoe.errors import ConfigError


@dataclass(frozen=True)
class Capacity:
    """The settings of dropping. ``MoE`` describes them."""

    capacity_factor: float = 0.0
    eval_capacity_factor: float | None = None
    min_capacity: int = 1
    capacity_scope: Literal['sequence', 'batch'] = 'sequence'
    capacity_order: Literal['position', 'priority'] = 'position'

    def __post_init__(self) -> None:
        if self.capacity_factor or self.eval_capacity_factor:
            return
        for field in fields(self)[2:]:
            if getattr(self, field.name) != field.default:
                raise ConfigError(field.name, 'has no effect without a capacity_factor above 0.')

    def factor(self, training: bool) -> float:
        """The factor in force; 0 drops nothing."""
        if training or self.eval_capacity_factor is None:
            return self.capacity_factor
        return self.eval_capacity_factor

    def keep(self, ids: Tensor, scores: Tensor, mask: Tensor, num_experts: int, factor: float) -> Tensor:
        """Which assignments get a slot. Padding gets none, and adds none.

        Args:
            ids: ``[batch, length, top_k]``, the chosen experts.
            scores: Their scores, of the same shape.
            mask: ``[batch, length]``, False for padding.
            num_experts: How many experts there are.
            factor: What ``factor`` gave.
        """
        real = mask[..., None].expand_as(ids)
        queue = ids.masked_fill(~real, num_experts)  # Padding waits in a queue of its own.
        start = 1 if self.capacity_scope == 'sequence' else 0
        queue, scores, real = (torch.atleast_2d(t.flatten(start)) for t in (queue, scores, real))
        slots = (real.sum(1, keepdim=True).double() / num_experts * factor).floor()
        slots = slots.clamp(min=self.min_capacity)

        index = torch.arange(queue.shape[1], device=ids.device).expand_as(queue)
        by_priority = self.capacity_order == 'priority'
        arrival = scores.argsort(dim=1, descending=True, stable=True) if by_priority else index
        # A stable sort lines up each expert's queue in the order of arrival.
        lined_up, order = queue.gather(1, arrival).sort(dim=1, stable=True)
        place = index - torch.searchsorted(lined_up, lined_up)
        fits = torch.zeros_like(real).scatter(1, arrival.gather(1, order), place < slots)
        return (fits & real).view(ids.shape)
