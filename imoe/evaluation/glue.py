"""The metrics of GLUE (Wang et al., 2019) other than accuracy.

Predictions are a tensor, or a dict that holds it as ``logits``. A value that is undefined, as when all
predictions are equal, is 0.
"""

from typing import Any

import torch
from torch import Tensor

from imoe.arguments import NonNegativeInt
from imoe.evaluation.metric import LabelMetric
from imoe.registry import METRICS


class _ClassificationMetric(LabelMetric):
    def collect(self, predictions: Any, batch: Any) -> Tensor:
        """For each class, how often it was the label, the prediction, and both. Skips labels below 0."""
        scores, labels = self._read(predictions, batch)
        if labels.is_floating_point() or labels.shape != scores.shape[:-1]:
            raise self._refuse(
                'expected one class for each row of scores. Pearson and Spearman suit regression.'
            )
        scores, labels = self._labelled(scores, labels)
        guesses = scores.argmax(-1)
        right = labels[labels == guesses]
        return torch.stack([x.bincount(minlength=scores.shape[-1]) for x in (labels, guesses, right)])


@METRICS.register_module()
class F1(_ClassificationMetric):
    """The harmonic mean of precision and recall: ``f1``.

    Args:
        positive: The class to score. By default class 1 of two; of more, the mean over those that occur
            among the labels or the predictions.
        label_key: Where the batch holds the labels; in a tuple they come last.
    """

    def __init__(self, positive: NonNegativeInt | None = None, label_key: str = 'labels') -> None:
        super().__init__(label_key)
        self.positive = positive

    def compute(self, results: list[Tensor]) -> dict[str, float]:
        labelled, guessed, right = torch.stack(results).sum(0).double()
        scores = 2 * right / (labelled + guessed).clamp(min=1)
        if self.positive is None and len(scores) != 2:
            return {'f1': float(scores.sum() / (labelled + guessed).count_nonzero().clamp(min=1))}
        positive = 1 if self.positive is None else self.positive
        if positive >= len(scores):
            raise self._refuse(f'found positive={positive}, but scores for {len(scores)} classes.')
        return {'f1': float(scores[positive])}


@METRICS.register_module()
class Matthews(_ClassificationMetric):
    """Matthews' correlation, for more than two classes as in Gorodkin (2004): ``matthews``."""

    def compute(self, results: list[Tensor]) -> dict[str, float]:
        labelled, guessed, right = torch.stack(results).sum(0).double()
        total = labelled.sum()
        spread = ((total**2 - labelled @ labelled) * (total**2 - guessed @ guessed)).sqrt()
        return {'matthews': float((total * right.sum() - labelled @ guessed) / spread) if spread else 0.0}


class _RegressionMetric(LabelMetric):
    def collect(self, predictions: Any, batch: Any) -> Tensor:
        scores, labels = self._read(predictions, batch)
        if scores.numel() != labels.numel():
            shapes = f'scores of shape {list(scores.shape)} and labels of shape {list(labels.shape)}'
            raise self._refuse(f'found {shapes}, expected one score for each label, as in regression.')
        return torch.stack([scores.flatten().double(), labels.flatten().double()])


@METRICS.register_module()
class Pearson(_RegressionMetric):
    """The linear correlation of predictions and labels: ``pearson``."""

    def compute(self, results: list[Tensor]) -> dict[str, float]:
        return {'pearson': _correlation(torch.cat(results, 1))}


@METRICS.register_module()
class Spearman(_RegressionMetric):
    """The correlation of their ranks, where equal values share the mean of theirs: ``spearman``."""

    def compute(self, results: list[Tensor]) -> dict[str, float]:
        return {'spearman': _correlation(torch.stack([_ranks(row) for row in torch.cat(results, 1)]))}


def _correlation(pair: Tensor) -> float:
    constant = (pair == pair[:, :1]).all(1).any()
    return 0.0 if constant else float(torch.corrcoef(pair)[0, 1])


def _ranks(values: Tensor) -> Tensor:
    _, groups, counts = values.unique(return_inverse=True, return_counts=True)
    ranks = (counts.cumsum(0) - (counts.double() - 1) / 2)[groups]
    return ranks.where(~values.isnan(), values)  # A diverged model must not get a score.
