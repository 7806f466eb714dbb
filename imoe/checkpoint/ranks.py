"""Steps that all ranks take together, so that they either all go on or all raise the same error."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from imoe.errors import RunError, UserError
from imoe.parallel.joining import gloo_group

T = TypeVar('T')


class Ranks:
    """The ranks of a process group, or this process alone if ``torch.distributed`` is not initialised.

    In a run they talk over its gloo group, so that no rank waits inside NCCL for another's disk or download.
    """

    def __init__(self, group: Any = None) -> None:
        several = dist.is_available() and dist.is_initialized()
        self.group = gloo_group() if several and group is None else group
        self.rank = dist.get_rank() if several else 0
        self.size = dist.get_world_size() if several else 1

    def for_thread(self) -> 'Ranks':
        """The same ranks in a new group, whose collectives cannot interleave with those of training."""
        if self.size == 1:
            return self
        # A new group would wait 30 minutes for a frozen rank, whatever the job's own timeout is.
        world: Any = self.group or dist.group.WORLD
        options = getattr(world._get_backend(world._device_types[0]), 'options', None)
        return Ranks(dist.new_group(backend='gloo', timeout=getattr(options, '_timeout', None)))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def each(self, step: Callable[[], T]) -> T:
        """Runs ``step`` on every rank, and returns this rank's result once all have succeeded."""
        if self.size == 1:
            return step()
        try:
            result = step()
        except (UserError, RunError) as error:
            self._agree(error, error)
            raise
        except Exception as error:
            self._agree(RunError(f'Rank {self.rank} failed with {type(error).__name__}: {error}'), error)
            raise
        self._agree(None, None)
        return result

    def first(self, step: Callable[[], T]) -> T:
        """Runs ``step`` on rank 0 alone, and returns its result on every rank."""
        result: Any = self.each(lambda: step() if self.rank == 0 else None)
        return self.gather(result)[0]

    def _agree(self, error: Exception | None, cause: Exception | None) -> None:
        for reported in self.gather(error):
            if reported is not None:
                raise reported from cause
