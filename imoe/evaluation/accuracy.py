"""Classification accuracy."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from imoe.arguments import PositiveInt
from imoe.errors import ConfigError, UserError
from imoe.evaluation.metric import Metric
from imoe.registry import METRICS


class _Counts(NamedTuple):
    """One batch. With ``per_class``, it lists the labels of all samples and of those that rank first."""

    samples: int
    hits: list[int]
    classes: int
    labels: list[int]
    right: list[int]


@METRICS.register_module()
class Accuracy(Metric):
    """The share of samples whose label is among the k highest scores: ``accuracy``, ``accuracy_top5``, ...

    The predictions are scores of shape [..., classes], or a dict that holds them as ``logits``.

    Args:
        top_k: The values of k.
        label_key: Where the batch holds the labels; in a tuple they come last. Negative ones are left out.
        per_class: Also give each class's top-1 accuracy, as ``accuracy_class_0``, ..., and their mean and
            minimum, as ``accuracy_class_mean`` and ``accuracy_class_min``. A class without samples has NaN,
            and takes no part in those two.
    """

    def __init__(
        self, top_k: Sequence[PositiveInt] = (1,), label_key: str = 'labels', per_class: bool = False
    ) -> None:
        if not top_k:
            raise ConfigError('top_k', f'found {top_k!r}, expected at least one number.')
        self.top_k, self.label_key, self.per_class = top_k, label_key, per_class
        self.names = ['accuracy' if k == 1 else f'accuracy_top{k}' for k in top_k]

    def collect(self, predictions: Any, batch: Any) -> _Counts:
        scores = predictions.get('logits') if isinstance(predictions, Mapping) else predictions
        labels = batch.get(self.label_key) if isinstance(batch, Mapping) else batch[-1]
        if not (isinstance(scores, Tensor) and scores.ndim > 1):
            raise UserError('Accuracy: the model must return its scores, as in dict(loss=..., logits=...).')
        if not isinstance(labels, Tensor) or labels.shape != scores.shape[:-1]:
            raise UserError(f'Accuracy: label_key={self.label_key!r} must name one label per row of scores.')
        scores, labels, classes = scores[labels >= 0], labels[labels >= 0], scores.shape[-1]
        if len(labels) and labels.max() >= classes:
            raise UserError(
                f'Accuracy: found the label {int(labels.max())}, but scores for {classes} classes.'
            )
        hits = scores.topk(min(max(self.top_k), classes)).indices == labels[:, None]
        return _Counts(
            len(hits),
            [int(hits[:, :k].sum()) for k in self.top_k],
            classes,
            labels.tolist() if self.per_class else [],
            labels[hits[:, 0]].tolist() if self.per_class else [],
        )

    def compute(self, results: list[_Counts]) -> dict[str, float]:
        total = max(1, sum(part.samples for part in results))
        values = {name: sum(part.hits[i] for part in results) / total for i, name in enumerate(self.names)}
        if self.per_class and results:
            seen = Counter(label for part in results for label in part.labels)
            right = Counter(label for part in results for label in part.right)
            shares = {label: right[label] / seen[label] for label in sorted(seen)}
            values['accuracy_class_mean'] = sum(shares.values()) / max(1, len(shares))
            values['accuracy_class_min'] = min(shares.values(), default=0.0)
            values |= {f'accuracy_class_{c}': shares.get(c, math.nan) for c in range(results[0].classes)}
        return values
