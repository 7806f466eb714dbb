"""What imoe's own optimizers share: they work on each rank's shards, with norms of the whole tensors."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from imoe.arguments import satisfies
from imoe.errors import UserError
from imoe.tensors import local, upload

Beta = Annotated[float, satisfies(lambda x: 0 <= x < 1, 'a number from 0 to below 1')]
Betas = Annotated[Sequence[Beta], satisfies(lambda pair: len(pair) == 2, 'two numbers')]


class Batch:
    """The parameters of one group that have a gradient, as lists of local tensors for foreach ops."""

    def __init__(self, group: dict[str, Any], state: dict[Tensor, Any]) -> None:
        self.group = group
        self.params: list[Tensor] = [p for p in group['params'] if p.grad is not None]
        self.weights = [local(p) for p in self.params]
        self.grads = [_local_grad(p) for p in self.params]
        self._states = [state[p] for p in self.params]

    def buffers(self, name: str) -> list[Tensor]:
        """The state tensors called ``name``. They start at zero and are sharded like their parameters."""
        for param, state in zip(self.params, self._states, strict=True):
            if name not in state:
                state[name] = torch.zeros_like(param)
        return [local(state[name]) for state in self._states]

    def count_step(self) -> list[int]:
        """Count this update for each parameter, and return the counts, which start at 1."""
        for state in self._states:
            state['step'] = int(state.get('step', 0)) + 1
        return [state['step'] for state in self._states]


class ShardedOptimizer(torch.optim.Optimizer, ABC):
    """An optimizer for plain tensors and DTensors alike. A parameter without a gradient is left alone."""

    @abstractmethod
    def update(self, batches: list[Batch]) -> None:
        """Update every group in one call, so that they can share collectives."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        batches = [Batch(group, self.state) for group in self.param_groups]
        self.update([batch for batch in batches if batch.params])
        return loss


def unsharded_norms(params: list[Tensor], shards: list[Tensor]) -> list[float]:
    """The L2 norm of each whole tensor, given this rank's ``shards``, which are laid out like ``params``.

    It costs one all-reduce for each process group that shards anything, however many tensors there are.
    """
    if not shards:
        return []
    dtype = torch.float64 if any(shard.dtype == torch.float64 for shard in shards) else torch.float32
    device = shards[0].device
    squares = torch.stack([norm.to(device) for norm in torch._foreach_norm(shards, 2, dtype=dtype)]).square()
    split_by: dict[dist.ProcessGroup, list[int]] = defaultdict(list)
    for index, param in enumerate(params):
        if isinstance(param, DTensor):
            for axis, placement in enumerate(param.placements):
                if not placement.is_replicate() and param.device_mesh.size(axis) > 1:
                    split_by[param.device_mesh.get_group(axis)].append(index)
    for group, indices in split_by.items():
        places = upload(torch.tensor(indices, device='cpu'), device)
        part = squares[places]
        dist.all_reduce(part, group=group)
        squares[places] = part
    return squares.sqrt().tolist()  # Python numbers keep foreach ops on their fast path.


def _local_grad(param: Tensor) -> Tensor:
    grad = param.grad
    assert grad is not None
    if grad.is_sparse:
        raise UserError('This optimizer takes no sparse gradients: build the embedding with sparse=False.')
    if isinstance(param, DTensor) and isinstance(grad, DTensor) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)  # Tensor parallelism may leave partial sums.
    return local(grad)
