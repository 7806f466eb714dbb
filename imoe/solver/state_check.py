"""Find out, on tiny tensors, whether an optimizer can go on from the state that another one saved."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from imoe.tensors import local


class OptimizerStateCheck:
    """A miniature of an optimizer. Make it before any state is loaded. The optimizer is not touched."""

    def __init__(self, optimizer: Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group['params']]
        self._tiny = {parameter: nn.Parameter(_shrunk(parameter)) for parameter in parameters}
        stand_ins: dict[int, object] = {id(real): tiny for real, tiny in self._tiny.items()}
        for value in tree_leaves(list(optimizer.state.values())):  # Adagrad has state from the start.
            if isinstance(value, Tensor):
                stand_ins[id(value)] = _shrunk(value)
        self._miniature: Optimizer | None = None
        try:
            miniature = copy.deepcopy(optimizer, stand_ins)
            self._step(miniature)
        except Exception:  # It may need sparse gradients or the true sizes, and then nothing can be told.
            return
        self._miniature = miniature

    def missing_state(self, loaded: Mapping[Tensor, Mapping[str, Any]]) -> list[str]:
        """The names of the state that ``loaded`` lacks, if a step fails for want of it.

        Lacking state is no fault in itself: many optimizers start a missing buffer at zero.
        """
        if self._miniature is None:
            return []
        missing = set()
        for real, tiny in self._tiny.items():
            state, saved = self._miniature.state[tiny], loaded.get(real, {})
            for name in list(state):
                # Some optimizers count their steps in a tensor, and others in a number.
                if name not in saved or torch.is_tensor(saved[name]) != torch.is_tensor(state[name]):
                    missing.add(str(name))
                    del state[name]
            for name in saved.keys() - state.keys():  # torch starts anew only where there is no state.
                state[name] = tree_map_only(Tensor, _shrunk, saved[name])
        try:
            self._step(self._miniature)
        except Exception:
            return sorted(missing)
        return []

    def _step(self, miniature: Optimizer) -> None:
        for parameter in self._tiny.values():
            parameter.grad = torch.ones_like(parameter)
        miniature.step()


def _shrunk(tensor: Tensor) -> Tensor:
    shape = [min(size, 2) for size in tensor.shape]
    return torch.ones(shape, dtype=tensor.dtype, device=local(tensor).device)
