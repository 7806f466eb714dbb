"""The YAML configs of Uni-Perceiver and Uni-Perceiver-MoE (Zhu et al., 2021 and 2022)."""

from imoe.compat.uni_perceiver.run import recognizes, translate
from imoe.compat.uni_perceiver.table import TABLE

NAME = 'Uni-Perceiver'

__all__ = ['NAME', 'TABLE', 'recognizes', 'translate']
