"""The Hydra config of MLPerf Training's Mixtral benchmark (github.com/mlcommons/training)."""

from imoe.compat.mlperf.table import TABLE
from imoe.compat.mlperf.translation import recognizes, translate

__all__ = ['NAME', 'TABLE', 'recognizes', 'translate']

NAME = 'MLPerf MoE'
