"""The Hydra configs of fairseq (github.com/facebookresearch/fairseq) for data2vec 2.0 on text."""

from imoe.compat.fairseq.table import TABLE
from imoe.compat.fairseq.translation import recognizes, translate

NAME = 'fairseq'

__all__ = ['NAME', 'TABLE', 'recognizes', 'translate']
