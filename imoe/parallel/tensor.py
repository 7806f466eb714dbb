"""Tensor parallelism (Shoeybi et al., 2019): each rank has some heads, and a part of each width."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

from imoe.layers import Attention, FeedForward
from imoe.parallel.collectives import copy_to_tp_region, reduce_from_tp_region


def split_linears(block: nn.Module, mesh: DeviceMesh) -> None:
    """Column-parallel q, k, v, gate and up; row-parallel o and down."""
    for module in list(block.modules()):
        if isinstance(module, Attention | FeedForward):
            plan: dict[str, ParallelStyle] = {
                name: RowwiseParallel() if name in ('o', 'down') else ColwiseParallel()
                for name, child in module.named_children()
                if isinstance(child, nn.Linear)
            }
            frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
            parallelize_module(module, mesh, plan, src_data_rank=None)
            for name in frozen:
                module.get_parameter(name).requires_grad_(False)


def split_head(head: nn.Linear, mesh: DeviceMesh) -> None:
    """Divide the output projection by vocabulary. It then gives only the loss, never logits."""
    part = distribute_tensor(head.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
    head.weight = nn.Parameter(part, head.weight.requires_grad)
    head.forward = functools.partial(_cross_entropy, head, mesh)  # type: ignore[method-assign]


def _cross_entropy(head: nn.Linear, mesh: DeviceMesh, hidden: Tensor, targets: Tensor) -> Tensor:
    """The sum over the targets that are not negative. Ranks exchange two numbers a token, and no logits."""
    group, chunk_size = mesh.get_group(), getattr(head, 'chunk_size', 1024)
    weight = head.weight.to_local()  # type: ignore[attr-defined]
    first_word = group.rank() * -(-head.out_features // group.size())
    hidden, targets = copy_to_tp_region(hidden, group).flatten(0, -2), targets.flatten()
    chunks = zip(hidden.split(chunk_size), (targets - first_word).split(chunk_size), strict=True)
    own = torch.cat(
        [checkpoint(_normalizer_and_target, x, weight, y, use_reentrant=False) for x, y in chunks], 1
    )
    # [ranks, 2, tokens]: each rank fills its own place, so that the sum gathers them.
    padded = F.pad(own[None], (0, 0, 0, 0, group.rank(), group.size() - 1 - group.rank()))
    every = reduce_from_tp_region(padded, group)
    return torch.where(targets >= 0, every[:, 0].logsumexp(0) - every[:, 1].sum(0), 0).sum()


def _normalizer_and_target(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[2, tokens]: the log-sum-exp of this rank's logits, and the target's logit if it is among them."""
    logits = F.linear(hidden, weight).float()
    held = (targets >= 0) & (targets < len(weight))
    picked = logits.gather(1, (targets * held)[:, None])[:, 0]
    return torch.stack([logits.logsumexp(1), torch.where(held, picked, 0)])
