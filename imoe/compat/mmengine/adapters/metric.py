"""MMEngine's ``BaseMetric`` and ``Evaluator``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.evaluator.metric import _to_cpu

from imoe.compat.mmengine.adapters.building import overrides, wrapper_class
from imoe.errors import UserError
from imoe.evaluation import Metric
from imoe.logs import logger


@functools.cache
def adapt(target: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.isclass(target) and issubclass(target, Metric):
        return target
    return wrapper_class(target, MetricAdapter)


class MetricAdapter(Metric):
    """Takes each batch's ``results`` out of the metrics, so that imoe puts them in the dataset's order."""

    wrapped: Any

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        return self.wrapped if isinstance(self.wrapped, Evaluator) else Evaluator(self.wrapped)

    def bind_dataset(self, dataset: Any) -> None:
        if hasattr(dataset, 'metainfo'):
            self.evaluator.dataset_meta = dataset.metainfo
        elif getattr(dataset, 'class_names', None):
            self.evaluator.dataset_meta = {'classes': tuple(dataset.class_names)}
        if dist.get_world_size() > 1 and self._gathering:
            raise UserError(
                f'{self._gathering[0]} overrides evaluate, which would gather the results again. '
                'Move its work into compute_metrics, or use one process.'
            )

    def collect(self, predictions: Any, batch: Any) -> list[list[Any]]:
        metrics = self.evaluator.metrics
        for metric in metrics:
            metric.results = []
        if isinstance(predictions, dict):  # An Evaluator would make a list of its keys.
            for metric in metrics:
                metric.process(batch, predictions)
        else:
            self.evaluator.process(data_samples=predictions, data_batch=batch)
        return [_to_cpu(metric.results) for metric in metrics]

    def compute(self, results: list[list[list[Any]]]) -> dict[str, float]:
        """On the first rank alone, as in MMEngine, since a metric may write files."""
        outcome: list[Any] = [None]
        if dist.is_main_process():
            try:
                outcome[0] = self._as_numbers(self._evaluate(results))
            except Exception as error:  # The other ranks must not be left waiting.
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    @property
    def _gathering(self) -> list[str]:
        """The classes that override ``evaluate``."""
        parts = [(self.evaluator, Evaluator), *((metric, BaseMetric) for metric in self.evaluator.metrics)]
        return [type(part).__name__ for part, base in parts if overrides(type(part), base, 'evaluate')]

    def _evaluate(self, results: list[list[list[Any]]]) -> dict[str, Any]:
        metrics = self.evaluator.metrics
        for index, metric in enumerate(metrics):
            metric.results = [result for batch in results for result in batch[index]]
        if self._gathering:
            return self.evaluator.evaluate(max(len(metric.results) for metric in metrics))
        values: dict[str, Any] = {}
        for metric in metrics:
            prefix = f'{metric.prefix}/' if metric.prefix else ''
            values |= {prefix + name: value for name, value in metric.compute_metrics(metric.results).items()}
            metric.results = []
        return values

    def _as_numbers(self, values: dict[str, Any]) -> dict[str, float]:
        """A list, such as a value for each class, becomes ``name/0`` and so on. The rest is only printed."""
        numbers = {}
        for name, value in values.items():
            plain = value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
            if isinstance(plain, list) and len(plain) == 1:
                plain = plain[0]
            if isinstance(plain, int | float):
                numbers[name] = float(plain)
            elif isinstance(plain, list | tuple) and all(isinstance(item, int | float) for item in plain):
                numbers |= {f'{name}/{index}': float(item) for index, item in enumerate(plain)}
            else:
                logger.info(f'{name}: {value}')
        return numbers
