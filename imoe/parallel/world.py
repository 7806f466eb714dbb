"""The processes of a run, and the small collectives by which they agree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from imoe.errors import RunError, UserError
from imoe.parallel.layout import Layout

K = TypeVar('K')
T = TypeVar('T')

# The gloo group of the latest world within each default process group.
gloo_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


@dataclass(frozen=True)
class World:
    """This process among all. The default is one process on the CPU.

    Every method is a collective: all ranks must call it, in the same order.

    Attributes:
        group: A gloo group of all ranks, so that exchanging plain values needs no host sync, and no rank
            waits inside NCCL for another's disk or download.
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

    def each(self, step: Callable[[], T]) -> T:
        """Run ``step`` on every rank and return this rank's result. If one fails, all raise its error."""
        if self.size == 1:
            return step()
        try:
            result = step()
        except Exception as error:
            reported = error
            if not isinstance(error, UserError | RunError):  # It might not survive pickling.
                reported = RunError(f'Rank {self.rank} failed with {type(error).__name__}: {error}')
            raise self._first_error(reported) or reported from error
        if first := self._first_error(None):
            raise first
        return result

    def first(self, step: Callable[[], T]) -> T:
        """Run ``step`` on rank 0 alone, and return its result, or raise its error, on every rank."""
        result: Any = self.each(lambda: step() if self.rank == 0 else None)
        return self.gather(result)[0]

    def _first_error(self, own: Exception | None) -> Exception | None:
        return next((error for error in self.gather(own) if error is not None), None)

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


def current_world() -> World:
    """The ranks of the default process group, or this process alone, for code that is handed no ``World``.

    It serves for collectives only: its device and layout are the defaults.
    """
    if not dist.is_available() or dist.group.WORLD is None:
        return World()
    return World(dist.get_rank(), dist.get_world_size(), group=gloo_groups.get(dist.group.WORLD))


def world_for_thread(world: World) -> World:
    """The same ranks in a new group, whose collectives cannot interleave with those of training."""
    if world.size == 1:
        return world
    # A new group would wait 30 minutes for a frozen rank, whatever the job's own timeout is.
    group: Any = world.group or dist.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), 'options', None)
    return replace(world, group=dist.new_group(backend='gloo', timeout=getattr(options, '_timeout', None)))
