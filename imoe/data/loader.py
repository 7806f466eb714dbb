"""The data loader: it cuts the samples into updates and micro-batches, and reads those of this rank."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from imoe.arguments import join_keys
from imoe.data.blend import Blend
from imoe.data.checks import check_dataset, own_fingerprint
from imoe.data.interleaving import InterleavedOrder
from imoe.data.reader import BatchReader, BatchRequest
from imoe.data.workers import read_batches
from imoe.errors import ConfigError
from imoe.protocols import Stream, offers


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass.

    Attributes:
        data: The collated samples.
        rows: How many samples count. It is 0 in a dummy batch, which a rank gets when an epoch's last samples
            do not reach it, so that it can still join the collectives of the others.
        slot: Its number among all ranks' micro-batches of this update.
    """

    data: Any
    rows: int
    slot: int

    @property
    def task(self) -> None:
        """It belongs to no task, unlike a ``TaskBatch``."""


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


class BatchSource(ABC):
    """What a Runner reads: a ``Loader`` of one dataset, or a ``Mixture`` of several.

    Attributes:
        datasets: By task. Without tasks, the one dataset is under None. Hooks may replace them.
        size: The number of samples in all datasets.
        accumulation: Gradient accumulation steps, which are the micro-batches per rank and update.
        global_batch_size: The samples in a full update. With tasks, it is their average.
        by_epoch: Whether an update ends where an epoch does.
        cursor: Any read state beyond the position. Restoring an earlier value undoes a prefetch.
    """

    datasets: dict[str | None, Any]
    size: int
    accumulation: int
    global_batch_size: int
    by_epoch = False
    cursor: Any = None

    @abstractmethod
    def updates(self, start: int, count: int) -> Generator[Update, None, None]:
        """Read ``count`` updates. ``start`` is the position: how many samples came before them."""

    @abstractmethod
    def refresh(self) -> None:
        """Take up ``datasets`` as they are now. Workers that are running keep their own copies."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What a resume needs beside the position, and what shows that the data has changed."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any], iteration: int, position: int) -> None:
        """Resume from a checkpoint. ``state`` may be that of another kind of source."""

    def describe_tasks(self) -> list[str]:
        """A line of the log for each task."""
        return []

    def describe_corpora(self, start: int, count: int) -> list[str]:
        """A line of the log for each corpus of a ``Blend``, in a run that has ``count`` updates left."""
        return []


class Loader(BatchSource):
    """Reads a map-style dataset so that the sample at position p is a function of (seed, p) alone.

    The global generators are seeded from the position before each sample is read, so random augmentation
    repeats too. Resuming is then a jump, and every number of ranks and workers sees the same data. A
    dataset's ``collate(samples)`` method, if it has one, replaces torch's default collation.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``.
        batch_size: Samples in a micro-batch.
        accumulation: Gradient accumulation steps, which are the micro-batches per rank and update.
        by_epoch: End an update where an epoch ends. Otherwise updates run across epochs and are all full.
        drop_last: With ``by_epoch``, leave out an epoch's last update if it is not full.
        rank: The data-parallel rank, of ``ranks`` in all.
        key: The config section that errors name.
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
        key: str = '',
    ) -> None:
        check_dataset(dataset)
        self.stream = _stream_of(dataset, seed, shuffle)
        if self.stream is not None and by_epoch:
            problem = 'is streamed, so its length is unknown. It serves only for training with by_iter=True.'
            raise ConfigError('dataset', problem)
        self.datasets = {None: dataset}
        self.size = len(dataset)
        self.batch_size = batch_size
        self.accumulation = accumulation
        self.global_batch_size = batch_size * accumulation * ranks
        self.by_epoch = by_epoch
        self.key = key
        if drop_last and by_epoch and self.size < self.global_batch_size:
            raise ConfigError('drop_last', f'leaves nothing: {self.size} samples do not fill one update.')
        self._drop_last = drop_last
        self._num_workers, self._pin_memory = num_workers, pin_memory
        self._rank, self._ranks = rank, ranks
        self._resident_batches = accumulation  # The micro-batches that this rank holds at once.
        if by_epoch:  # An epoch may end before the accumulation does.
            self._resident_batches = min(accumulation, max(1, self.size // (batch_size * ranks)))
        self._seed, self._shuffle = seed, shuffle
        self._reader = BatchReader(dataset, seed, shuffle, key, self._resident_batches)
        self._identity = FirstFingerprint(dataset)

    @property
    def dataset(self) -> Any:
        return self.datasets[None]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self.datasets[None] = dataset
        self.refresh()

    def refresh(self) -> None:
        dataset = self.dataset
        if dataset is not self._reader.dataset:
            key = join_keys(self.key, 'dataset')
            check_replacement(self._reader.dataset, dataset, key)
            self._identity.keep()
        if self.stream is None:
            self.size = len(dataset)
            self._reader = BatchReader(dataset, self._seed, self._shuffle, self.key, self._resident_batches)

    def count_updates(self, start: int, epochs: int) -> int:
        """How many updates lead from position ``start`` to the end of epoch number ``epochs``."""
        done, offset = divmod(start, self.size)
        if done >= epochs:
            return 0
        return self._updates_in(self.size - offset) + (epochs - done - 1) * self._updates_in(self.size)

    def updates(self, start: int, count: int) -> Generator[Update, None, None]:
        """Read ``count`` updates from position ``start`` on. Nothing before it is touched."""
        failures: list[Exception] = []

        def requests() -> Iterator[BatchRequest]:
            try:
                for first, stop, _ in self._spans(start, count):
                    yield from self._requests(first, stop)
            except Exception as error:  # Workers prefetch, and the updates before a bad shard are good.
                failures.append(error)

        batches = read_batches(
            self._read, requests(), self._num_workers, self._resident_batches, self._pin_memory, self.key
        )
        with closing(batches):
            for first, stop, end in self._spans(start, count):
                own = list(itertools.islice(batches, len(self._slots(stop - first))))
                if not own:
                    raise failures[0]
                yield Update(own, stop - first, end)

    def by_corpus(self) -> dict[str, 'Loader']:
        """For validation: a loader that reads each corpus of a ``Blend`` in order, or else nothing."""
        if not isinstance(self.dataset, Blend):
            return {}
        options: dict[str, Any] = dict(
            num_workers=self._num_workers, pin_memory=self._pin_memory, key=self.key
        )
        options.update(by_epoch=True, shuffle=False, rank=self._rank, ranks=self._ranks)
        corpora = self.dataset.corpora
        return {name: Loader(corpus, self.batch_size, **options) for name, corpus in corpora.items()}

    def describe_corpora(self, start: int, count: int) -> list[str]:
        if not isinstance(self.dataset, Blend):
            return []
        if self.by_epoch:
            epochs = start // self.size + -(-count // self._updates_in(self.size))
            return self.dataset.describe(epochs * self.size)
        return self.dataset.describe(start + count * self.global_batch_size)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            'size': self.size,
            'fingerprint': self._identity.value,
            'global_batch_size': self.global_batch_size,
        }
        if self.stream is not None:
            state['stream'] = self.stream.progress()
        return state

    def load_state_dict(self, state: Mapping[str, Any], iteration: int, position: int) -> None:
        if self.stream is not None:
            self.stream.seek(position, state.get('stream'))

    def _read(self, request: BatchRequest) -> MicroBatch:
        return MicroBatch(self._reader(request), request.rows, request.slot)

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

    def _requests(self, start: int, stop: int) -> Iterator[BatchRequest]:
        # Each rank locates the whole update, so that any one knows enough for the checkpoint after it.
        places = [] if self.stream is None else list(map(self.stream.locate, range(start, stop)))
        for slot in self._slots(stop - start):
            share = slice(slot * self.batch_size, (slot + 1) * self.batch_size)
            positions = range(start, stop)[share]
            yield BatchRequest(
                positions or range(start, stop)[: self.batch_size], len(positions), slot, '', places[share]
            )


class FirstFingerprint:
    """That of the dataset which the config gives, even after a hook has replaced it, as a resume finds it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._kept: str | None = None

    @property
    def value(self) -> str | None:
        return self._kept if self._dataset is None else own_fingerprint(self._dataset)

    def keep(self) -> None:
        """Let go of the dataset, so that its memory can be freed."""
        self._kept = self.value
        self._dataset = None


def check_replacement(old: Any, new: Any, key: str) -> None:
    """Refuse a dataset that a hook has put in the place of another, if no loader can go on with it."""
    check_dataset(new, key)
    if any(offers(each, Stream) or (isinstance(each, Blend) and each.is_streamed) for each in (old, new)):
        problem = 'was replaced by a hook, but a streamed dataset keeps the position of the run itself.'
        raise ConfigError(key, f'{problem} Change its attributes instead.')


def _stream_of(dataset: Any, seed: int, shuffle: bool) -> Stream | InterleavedOrder | None:
    """What locates the samples of a dataset that learns its length as it goes."""
    if isinstance(dataset, Blend):
        return dataset.order(seed, shuffle) if dataset.is_streamed else None
    if not offers(dataset, Stream):
        return None
    dataset.set_order(seed, shuffle)
    return dataset
