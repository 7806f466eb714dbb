"""Classification accuracy."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from imoe.arguments import PositiveInt
from imoe.errors import ConfigError
from imoe.evaluation.metric import LabelMetric
from imoe.registry import METRICS


class _Counts(NamedTuple):
    """One batch. With ``per_class``, it lists the labels of all samples and of those that rank first."""

    samples: int
    hits: list[int]
    classes: int
    labels: list[int]
    right: list[int]


@METRICS.register_module()
class Accuracy(LabelMetric):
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
        super().__init__(label_key)
        self.top_k = top_k
        self.per_class = per_class
        self.names = ['accuracy' if k == 1 else f'accuracy_top{k}' for k in top_k]

    def collect(self, predictions: Any, batch: Any) -> _Counts:
        scores, labels = self._read(predictions, batch)
        if labels.is_floating_point() and (scores.numel() == labels.numel() > 0 or labels.frac().any()):
            raise self._refuse('found labels that are not classes. Pearson and Spearman suit regression.')
        if scores.ndim < 2:
            raise self._refuse('the model must return its scores, one for each class.')
        if labels.shape != scores.shape[:-1]:
            raise self._refuse(f'label_key={self.label_key!r} must name one label per row of scores.')
        classes = scores.shape[-1]
        scores, labels = self._labelled(scores, labels)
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
