"""The processes of a run, and how a model is spread over them."""

from imoe.parallel.replica import persistent_buffers
from imoe.parallel.world import World

__all__ = ['World', 'persistent_buffers']
