"""Give an optimizer a closure, at no cost to one that only calls it to begin with."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from imoe.solver.optimizers.base import ShardedOptimizer
from imoe.solver.optimizers.composite import CompositeOptimizer
from imoe.tensors import local, spaced_entries

# These steps do nothing with a closure but return its value.
_INDIFFERENT = {
    cls
    for cls in (*vars(torch.optim).values(), ShardedOptimizer, CompositeOptimizer)
    if inspect.isclass(cls) and cls is not torch.optim.LBFGS
}


def _takes_closure(optimizer: Optimizer) -> bool:
    """Whether ``step`` accepts a closure, and may have a use for it."""
    for cls in type(optimizer).__mro__:
        if 'step' in vars(cls):
            parameters = inspect.signature(vars(cls)['step']).parameters
            passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            if 'closure' in parameters or not passes_on:
                return 'closure' in parameters and cls not in _INDIFFERENT
    return False


def requires_closure(cls: Any) -> bool:
    """Whether the ``step`` of this class has a ``closure`` without a default."""
    closure = inspect.signature(cls.step).parameters.get('closure')
    return closure is not None and closure.default is closure.empty


class ClosureStep:
    """Steps an optimizer whose gradients are ready, and runs further passes if it asks for them.

    Most optimizers call the closure first, and SAM calls it once it has moved the weights. A signature does
    not tell them apart. So a first call that finds weights and gradients untouched is answered with the loss
    at hand, and any other runs a pass.

    Args:
        on_any_rank: Whether a condition holds on any rank. A collective.
    """

    def __init__(self, optimizer: Optimizer, on_any_rank: Callable[[bool], Any]) -> None:
        self._optimizer = optimizer
        self._on_any_rank = on_any_rank
        self._takes_closure = _takes_closure(optimizer)
        # torch does not count changes made through ``.data``. Only the values show them, for a host sync, so
        # the first step looks at those and settles whether the counts can be trusted.
        self._calls_first: bool | None = None

    def __call__(self, loss: float, run_pass: Callable[[], float]) -> None:
        """Step. ``loss`` goes with the present gradients, and ``run_pass`` replaces both."""
        if not self._takes_closure:
            self._optimizer.step()
            return
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group['params']]
        entries = [spaced_entries(p) for p in parameters] if self._calls_first is None else None
        versions = _versions(parameters)
        calls = 0

        def closure() -> Any:
            nonlocal calls
            calls += 1
            if calls == 1 and entries is not None:
                moved = not all(map(torch.equal, entries, map(spaced_entries, parameters)))
                self._calls_first = not self._on_any_rank(moved)
            is_current = calls == 1 and self._calls_first and _versions(parameters) == versions
            return torch.tensor(loss if is_current else run_pass(), dtype=torch.float64)

        self._optimizer.step(closure=closure)
        self._calls_first = bool(self._calls_first)


def _versions(parameters: list[Tensor]) -> list[tuple[int, ...]]:
    """What changes when a weight or a gradient is edited, replaced or cleared."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [(id(tensor), tensor._version, local(tensor)._version) for tensor in parameters + gradients]
