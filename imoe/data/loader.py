"""Cut the stream of samples into updates and micro-batches, and read this rank's share."""

import itertools
import math
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch.utils.data import DataLoader, default_collate

from imoe import seeding
from imoe.data.order import SampleOrder
from imoe.errors import ConfigError, RunError, UserError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass.

    Attributes:
        data: The collated samples.
        rows: How many samples count. It is 0 in a filler, which a rank gets when an epoch's last samples do
            not reach it, so that it can still join the collectives of the others.
        slot: Its number among all ranks' micro-batches of this update.
    """

    data: Any
    rows: int
    slot: int

    @property
    def task(self) -> None:
        """It belongs to none, unlike a ``TaskBatch``."""


class TaskBatch(NamedTuple):
    """A ``MicroBatch`` of one task among several. The model is told which, as ``task=name``."""

    data: Any
    rows: int
    slot: int
    task: str


Batch = MicroBatch | TaskBatch


class Update(NamedTuple):
    """This rank's micro-batches for one update, the samples on all ranks, and the position afterwards."""

    micro_batches: Sequence[Batch]
    samples: int
    end: int


@runtime_checkable
class Stream(Protocol):
    """A data set that learns its length only as it goes, and so keeps the order of its samples itself."""

    def set_order(self, seed: int, shuffle: bool) -> None: ...

    def locate(self, position: int) -> Any:
        """What ``read`` needs for the sample at a position. Never called in a worker."""

    def read(self, place: Any) -> Any: ...

    def progress(self) -> dict[str, Any]:
        """What it has learnt, for a checkpoint."""

    def seek(self, position: int, progress: dict[str, Any] | None) -> None: ...


