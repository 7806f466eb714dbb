"""Runs in experiment trackers. A tracker's package is imported only when a run needs it."""

from imoe.integrations.trackers.base import TrackedRun
from imoe.integrations.trackers.mlflow import MLflowRun
from imoe.integrations.trackers.wandb import WandbRun

__all__ = ['MLflowRun', 'TrackedRun', 'WandbRun']
