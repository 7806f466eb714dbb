"""Metrics that evaluation reports beside the loss."""

from imoe.evaluation.accuracy import Accuracy
from imoe.evaluation.glue import F1, Matthews, Pearson, Spearman
from imoe.evaluation.metric import Metric

__all__ = ['F1', 'Accuracy', 'Matthews', 'Metric', 'Pearson', 'Spearman']
