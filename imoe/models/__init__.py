"""The model families."""

from imoe.models.moe_lm import MoELM
from imoe.models.output import ModelOutput
from imoe.models.uni_perceiver import UniPerceiver

__all__ = ['MoELM', 'ModelOutput', 'UniPerceiver']
