"""What the metrics of labelled samples share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from imoe.errors import UserError
from imoe.evaluation.metric import Metric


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
