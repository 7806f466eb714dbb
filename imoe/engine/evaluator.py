"""One pass over a validation set."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from imoe.arguments import join_keys
from imoe.data.loader import Loader, TaskBatch
from imoe.engine.executor import Executor
from imoe.engine.metrics import (
    ROWS,
    MetricAccumulator,
    PendingMetrics,
    StepMetrics,
    describe_value,
    join_tasks,
)
from imoe.engine.prefetch import Prefetcher
from imoe.errors import ConfigError
from imoe.evaluation import Metric
from imoe.layers.modules import in_evaluation_mode
from imoe.logs import logger
from imoe.memory import explaining_memory
from imoe.seeding import preserving_random_state, seed_all


class Evaluator:
    """Computes the loss and the metrics, counting each sample once. It leaves training undisturbed.

    Args:
        loader: Reads by epoch, without shuffling or accumulation.
        task: What the model is given as ``task``, if anything.
    """

    def __init__(self, loader: Loader, metrics: Sequence[Metric] = (), task: str | None = None) -> None:
        self.loader, self.metrics, self.task = loader, metrics, task
        self._names: list[str] = []

    def __call__(self, executor: Executor) -> dict[str, float]:
        values = self._run(executor, self.loader.count_updates(0, 1))
        self._names = self._names or list(values)
        return values

    def rehearse(self, executor: Executor) -> None:
        """Fail now on what would fail the first evaluation, as far as one batch shows it. A collective."""
        if not self._names:
            self._run(executor, 1, rehearsal=True)

    def names(self, executor: Executor) -> list[str]:
        """The keys of the result, found by evaluating a single batch. A collective."""
        self._names = self._names or list(self._run(executor, 1))
        return self._names

    def _run(self, executor: Executor, batches: int, rehearsal: bool = False) -> dict[str, float]:
        advice = 'Lower it, or let the metrics collect less.'
        with explaining_memory(join_keys(self.loader._key, 'batch_size'), 'in evaluation', advice):
            return self._evaluate(executor, batches, rehearsal)

    def _evaluate(self, executor: Executor, batches: int, rehearsal: bool) -> dict[str, float]:
        world, accumulator = executor.world, MetricAccumulator()
        counts: Counter = Counter()
        collected = []
        updates = Prefetcher(self.loader, 0, batches, executor.uploads, world)
        with evaluating(executor), closing(updates):
            for (batch,), _, end in updates:
                if self.task is not None:
                    batch = TaskBatch(batch.data, batch.rows, batch.slot, self.task)
                seed_all('val', end, batch.slot, device=world.device)
                counts.update(executor.count([batch]))
                predictions = executor.evaluate(batch, accumulator)
                updates.read_ahead()
                if self.metrics and batch.rows and world.leads_data_rank:
                    data = executor.to_device(batch.data)
                    results = [metric.collect(predictions, data) for metric in self.metrics]
                    collected.append(((end, batch.slot), tree_map_only(Tensor, Tensor.cpu, results)))
        totals = world.sum(counts)
        summary, _ = PendingMetrics({None: accumulator}, {None: totals}, {}).read(world)
        values = _as_numbers(summary.metrics, 'model', 'forward')
        if len(totals) > 1 and not any(count for name, count in totals.items() if name != ROWS):
            values['loss'] = math.nan  # Nothing was scored, and a loss of 0 would become the best.
        ordered = sorted(
            (item for part in world.gather(collected) for item in part), key=lambda item: item[0]
        )
        for index, metric in enumerate(self.metrics):
            compute = functools.partial(_try_compute, metric) if rehearsal else metric.compute
            computed = compute([results[index] for _, results in ordered])
            key = join_keys(self.loader._key, f'metrics[{index}]')
            values |= _as_numbers(computed, key, f'{type(metric).__name__}.compute')
        return values


class TaskEvaluator:
    """Evaluates one task after another. It gives each value as ``TASK/name``, and their mean ``loss``."""

    def __init__(self, evaluators: Mapping[str, Evaluator]) -> None:
        self.evaluators = evaluators

    def __call__(self, executor: Executor) -> dict[str, float]:
        summaries = {
            task: StepMetrics(evaluator(executor), {}) for task, evaluator in self.evaluators.items()
        }
        return join_tasks(summaries, dict.fromkeys(summaries, 1 / len(summaries))).metrics

    def rehearse(self, executor: Executor) -> None:
        for evaluator in self.evaluators.values():
            evaluator.rehearse(executor)

    def names(self, executor: Executor) -> list[str]:
        """The keys of the result, found by evaluating a single batch of each task. A collective."""
        parts = self.evaluators.items()
        return [
            'loss',
            *(f'{task}/{name}' for task, evaluator in parts for name in evaluator.names(executor)),
        ]


def _as_numbers(computed: Any, key: str, method: str) -> dict[str, float]:
    """What ``method`` returned, if logs and checkpoints can hold it."""
    returned = f'{method} returned'
    if not hasattr(computed, 'items'):
        raise ConfigError(key, f'{returned} {describe_value(computed)}, expected a dict of numbers by name.')
    numbers = {}
    for name, value in computed.items():
        try:
            numbers[name] = float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(
                key,
                f'{returned} {describe_value(value)} as {name!r}, expected a single number. Give each number '
                'a name of its own.',
            ) from None
    return numbers


def _try_compute(metric: Metric, results: list[Any]) -> Mapping[str, float]:
    """A user's metric may be undefined on so few samples, so its failure proves nothing."""
    try:
        return metric.compute(results)
    except Exception as error:
        if type(metric).__module__.startswith('imoe.'):
            raise
        logger.warning(
            f'{type(metric).__name__}.compute failed on a trial of one batch: {error!r}. Unless it only '
            'needs more samples, the first evaluation will end the run.'
        )
        return {}


@contextmanager
def evaluating(executor: Executor) -> Iterator[None]:
    """Evaluation mode without gradients. What happens inside leaves no trace on the training."""
    with in_evaluation_mode(executor.model):
        try:
            with torch.no_grad(), preserving_random_state(executor.world.device):
                yield
        finally:
            executor.replica.reshard()
