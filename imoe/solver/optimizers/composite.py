"""Several optimizers behind the interface of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer


class GroupScheduler(NamedTuple):
    """The ``lr_config`` of one of ``optimizer.groups``, and its place in the config."""

    cfg: dict[str, Any]
    key: str


class CompositeOptimizer(Optimizer):
    """Holds all groups and all state, and lends each group to its own optimizer for the step.

    Args:
        groups: Each parameter group, with the optimizer that was built on it.
        policies: For the optimizers that do not follow the run's ``lr_config``.
    """

    def __init__(
        self,
        groups: list[tuple[dict[str, Any], Optimizer]],
        policies: dict[Optimizer, GroupScheduler] | None = None,
    ) -> None:
        self.policies = policies or {}
        self.owners = [owner for _, owner in groups]
        super().__init__([group for group, _ in groups], {'lr': self.owners[0].defaults.get('lr')})
        for owner in self.owners:
            self.state.update(owner.state)  # Adagrad makes its state when it is built.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), 'owners': self.owners, 'policies': self.policies}

    def without_own_policy(self) -> Optimizer | None:
        """An optimizer that shares the groups which follow the run's ``lr_config``, if there are any."""
        groups = [
            pair for pair in zip(self.param_groups, self.owners, strict=True) if pair[1] not in self.policies
        ]
        owners = {owner for _, owner in groups}
        return CompositeOptimizer(groups) if len(owners) > 1 else next(iter(owners), None)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # Lent anew each time, since load_state_dict replaces both the groups and the state.
        groups = list(zip(self.param_groups, self.owners, strict=True))
        for optimizer in dict.fromkeys(self.owners):
            optimizer.param_groups = [group for group, owner in groups if owner is optimizer]
            optimizer.state = self.state
            optimizer.step()
        return loss
