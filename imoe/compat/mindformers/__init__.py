"""The configs of MindFormers (github.com/mindspore-lab/mindformers) for pre-training MAE."""

from imoe.compat.mindformers.table import TABLE
from imoe.compat.mindformers.translation import recognizes, translate

NAME = 'MindFormers'

__all__ = ['NAME', 'TABLE', 'recognizes', 'translate']
