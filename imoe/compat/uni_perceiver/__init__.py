"""The YAML configs of Uni-Perceiver and Uni-Perceiver-MoE (Zhu et al., 2021 and 2022)."""

from imoe.compat.uni_perceiver.table import TABLE
from imoe.compat.uni_perceiver.translation import recognizes, translate

NAME = 'Uni-Perceiver'

__all__ = ['NAME', 'TABLE', 'recognizes', 'translate']
