"""The Mixtral language model and its dense twin."""

from imoe.models.moe_lm.model import MoELM

__all__ = ['MoELM']
