"""The model families."""

from imoe.models.moe_lm import MoELM
from imoe.models.output import ModelOutput

__all__ = ['MoELM', 'ModelOutput']
