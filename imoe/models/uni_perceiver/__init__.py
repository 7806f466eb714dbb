"""Uni-Perceiver and Uni-Perceiver-MoE: one encoder, and the tasks that use it."""

from imoe.models.uni_perceiver.classification import Classification
from imoe.models.uni_perceiver.model import UniPerceiver

__all__ = ['Classification', 'UniPerceiver']
