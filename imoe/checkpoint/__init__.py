"""Checkpoints: one format for one process and many, described in docs/checkpoints.md.

Once ``torch.distributed`` is initialised, every rank must make the same calls in the same order. An error
on one rank is then raised on all of them.
"""

from imoe.checkpoint.contents import Contents
from imoe.checkpoint.export import export_weights
from imoe.checkpoint.reader import Checkpoint
from imoe.checkpoint.store import CheckpointStore
from imoe.checkpoint.tree import check_state
from imoe.checkpoint.uploader import Uploader
from imoe.checkpoint.weights import LoadReport, load_weights

__all__ = [
    'Checkpoint',
    'CheckpointStore',
    'Contents',
    'LoadReport',
    'Uploader',
    'check_state',
    'export_weights',
    'load_weights',
]
