"""Tell a sharded parameter that a pass did not use from one whose gradient is zero."""

import functools
from collections.abc import Sequence

import torch
from torch import nn

_Place = tuple[nn.Module, str, nn.Parameter]


class UnusedParameterTracker:
    """Watches the gathered copies of the parameters of FSDP ``units``.

    FSDP has to reduce zeros for an unused one, since another rank may have used it. If none has, its
    gradient must become None again, or momentum and weight decay would move it as they do not on one process.

    Attributes:
        used: The parameters that have had a gradient on this rank, until the caller clears it.
    """

    def __init__(self, units: Sequence[nn.Module]) -> None:
        self.used: set[nn.Parameter] = set()
        self._copies: dict[nn.Parameter, nn.Parameter] = {}
        for unit in units:
            places = [
                (owner, name, parameter)
                for owner in unit.modules()
                for name, parameter in owner.named_parameters(recurse=False)
            ]
            # It runs after FSDP's own hook, which puts the copies in the parameters' places.
            unit.register_forward_pre_hook(torch.compiler.disable(functools.partial(self._watch, places)))

    @property
    def watched(self) -> list[nn.Parameter]:
        return list(self._copies)

    def _watch(self, places: list[_Place], unit: nn.Module, inputs: tuple) -> None:
        for owner, name, parameter in places:
            copy = getattr(owner, name)
            if copy is not parameter and copy.requires_grad and self._copies.get(parameter) is not copy:
                self._copies[parameter] = copy
                copy.register_post_accumulate_grad_hook(functools.partial(self._note, parameter))

    def _note(self, parameter: nn.Parameter, copy: torch.Tensor) -> None:
        self.used.add(parameter)
