"""Notice that a hook's own backward pass has driven the ranks apart."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from imoe.errors import UserError
from imoe.parallel.world import World
from imoe.tensors import download, local, spaced_entries

USE_THE_RUNNER = (
    'On several ranks, call runner.forward_backward() in the place of runner.model(...) and loss.backward(): '
    'it gives every rank the gradient of the global batch.'
)


class DivergenceCheck:
    """Compares the ranks' weights, but only after autograd has been used outside the executor.

    Such use is no fault in itself: a hook may only look at gradients, or add one that is the same on all
    ranks. It shows in autograd's count of graph nodes, so a run without it pays nothing.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model = model
        self._world = world
        self._nodes = torch.autograd._get_sequence_nr()

    @property
    def is_due(self) -> bool:
        """Whether this rank has recorded a graph of its own since the last comparison."""
        return self._world.size > 1 and torch.autograd._get_sequence_nr() != self._nodes

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Goes around the executor's own work. Even an evaluation counts nodes, for autograd functions."""
        unchecked = torch.autograd._get_sequence_nr() - self._nodes
        yield
        self._nodes = torch.autograd._get_sequence_nr() - unchecked

    @contextmanager
    def ignoring_steps(self, optimizer: Optimizer) -> Iterator[None]:
        """Goes around a run. An optimizer that gathers shards, as Muon does, calls autograd functions too."""
        step = ExitStack()
        with (
            optimizer.register_step_pre_hook(lambda *_: step.enter_context(self.ignoring())),
            optimizer.register_step_post_hook(lambda *_: step.close()),
        ):
            yield

    def compare(self) -> None:
        """Raise ``UserError`` on all ranks if a weight that several hold whole differs. A collective."""
        whole = {name: p for name, p in self._model.named_parameters() if local(p) is p and p.requires_grad}
        own = dict(zip(whole, download([spaced_entries(p) for p in whole.values()]), strict=True))
        self._nodes = torch.autograd._get_sequence_nr()
        first: dict[str, np.ndarray] = {}
        for of_rank in self._world.gather(own):
            for name, entries in of_rank.items():
                # Nodes with different processors may round differently.
                if not np.allclose(entries, first.setdefault(name, entries), equal_nan=True):
                    cause = f"A hook has used gradients of its own, and the ranks' {name} now differ."
                    raise UserError(f'{cause} {USE_THE_RUNNER}')
