"""Uni-Perceiver and Uni-Perceiver-MoE: one encoder, and the tasks that use it."""

from imoe.models.uni_perceiver import weights  # noqa: F401 (it registers the weight adapters)
from imoe.models.uni_perceiver.attributes import Attributes, Segment
from imoe.models.uni_perceiver.captioning import Captioning
from imoe.models.uni_perceiver.classification import Classification
from imoe.models.uni_perceiver.cloze import Cloze
from imoe.models.uni_perceiver.masked_lm import MaskedLM
from imoe.models.uni_perceiver.model import UniPerceiver
from imoe.models.uni_perceiver.retrieval import Retrieval
from imoe.models.uni_perceiver.targets import TargetSet
from imoe.models.uni_perceiver.task import Task

__all__ = [
    'Attributes',
    'Captioning',
    'Classification',
    'Cloze',
    'MaskedLM',
    'Retrieval',
    'Segment',
    'TargetSet',
    'Task',
    'UniPerceiver',
]
