"""The Mixtral language model and its dense baseline."""

from imoe.models.moe_lm import weights  # noqa: F401 (it registers the weight adapters)
from imoe.models.moe_lm.model import MoELM

__all__ = ['MoELM']
