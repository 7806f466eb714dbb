"""The kernels in plain PyTorch, for any device and dtype. Those of ``csrc/`` have the same signatures.

``assignments`` and ``slots`` are the fields of a ``Grouping``. Their -1 for "dropped" is a valid index in
PyTorch, so the code reads through it and masks the result, which needs no data-dependent shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.tensors import widen

_GELU_FORMS = {'gelu': 'none', 'gelu_tanh': 'tanh'}


def group(expert_ids: Tensor, num_experts: int, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, assignments and slots of a ``Grouping``."""
    ids = expert_ids.flatten()
    kept = torch.ones_like(ids, dtype=torch.bool) if keep is None else keep.flatten()
    stray = ids[kept & ((ids < 0) | (ids >= num_experts))]
    if len(stray):
        raise IndexError(f'expert index {int(stray[0])} is out of range for {num_experts} experts')
    buckets, order = ids.masked_fill(~kept, num_experts).sort(stable=True)
    offsets = torch.searchsorted(buckets, torch.arange(num_experts + 1, device=ids.device))
    slots = order.argsort().masked_fill_(~kept, -1)
    return offsets, order.masked_fill_(buckets == num_experts, -1), slots.view(expert_ids.shape)


def gather(x: Tensor, weights: Tensor | None, assignments: Tensor, slots: Tensor) -> Tensor:
    """Each row's token, times the row's weight."""
    rows = x[assignments // slots.shape[1]]
    if weights is not None:
        rows = (rows * weights.flatten()[assignments, None]).to(x.dtype)
    return rows.masked_fill_(assignments[:, None] < 0, 0)


def combine(rows: Tensor, weights: Tensor | None, slots: Tensor) -> Tensor:
    """The weighted sum of each token's rows."""
    total = widen(rows.new_zeros(len(slots), rows.shape[1]))
    for choice, slot in enumerate(slots.unbind(1)):
        term = rows[slot] if weights is None else rows[slot] * weights[:, choice, None]
        total += term.masked_fill_(slot[:, None] < 0, 0)
    return total.to(rows.dtype)


def dots(rows: Tensor, x: Tensor, slots: Tensor) -> Tensor:
    """The dot product of each token with each of its rows: the gradient of the weights."""
    return (widen(rows[slots]) * widen(x)[:, None]).sum(-1).masked_fill_(slots < 0, 0)


def activate(up: Tensor, weights: Tensor, assignments: Tensor, activation: str) -> Tensor:
    """The activation of each row of the up projection, times the row's weight."""
    if activation == 'swiglu':
        gate, linear = widen(up).chunk(2, dim=1)
        hidden = F.silu(gate) * linear
    else:
        hidden = F.gelu(widen(up), approximate=_GELU_FORMS[activation])
    hidden *= weights.flatten()[assignments, None]
    return hidden.to(up.dtype).masked_fill_(assignments[:, None] < 0, 0)


def activate_backward(
    grad: Tensor, up: Tensor, weights: Tensor, assignments: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The result of ``activate`` again, and the gradients of ``up`` and of each row's weight."""
    weight = weights.flatten()[assignments, None]
    weighted_grad = grad * weight
    if activation == 'swiglu':
        gate, linear = widen(up).chunk(2, dim=1)
        opening = F.silu(gate)
        hidden = opening * linear
        grad_gate = torch.ops.aten.silu_backward(weighted_grad * linear, gate)
        grad_up = torch.cat([grad_gate, weighted_grad * opening], dim=1)
    else:
        hidden = F.gelu(widen(up), approximate=_GELU_FORMS[activation])
        grad_up = torch.ops.aten.gelu_backward(weighted_grad, widen(up), approximate=_GELU_FORMS[activation])
    dropped = assignments < 0
    return (
        (hidden * weight).to(up.dtype).masked_fill_(dropped[:, None], 0),
        grad_up.to(up.dtype).masked_fill_(dropped[:, None], 0),
        (hidden * grad).sum(1).masked_fill_(dropped, 0),
    )
