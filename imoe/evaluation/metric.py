"""What a metric is, and what the metrics of labelled samples share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from imoe.errors import UserError


class Metric(ABC):
    """Turns a model's predictions into named numbers.

    A metric keeps no state. Evaluation calls ``collect`` on each batch, on whichever rank has it, then
    ``compute`` on all the results in the dataset's order, so each sample counts once on any number of ranks.
    """

    @abstractmethod
    def collect(self, predictions: Any, batch: Any) -> Any:
        """What ``compute`` needs of this batch. Keep it small; tensors are moved to the CPU."""

    @abstractmethod
    def compute(self, results: list[Any]) -> Mapping[str, float]:
        """The values over the whole dataset. Before training it may get one batch, to learn their names."""


class LabelMetric(Metric):
    """Compares scores, a tensor or the ``logits`` of a dict, with the labels of the batch."""

    def __init__(self, label_key: str = 'labels') -> None:
        self.label_key = label_key

    def _read(self, predictions: Any, batch: Any) -> tuple[Tensor, Tensor]:
        scores = predictions.get('logits') if isinstance(predictions, Mapping) else predictions
        labels = batch.get(self.label_key) if isinstance(batch, Mapping) else batch[-1]
        if not isinstance(scores, Tensor):
            raise self._refuse('the model must return its scores, as in dict(loss=..., logits=...).')
        if not isinstance(labels, Tensor):
            raise self._refuse(f'label_key={self.label_key!r} must name the labels in a batch.')
        return scores, labels

    def _labelled(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The rows whose label is a class: not below 0."""
        classes = scores.shape[-1]
        scores, labels = scores[labels >= 0], labels[labels >= 0]
        if len(labels) and labels.max() >= classes:
            raise self._refuse(f'found the label {int(labels.max())}, but scores for {classes} classes.')
        return scores, labels

    def _refuse(self, problem: str) -> UserError:
        return UserError(f'{type(self).__name__}: {problem}')
