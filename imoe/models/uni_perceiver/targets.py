"""A fixed list of texts that every input is compared with."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from imoe.models.uni_perceiver.task import Segment, Task

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


class TargetSet:
    """Candidate texts, whose features are computed afresh in training and kept in evaluation.

    Args:
        names: The texts.
        ids: The tokens of each.
    """

    def __init__(self, names: Sequence[str], ids: Sequence[Sequence[int]]) -> None:
        self.names = list(names)
        longest = max(map(len, ids))
        self._ids = torch.tensor([[*row, *[0] * (longest - len(row))] for row in ids], device='cpu')
        self._lengths = torch.tensor([len(row) for row in ids], device='cpu')
        self._kept: tuple[tuple, Tensor] | None = None

    def features(self, model: 'UniPerceiver', task: Task, split: bool = False) -> Tensor:
        """``[candidates, hidden_size]``. With ``split``, each rank encodes only its share in training."""
        if not (model.training or torch.is_grad_enabled()):
            stamp = _stamp(model)
            if self._kept is None or self._kept[0] != stamp:
                self._kept = stamp, self._encode(model, task, slice(None))
            return self._kept[1]
        self.forget()
        if not (split and model.training and dist.is_initialized()):
            return self._encode(model, task, slice(None))
        count = len(self.names)
        share = -(-count // dist.get_world_size())
        rows = (dist.get_rank() * share + torch.arange(share)).clamp(max=count - 1)  # Equal shares.
        return _GatherRanks.apply(self._encode(model, task, rows))[:count]

    def forget(self) -> None:
        """Drop the kept features."""
        self._kept = None

    def _encode(self, model: 'UniPerceiver', task: Task, rows: slice | Tensor) -> Tensor:
        ids, lengths = self._ids[rows].to(model.device), self._lengths[rows].to(model.device)
        real = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        hidden = model.encode(task, [Segment(model.embedding.text(ids), task.target_attributes)], real)
        return model.head(hidden[:, 0])


def _stamp(model: 'UniPerceiver') -> tuple:
    """Changes when a weight is written or converted, or the precision changes."""
    kind = model.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    tensors = itertools.chain(model.parameters(), model.buffers())
    return model.device, autocast, [(t.dtype, t.is_inference() or t._version) for t in tensors]


class _GatherRanks(torch.autograd.Function):
    """All ranks' rows in order. The gradient of this rank's rows is the sum of what every rank found."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]
