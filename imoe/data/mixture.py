"""Multi-task training on several datasets: each micro-batch belongs to one task."""

import bisect
import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, NamedTuple, NoReturn

from imoe.data.blend import Blend
from imoe.data.loader import BatchSource, FirstFingerprint, TaskBatch, Update, check_replacement
from imoe.data.reader import BatchReader, BatchRequest
from imoe.data.workers import read_batches
from imoe.errors import ConfigError
from imoe.seeding import derive_seed

Sampling = Literal['weighted', 'round_robin']


class TaskData(NamedTuple):
    """The training data of one task."""

    dataset: Any
    batch_size: int
    weight: float = 1.0
    shuffle: bool = True


class Mixture(BatchSource):
    """Gives each slot of an update a task, as a function of (seed, iteration, slot), and reads its samples.

    Each task has a stream of its own, as a ``Loader`` would read it, and slots take from it in their order.
    Every rank works out all slots and reads only its own. One pool of workers serves all tasks.

    Args:
        sources: By the names of the tasks.
        sampling: Draw tasks in proportion to their weights, or take them in turn.
        together: Give all slots of an update the same task.
        accumulation: Gradient accumulation steps, which are the micro-batches per rank and update.
        rank: The data-parallel rank, of ``ranks`` in all.

    Attributes:
        slots: Micro-batches per update, over all ranks.
        shares: The share of the slots that each task gets in the long run.
        cursor: The update that is read next, and where each task's stream stands before it.
    """

    def __init__(
        self,
        sources: Mapping[str, TaskData],
        *,
        sampling: Sampling = 'weighted',
        together: bool = False,
        accumulation: int = 1,
        seed: int = 0,
        num_workers: int = 0,
        pin_memory: bool = False,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        for task, source in sources.items():
            if isinstance(source.dataset, Blend) and source.dataset.is_streamed:
                problem = 'has a streamed corpus, which serves only in train_data.dataset.'
                raise ConfigError(f'train_data.tasks.{task}.dataset', problem)
        self.sources = dict(sources)
        self.datasets = {name: source.dataset for name, source in sources.items()}
        self.sampling, self.together = sampling, together
        self.accumulation = accumulation
        self.slots = accumulation * ranks
        weights = {name: source.weight if sampling == 'weighted' else 1 for name, source in sources.items()}
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self.size = sum(len(source.dataset) for source in sources.values())
        mean = sum(self.shares[name] * source.batch_size for name, source in sources.items())
        self.global_batch_size = round(mean * self.slots)
        self._names = list(sources)
        self._bounds = list(itertools.accumulate(self.shares.values()))[:-1]
        self._seed = seed
        self._rank, self._ranks = rank, ranks
        self._num_workers, self._pin_memory = num_workers, pin_memory
        self._identities = {name: FirstFingerprint(source.dataset) for name, source in sources.items()}
        self._readers: dict[str, BatchReader] = {}
        self.refresh()
        self.seek(0, {})

    def refresh(self) -> None:
        for task, source in self.sources.items():
            key = f'train_data.tasks.{task}'
            dataset = self.datasets[task]
            if dataset is not source.dataset:
                check_replacement(source.dataset, dataset, f'{key}.dataset')
                self._identities[task].keep()
                self.sources[task] = source._replace(dataset=dataset)
            self._readers[task] = BatchReader(
                dataset, derive_seed(self._seed, 'task', task), source.shuffle, key
            )

    @property
    def dataset(self) -> NoReturn:
        """There is none, and a hook that assigned to it would change nothing."""
        raise AttributeError("With tasks there is no one dataset. Use runner.loader.datasets['TASK'].")

    def seek(self, iteration: int, positions: Mapping[str, int]) -> None:
        """Continue from these positions. A task without a position starts at its beginning."""
        self.cursor = iteration, {name: positions.get(name, 0) for name in self.sources}

    @property
    def positions(self) -> dict[str, int]:
        return self.cursor[1]

    def state_dict(self) -> dict[str, Any]:
        """``mixture`` is all that decides which samples an update gets."""
        facts: dict[str, Any] = {
            'tasks': list(self.sources),
            'sampling': self.sampling,
            'together': self.together,
            'micro-batches an update': self.slots,
        }
        for task, source in self.sources.items():
            facts |= {
                f'{task}/batch_size': source.batch_size,
                f'{task}/weight': source.weight,
                f'{task}/shuffle': source.shuffle,
                f'{task}/samples': len(source.dataset),
                f'{task}/fingerprint': self._identities[task].value,
            }
        return {'size': self.size, 'positions': self.positions, 'mixture': facts}

    def load_state_dict(self, state: Mapping[str, Any], iteration: int, position: int) -> None:
        self.seek(iteration, state.get('positions', {}))

    def describe_tasks(self) -> list[str]:
        return [
            f'task {task}: {len(source.dataset):,} samples, {source.batch_size} at a time, '
            f'{self.shares[task]:.1%} of the micro-batches'
            for task, source in self.sources.items()
        ]

    def describe_corpora(self, start: int, count: int) -> list[str]:
        lines = []
        for task, source in self.sources.items():
            if isinstance(source.dataset, Blend):
                coming = round(count * self.slots * self.shares[task]) * source.batch_size
                lines += [
                    f'task {task}, {line}' for line in source.dataset.describe(self.positions[task] + coming)
                ]
        return lines

    def task_at(self, iteration: int, slot: int) -> str:
        """Checkpoints rely on this function: it must never change."""
        if self.sampling == 'round_robin':
            turn = iteration if self.together else iteration * self.slots + slot
            return self._names[turn % len(self._names)]
        draw = derive_seed(self._seed, 'slot', iteration, 0 if self.together else slot) / 2**63
        return self._names[bisect.bisect_right(self._bounds, draw)]

    def updates(self, start: int, count: int) -> Generator[Update, None, None]:
        """Read the next ``count`` updates. ``start`` is the number of samples that all tasks have had."""
        first, _ = self.cursor
        iterations = range(first, first + count)
        # Workers prefetch, so their requests are planned apart from the positions that a checkpoint takes.
        ahead = self._plan(iterations, dict(self.positions))
        requests = (request for update in ahead for request in update[self._rank :: self._ranks])
        batches = read_batches(
            self._read, requests, self._num_workers, self.accumulation, self._pin_memory, 'train_data'
        )
        positions = dict(self.positions)
        with closing(batches):
            for iteration, update in enumerate(self._plan(iterations, positions), first):
                own = list(itertools.islice(batches, self.accumulation))
                samples = sum(request.rows for request in update)
                start += samples
                self.seek(iteration + 1, positions)
                yield Update(own, samples, start)

    def _plan(self, iterations: range, positions: dict[str, int]) -> Iterator[list[BatchRequest]]:
        """The requests of all ranks for each update. It advances ``positions``."""
        for iteration in iterations:
            requests = []
            for slot in range(self.slots):
                task = self.task_at(iteration, slot)
                first, rows = positions[task], self.sources[task].batch_size
                requests.append(BatchRequest(range(first, first + rows), rows, slot, task))
                positions[task] += rows
            yield requests

    def _read(self, request: BatchRequest) -> TaskBatch:
        return TaskBatch(self._readers[request.task](request), request.rows, request.slot, request.task)
