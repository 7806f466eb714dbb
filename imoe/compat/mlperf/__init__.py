"""The Hydra config of MLPerf Training's Mixtral benchmark (github.com/mlcommons/training)."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.mlperf.table import TABLE
from imoe.compat.mlperf.translation import translate

__all__ = ['NAME', 'TABLE', 'recognizes', 'translate']

NAME = 'MLPerf MoE'

_MARKS = {'per_device_train_batch_size', 'global_train_batch_size', 'target_eval_loss', 'sched', 'exp_name'}


def recognizes(raw: Mapping[str, Any]) -> bool:
    defaults = raw.get('defaults')
    groups = [entry for entry in defaults if isinstance(entry, Mapping)] if isinstance(defaults, list) else []
    return len(_MARKS & raw.keys()) >= 2 or any('sched' in group for group in groups)
