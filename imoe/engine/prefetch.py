"""Read the next update and copy it to the device, while the device works on this one."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from imoe.data.loader import Batch, BatchSource, Update
from imoe.errors import RunError, UserError
from imoe.parallel import World
from imoe.seeding import preserving_random_state
from imoe.tensors import upload

_MOST_BYTES = 2**29  # Of one update. With many accumulation steps, all of it might not fit the device.
_ON_ALL_RANKS = '_imoe_on_all_ranks'


class Uploads:
    """Brings batches to the device. They also stay on the CPU, where hooks and ``loss_counts`` read them.

    Attributes:
        stream: The side stream on which ``start`` copies. Only a GPU has one.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream: Any = torch.cuda.Stream(device) if device.type == 'cuda' else None
        self._started = WeakTensorKeyDictionary()  # A copy that nobody takes goes with its batch.

    def start(self, batches: Iterable[Batch]) -> None:
        """Pin the tensors and begin to copy them, beside whatever the device is computing."""
        room = _MOST_BYTES
        with torch.cuda.stream(self.stream):
            for tensor in tree_leaves([batch.data for batch in batches]):
                if _is_plain(tensor) and tensor.nbytes <= room:
                    room -= tensor.nbytes
                    copy = upload(tensor, self.device)
                    self._started[tensor] = (copy, self.stream.record_event(), tensor._version)

    def take(self, data: Any) -> Any:
        """``data`` on the device, ready for the current stream."""
        if self.device.type == 'cpu':
            return data
        return tree_map_only(Tensor, self._take, data)

    def _take(self, tensor: Tensor) -> Tensor:
        if not _is_plain(tensor):
            return tensor.to(self.device, non_blocking=True)
        copy, done, version = self._started.pop(tensor, (None, None, None))
        if copy is None or version != tensor._version:  # A hook has replaced or changed it since.
            return upload(tensor, self.device)
        current = torch.cuda.current_stream(self.device)
        current.wait_event(done)
        copy.record_stream(current)  # Or the side stream could reuse its memory while it is still read.
        return copy


class Prefetcher:
    """Yields ``loader.updates(start, count)``. Reading ahead changes nothing that a run can see or save.

    Args:
        world: With several ranks, taking an update is a collective. If one rank cannot read its share, all
            raise, and so are still in step for a last save.
    """

    def __init__(self, loader: BatchSource, start: int, count: int, uploads: Uploads, world: World) -> None:
        self._loader = loader
        self._updates = loader.updates(start, count)
        self._uploads = uploads
        self._world = world
        self._ahead: Update | Exception | None = None
        self._cursor_ahead = None  # The loader's, after that update.
        self._cursor_before = None  # The loader's, before the update that was last taken.
        self._end = start
        self._left = count

    def __iter__(self) -> 'Prefetcher':
        return self

    def __next__(self) -> Update:
        self._cursor_before = self._loader.cursor
        try:
            update = self._take()
        except StopIteration:
            raise
        except Exception as error:
            self._share_error(error)
            raise
        failure = self._share_error(None)
        if failure:
            self.put_back()
            raise failure
        return update

    def put_back(self) -> None:
        """Let a last checkpoint stand before the update that was just taken. No other can be taken then."""
        self._loader.cursor = self._cursor_before

    def _share_error(self, error: Exception | None) -> Exception | None:
        """This rank's error, or else that of another rank, if there is any."""
        if self._world.size == 1:
            return error
        if not self._world.max(error is not None):
            return None
        sent = error
        if error and not isinstance(error, UserError | RunError):  # It may not survive pickling.
            sent = RunError(f'Rank {self._world.rank} cannot read its data: {type(error).__name__}: {error}')
        first = next(reported for reported in self._world.gather(sent) if reported)
        failure = error or first
        vars(failure)[_ON_ALL_RANKS] = True
        return failure

    def _take(self) -> Update:
        update, self._ahead = self._ahead, None
        if isinstance(update, Exception):
            raise update
        if update is None:
            update = next(self._updates)
        else:
            self._loader.cursor = self._cursor_ahead
        self._end = update.end
        self._left -= 1
        return update

    def read_ahead(self) -> float:
        """Call it when the device has its work, and before the host sync. Returns the seconds it took."""
        loader = self._loader
        # Hooks often change the dataset between two epochs.
        if self._uploads.stream is None or (loader.by_epoch and self._end % loader.size == 0):
            return 0.0
        started = time.perf_counter()
        cursor = loader.cursor
        try:
            with preserving_random_state(self._uploads.device):
                self._ahead = next(self._updates, None)
        except Exception as error:  # It belongs to the next update, so this one can still be saved.
            self._ahead = error
        self._cursor_ahead = loader.cursor
        loader.cursor = cursor  # A checkpoint of this update must not count the next as read.
        if isinstance(self._ahead, Update):
            self._uploads.start(self._ahead.micro_batches)
        return time.perf_counter() - started

    def restart(self) -> None:
        """Drop what was read ahead, and end the workers, whose copies of the datasets are out of date."""
        self.close()
        self._updates = self._loader.updates(self._end, self._left)

    def close(self) -> None:
        self._ahead = None
        self._updates.close()


def is_on_all_ranks(error: BaseException | None, world: World) -> bool:
    """Whether every rank is known to have raised at the same place."""
    return world.size == 1 or hasattr(error, _ON_ALL_RANKS)


def _is_plain(value: Any) -> bool:
    """Whether it is a dense CPU tensor whose changes torch counts, and of which no gradient is wanted."""
    if type(value) is not Tensor or value.is_nested or value.layout != torch.strided:
        return False
    return value.is_cpu and not (value.requires_grad or value.is_inference())