class Loader:
    """Reads a map-style data set so that the sample at position p is a function of (seed, p) alone.

    The global generators are seeded from the position before each sample is read, so random augmentation
    repeats too. Resuming is then a jump, and every number of ranks and workers sees the same data. A data
    set's ``collate(samples)`` method, if it has one, replaces torch's default collation.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``.
        batch_size: Samples in a micro-batch.
        accumulation: Micro-batches per rank and update.
        by_epoch: End an update where an epoch ends. Otherwise updates run across epochs and are all full.
        drop_last: With ``by_epoch``, leave out an epoch's last update if it is not full.
        rank: This rank's place among the ``ranks`` data-parallel ones.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        accumulation: int = 1,
        by_epoch: bool = False,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        num_workers: int = 0,
        pin_memory: bool = False,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        check_dataset(dataset)
        self.stream = dataset if isinstance(dataset, Stream) else None
        if self.stream is not None:
            if by_epoch:
                raise ConfigError(
                    'dataset', 'is streamed, so its length is unknown. Train with by_iter=True.'
                )
            self.stream.set_order(seed, shuffle)
        self.dataset, self.batch_size, self.accumulation, self.by_epoch = (
            dataset,
            batch_size,
            accumulation,
            by_epoch,
        )
        self.size = len(dataset)
        self.global_batch_size = batch_size * accumulation * ranks
        if drop_last and by_epoch and self.size < self.global_batch_size:
            raise ConfigError('drop_last', f'leaves nothing: {self.size} samples do not fill one update.')
        self._drop_last, self._num_workers, self._pin_memory = drop_last, num_workers, pin_memory
        self._rank, self._ranks = rank, ranks
        self._reader = Reader(dataset, seed, shuffle)

    def count_updates(self, start: int, epochs: int) -> int:
        """How many updates lead from position ``start`` to the end of epoch number ``epochs``."""
        done, offset = divmod(start, self.size)
        if done >= epochs:
            return 0
        return self._updates_in(self.size - offset) + (epochs - done - 1) * self._updates_in(self.size)

    def updates(self, start: int, count: int) -> Generator[Update, None, None]:
        """Read ``count`` updates from position ``start`` on. Nothing before it is touched."""
        failures: list[Exception] = []

        def jobs() -> Iterator[Job]:
            try:
                for first, stop, _ in self._spans(start, count):
                    yield from self._jobs(first, stop)
            except (
                Exception
            ) as error:  # Workers ask ahead, and the updates before a bad shard are still good.
                failures.append(error)

        batches = read_jobs(self._reader, jobs(), self._num_workers, self.accumulation, self._pin_memory)
        try:
            for first, stop, end in self._spans(start, count):
                if not (own := list(itertools.islice(batches, len(self._slots(stop - first))))):
                    raise failures[0]
                yield Update(own, stop - first, end)
        finally:
            batches.close()

    def _updates_in(self, samples: int) -> int:
        full, rest = divmod(samples, self.global_batch_size)
        return max(full, 1) if self._drop_last else full + bool(rest)

    def _spans(self, start: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Per update: its first position, the one after its last, and where the next update starts."""
        for _ in range(count):
            stop = end = start + self.global_batch_size
            if self.by_epoch:
                boundary = (start // self.size + 1) * self.size
                stop = min(stop, boundary)
                end = boundary if self._drop_last and boundary - stop < self.global_batch_size else stop
            yield start, stop, end
            start = end

    def _slots(self, samples: int) -> range:
        rounds = -(-samples // (self.batch_size * self._ranks))
        return range(self._rank, rounds * self._ranks, self._ranks)

    def _jobs(self, start: int, stop: int) -> Iterator['Job']:
        # Each rank locates the whole update, so that any one knows enough for the checkpoint after it.
        places = [] if self.stream is None else list(map(self.stream.locate, range(start, stop)))
        for slot in self._slots(stop - start):
            share = slice(slot * self.batch_size, (slot + 1) * self.batch_size)
            positions = range(start, stop)[share]
            yield Job(
                positions or range(start, stop)[: self.batch_size], len(positions), slot, '', places[share]
            )


def check_dataset(dataset: Any) -> None:
    if not (hasattr(dataset, '__len__') and hasattr(type(dataset), '__getitem__')):
        raise ConfigError('dataset', 'needs __len__ and __getitem__: an exact resume jumps to a position.')
    if not len(dataset):
        raise ConfigError('dataset', 'has no samples.')


class Job(NamedTuple):
    """A micro-batch that is yet to be read. ``places`` are those that a ``Stream`` gave for its positions."""

    positions: range
    rows: int
    slot: int
    task: str = ''
    places: Sequence[Any] = ()


def read_jobs(
    read: Callable[[Job], MicroBatch],
    jobs: Iterable[Job],
    num_workers: int,
    accumulation: int,
    pin_memory: bool,
) -> Generator[MicroBatch, None, None]:
    """``read(job)`` for each, in order. Workers keep about two updates ahead."""
    if not num_workers:
        yield from map(read, jobs)
        return
    loader: DataLoader = DataLoader(
        _Guarded(read),  # type: ignore[arg-type]
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=num_workers,
        prefetch_factor=max(2, -(-2 * accumulation // num_workers)),
        pin_memory=pin_memory,
        worker_init_fn=_ignore_signals,
        generator=torch.Generator(),
    )
    # Workers inherit the mask, so a signal cannot end one before it has come to ignore them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        results: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for result in results:
            if isinstance(result, UserError | RunError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # A traceback may keep it alive, and it would report the kills below.
        for worker in results._workers:  # A stuck one ignores the SIGTERM with which torch would end it.
            worker.kill()


class Reader:
    """Turns positions into a micro-batch, here or in a worker.

    Seeding Python and NumPy costs more than reading a cheap sample. It stops once the first samples have
    used neither, and if a later one does after all, its micro-batch is read again and seeding resumes.
    """

    def __init__(self, dataset: Any, seed: int, shuffle: bool) -> None:
        self._dataset, self._order, self._seed = dataset, SampleOrder(len(dataset), seed, shuffle), seed
        self._first_seed = seeding.derive_seed(seed, 'sample') % 2**32
        self._on_trial = 64.0  # Samples still to be watched; infinite once one has drawn.

    def __call__(self, job: Job) -> MicroBatch:
        if job.places:
            return self._collate([self._dataset.read(place) for place in job.places], job)
        if self._on_trial <= 0:
            seeding.mark_python_and_numpy()
            batch = self._collate(self._read(job.positions), job)
            if seeding.still_marked():
                return batch
            self._on_trial = math.inf
        return self._collate([self._read_seeded(position) for position in job.positions], job)

    def _read_seeded(self, position: int) -> Any:
        seeding.seed_all(self._seed, 'sample', position)
        before = seeding.python_and_numpy_state() if self._on_trial < math.inf else None
        (sample,) = self._read(range(position, position + 1))
        unused = before and seeding.python_and_numpy_state() == before
        self._on_trial = self._on_trial - 1 if unused else math.inf
        return sample

    def _read(self, positions: range) -> list[Any]:
        samples, seed_torch = [], torch.default_generator.manual_seed
        for position, index in zip(positions, self._order.take(positions), strict=True):
            # An odd stride gives 2 ** 32 positions in a row a seed each, without the cost of a hash.
            seed_torch((self._first_seed + position * 0x9E3779B9) % 2**32)
            samples.append(self._dataset[index])
        return samples

    def _collate(self, samples: list[Any], job: Job) -> MicroBatch:
        if hasattr(self._dataset, 'collate'):
            return MicroBatch(self._dataset.collate(samples), job.rows, job.slot)
        try:
            return MicroBatch(default_collate(samples), job.rows, job.slot)
        except (RuntimeError, TypeError) as error:
            name = type(self._dataset).__name__
            raise UserError(
                f'The samples of {name} cannot be stacked: {error}. Give it a method collate(samples).'
            ) from error


class _Guarded:
    """Carries a user's mistake out of a worker as it is; torch would wrap it in a traceback."""

    def __init__(self, read: Callable[[Job], MicroBatch]) -> None:
        self._read = read

    def __getitem__(self, job: Job) -> MicroBatch | UserError | RunError:
        try:
            return self._read(job)
        except (UserError, RunError) as error:
            return error


def _unchanged(value: Any) -> Any:
    return value


def _ignore_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, but the run needs its workers to finish and save."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
