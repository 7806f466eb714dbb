"""data2vec 2.0 for text (Baevski et al., 2023): pre-training, and fine-tuning on sentences."""

from imoe.models.data2vec2 import fairseq, roberta  # noqa: F401 (they register the weight adapters)
from imoe.models.data2vec2.classifier import Data2VecTextClassifier
from imoe.models.data2vec2.model import Data2VecText

__all__ = ['Data2VecText', 'Data2VecTextClassifier']
