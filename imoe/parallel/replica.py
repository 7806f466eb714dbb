"""This rank's part of a model, as the executors see it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from imoe.parallel.world import World


class Replica:
    """A model on one process. Subclasses add what a layout needs around its forward and backward passes.

    Gradients come out summed over the ranks, never averaged: the losses are already divided by global counts.

    Attributes:
        model: The model without any wrapper, so that its parameter names are those of one process.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model, self.world = model, world

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def accumulating(self, last: bool) -> AbstractContextManager:
        """Goes around one micro-batch's two passes. Gradients are exchanged after the ``last`` only."""
        return nullcontext()

    def rest(self) -> None:
        """Return the parameters to their stored form, after forward passes without backward."""
