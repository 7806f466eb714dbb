"""Large-batch optimizers, which scale each tensor's step by the ratio of its norm to the step's."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from imoe.arguments import NonNegativeFloat, PositiveFloat
from imoe.protocols import ignores_weights
from imoe.registry import OPTIMIZERS
from imoe.solver.optimizers.adam import update_moments
from imoe.solver.optimizers.base import Batch, Beta, Betas, ShardedOptimizer, unsharded_norms
from imoe.tensors import local


def scale_to_weights(steps: list[tuple[Tensor, Tensor, float]]) -> None:
    """For each (parameter, local step, coefficient), give the step coefficient times the parameter's norm.

    A step stays as it is if either norm is 0, or else a tensor that starts at zero could never move.
    """
    if not steps:
        return
    params, updates, coefficients = map(list, zip(*steps, strict=True))
    norms = unsharded_norms(params + params, [local(param) for param in params] + updates)
    rows = zip(coefficients, norms[: len(steps)], norms[len(steps) :], strict=True)
    torch._foreach_mul_(updates, [c * weight / step if weight and step else 1.0 for c, weight, step in rows])


@OPTIMIZERS.register_module()
@ignores_weights
class LAMB(ShardedOptimizer):
    """LAMB (You et al., 2020). As in Apex, a group without weight decay takes plain Adam steps.

    Apex also clips the global gradient norm to 1. Here that is the job of ``optimizer_config.grad_clip``,
    which sees every pipeline stage.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-6,
        weight_decay: NonNegativeFloat = 0.01,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def update(self, batches: list[Batch]) -> None:
        directions = [self._direction(batch) for batch in batches]
        scale_to_weights(
            [
                (param, step, 1.0)
                for batch, steps in zip(batches, directions, strict=True)
                for param, step in zip(batch.params, steps, strict=True)
                if batch.group['weight_decay']
            ]
        )
        for batch, steps in zip(batches, directions, strict=True):
            torch._foreach_add_(batch.weights, steps, alpha=-batch.group['lr'])

    @staticmethod
    def _direction(batch: Batch) -> list[Tensor]:
        beta1, beta2 = batch.group['betas']
        counts = batch.count_step()
        means, roots = update_moments(batch)
        torch._foreach_div_(roots, [(1 - beta2**count) ** 0.5 for count in counts])
        torch._foreach_add_(roots, batch.group['eps'])
        torch._foreach_mul_(roots, [1 - beta1**count for count in counts])
        steps = list(torch._foreach_div(means, roots))
        torch._foreach_add_(steps, batch.weights, alpha=batch.group['weight_decay'])
        return steps


@OPTIMIZERS.register_module()
@ignores_weights
class LARS(ShardedOptimizer):
    """LARS (You et al., 2017). As in MAE's linear probe, vectors and scalars get no decay and no scaling."""

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat,
        momentum: Beta = 0.9,
        weight_decay: NonNegativeFloat = 0.0,
        trust_coefficient: PositiveFloat = 0.001,
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, trust_coefficient=trust_coefficient))

    def update(self, batches: list[Batch]) -> None:
        scaled = []
        for batch in batches:
            matrices = [index for index, param in enumerate(batch.params) if param.ndim > 1]
            if not matrices:
                continue
            grads, weights = [batch.grads[i] for i in matrices], [batch.weights[i] for i in matrices]
            steps = torch._foreach_add(grads, weights, alpha=batch.group['weight_decay'])
            for index, step in zip(matrices, steps, strict=True):
                batch.grads[index] = step
                scaled.append((batch.params[index], step, batch.group['trust_coefficient']))
        scale_to_weights(scaled)
        for batch in batches:
            velocities = batch.buffers('momentum_buffer')
            torch._foreach_mul_(velocities, batch.group['momentum'])
            torch._foreach_add_(velocities, batch.grads)
            torch._foreach_add_(batch.weights, velocities, alpha=-batch.group['lr'])
