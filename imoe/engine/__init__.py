"""The training loop and its hooks."""

from imoe.engine import hooks
from imoe.engine.best_metric import BestMetric
from imoe.engine.hook import Hook, defers_sync, idempotent
from imoe.engine.log_file import LogFile
from imoe.engine.media import Histogram, MediaWriter, Table
from imoe.engine.runner import Runner
from imoe.engine.state import capture
from imoe.engine.step import Step

__all__ = [
    'BestMetric',
    'Histogram',
    'Hook',
    'LogFile',
    'MediaWriter',
    'Runner',
    'Step',
    'Table',
    'capture',
    'defers_sync',
    'hooks',
    'idempotent',
]
