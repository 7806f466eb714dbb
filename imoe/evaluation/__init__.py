"""Metrics that evaluation reports beside the loss."""

from imoe.evaluation.accuracy import Accuracy
from imoe.evaluation.captions import Bleu, Cider
from imoe.evaluation.glue import F1, Matthews, Pearson, Spearman
from imoe.evaluation.metric import Metric
from imoe.evaluation.recall import Recall

__all__ = ['F1', 'Accuracy', 'Bleu', 'Cider', 'Matthews', 'Metric', 'Pearson', 'Recall', 'Spearman']
