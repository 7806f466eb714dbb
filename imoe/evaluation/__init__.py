"""Metrics that evaluation reports beside the loss."""

from imoe.evaluation.accuracy import Accuracy
from imoe.evaluation.metric import Metric

__all__ = ['Accuracy', 'Metric']
