"""The processes of a run, and the small exchanges by which they agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from imoe.parallel.layout import Layout

K = TypeVar('K')
T = TypeVar('T')


@dataclass(frozen=True)
class World:
    """This process among all. The default is one process on the CPU.

    Every method is a collective: all ranks must call it, in the same order.

    Attributes:
        group: A gloo group of all ranks, so that exchanging plain values never waits for a GPU.
        timeout: The seconds that a collective waits for a rank, or 0 for torch's default.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device('cpu'))
    layout: Layout = field(default_factory=Layout)
    group: Any = None
    timeout: float = 0

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, values: Mapping[K, Any]) -> dict[K, Any]:
        """The sums over ranks, key by key. A rank may lack any key."""
        if self.size == 1:
            return dict(values)
        totals: dict[K, Any] = {}
        for part in self.gather(values):
            for key, value in part.items():
                totals[key] = totals[key] + value if key in totals else value
        return totals

    def max(self, value: float) -> float:
        """The greatest of the ranks' values."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.item()

    @property
    def data_ranks(self) -> int:
        """How many different micro-batches the ranks work on at once."""
        return self.size // self.layout.model_ranks

    @property
    def data_rank(self) -> int:
        return self.rank // (self.layout.tensor * self.layout.context) % self.data_ranks

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.layout.tensor

    @property
    def pipeline_rank(self) -> int:
        return self.rank // (self.size // self.layout.pipeline)

    @property
    def leads_data_rank(self) -> bool:
        """Whether this rank is the one that speaks for all that work on its micro-batch."""
        last_stage = self.pipeline_rank == self.layout.pipeline - 1
        return last_stage and self.rank % (self.layout.tensor * self.layout.context) == 0
