"""The processes of a run, and how a model is spread over them."""

from imoe.parallel.world import World

__all__ = ['World']
