"""Muon for matrices, stacks of matrices and their shards."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import ParamsT

from imoe.arguments import NonNegativeFloat, Number, PositiveFloat, Repeats, satisfies
from imoe.errors import UserError
from imoe.protocols import ignores_weights
from imoe.registry import OPTIMIZERS
from imoe.solver.optimizers.base import Batch, Beta, ShardedOptimizer

Coefficients = Annotated[Sequence[Number], satisfies(lambda values: len(values) == 3, 'three numbers')]


@OPTIMIZERS.register_module()
@ignores_weights
class Muon(ShardedOptimizer):
    """Muon (Jordan et al., 2024): momentum, made nearly orthogonal. It has torch's arguments.

    Unlike torch's, it accepts stacked experts: the last two dimensions of a tensor are its matrices.

    Args:
        adjust_lr_fn: ``'match_rms_adamw'`` (Liu et al., 2025) scales the steps to suit AdamW's learning rate.
        ns_dtype: The precision of the Newton-Schulz iteration.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat = 1e-3,
        weight_decay: NonNegativeFloat = 0.1,
        momentum: Beta = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: PositiveFloat = 1e-7,
        ns_steps: Repeats = 5,
        adjust_lr_fn: Literal['original', 'match_rms_adamw'] | None = None,
        ns_dtype: Literal['bfloat16', 'float32'] = 'bfloat16',
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            ns_dtype=ns_dtype,
        )
        super().__init__(params, defaults)
        if any(param.ndim < 2 for group in self.param_groups for param in group['params']):
            raise UserError(
                'Muon was given a vector or a scalar, and takes only matrices and stacks of them.'
            )

    def update(self, batches: list[Batch]) -> None:
        for batch in batches:
            group, averages = batch.group, batch.buffers('momentum_buffer')
            torch._foreach_lerp_(averages, batch.grads, 1 - group['momentum'])
            torch._foreach_mul_(batch.weights, 1 - group['lr'] * group['weight_decay'])
            for param, weight, grad, average in zip(
                batch.params, batch.weights, batch.grads, averages, strict=True
            ):
                step = grad.lerp(average, group['momentum']) if group['nesterov'] else average
                step = _orthogonalize_shard(step.to(getattr(torch, group['ns_dtype'])), param, group)
                weight.add_(step, alpha=-group['lr'] * _shape_factor(param, group['adjust_lr_fn']))


def _shape_factor(param: Tensor, rule: str | None) -> float:
    rows, columns = param.shape[-2:]
    if rule == 'match_rms_adamw':
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _orthogonalize_shard(shard: Tensor, param: Tensor, group: dict[str, Any]) -> Tensor:
    """Gather only what cuts through a matrix: ranks that hold whole experts need not communicate."""
    if not isinstance(param, DTensor):
        return _orthogonalize(shard, group)

    def spread(tensor: Tensor, placements: Sequence[Any]) -> DTensor:
        return DTensor.from_local(
            tensor.contiguous(), param.device_mesh, placements, shape=param.shape, stride=param.stride()
        )

    uncut = [Replicate() if getattr(p, 'dim', -1) >= param.ndim - 2 else p for p in param.placements]
    matrices = spread(shard, param.placements).redistribute(placements=uncut).to_local()
    return spread(_orthogonalize(matrices, group), uncut).redistribute(placements=param.placements).to_local()


def _orthogonalize(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """Push the singular values of each matrix towards 1."""
    if matrices.size(-2) > matrices.size(-1):  # The Gram matrix of the short side is cheaper.
        return _orthogonalize(matrices.mT, group).mT
    a, b, c = group['ns_coefficients']
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group['eps'])
    for _ in range(group['ns_steps']):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.reshape(matrices.shape)
