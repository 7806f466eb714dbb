"""The training loop and its hooks."""

from imoe.engine import hooks
from imoe.engine.hook import Hook
from imoe.engine.runner import Runner

__all__ = ['Hook', 'Runner', 'hooks']
