"""The model families."""

from imoe.models.data2vec2 import Data2VecText, Data2VecTextClassifier
from imoe.models.mae import MAE, ViTClassifier
from imoe.models.moe_lm import MoELM
from imoe.models.pretrained_classifier import PretrainedClassifier
from imoe.models.pretrained_lm import PretrainedLM
from imoe.models.uni_perceiver import UniPerceiver
from imoe.protocols import ModelOutput

__all__ = [
    'MAE',
    'Data2VecText',
    'Data2VecTextClassifier',
    'MoELM',
    'ModelOutput',
    'PretrainedClassifier',
    'PretrainedLM',
    'UniPerceiver',
    'ViTClassifier',
]
