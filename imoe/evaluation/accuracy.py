"""Classification accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from imoe.arguments import PositiveInt
from imoe.errors import ConfigError, UserError
from imoe.evaluation.metric import Metric
from imoe.registry import METRICS


@METRICS.register_module()
class Accuracy(Metric):
    """The share of samples whose label is among the k highest scores: ``accuracy``, ``accuracy_top5``, ...

    The predictions are scores of shape [..., classes], or a dict that holds them as ``logits``.

    Args:
        top_k: The values of k.
        label_key: Where the batch holds the labels; in a tuple they come last. Negative ones are left out.
    """

    def __init__(self, top_k: Sequence[PositiveInt] = (1,), label_key: str = 'labels') -> None:
        if not top_k:
            raise ConfigError('top_k', f'found {top_k!r}, expected at least one number.')
        self.top_k, self.label_key = top_k, label_key
        self.names = ['accuracy' if k == 1 else f'accuracy_top{k}' for k in top_k]

    def collect(self, predictions: Any, batch: Any) -> tuple[int, list[int]]:
        scores = predictions.get('logits') if isinstance(predictions, Mapping) else predictions
        labels = batch.get(self.label_key) if isinstance(batch, Mapping) else batch[-1]
        if not (isinstance(scores, Tensor) and scores.ndim > 1):
            raise UserError('Accuracy: the model must return its scores, as in dict(loss=..., logits=...).')
        if not isinstance(labels, Tensor) or labels.shape != scores.shape[:-1]:
            raise UserError(f'Accuracy: label_key={self.label_key!r} must name one label per row of scores.')
        counted = labels >= 0
        ranked = scores[counted].topk(min(max(self.top_k), scores.shape[-1])).indices
        hits = ranked == labels[counted][:, None]
        return len(hits), [int(hits[:, :k].sum()) for k in self.top_k]

    def compute(self, results: list[tuple[int, list[int]]]) -> dict[str, float]:
        total = max(1, sum(count for count, _ in results))
        return {name: sum(hits[i] for _, hits in results) / total for i, name in enumerate(self.names)}
