"""Variants of AdamW, which differ from torch's in bias correction and in where the decay is applied."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from imoe.arguments import NonNegativeFloat, Number
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.registry import OPTIMIZERS
from imoe.solver.optimizers.base import Batch, Beta, Betas, ShardedOptimizer, unsharded_norms
from imoe.solver.policies.curves import BertCurve, BertLength, BertWarmup, bert_factor


def update_moments(batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
    """Move Adam's averages m and v towards the gradients. Returns m, and the root of v in new tensors."""
    beta1, beta2 = batch.group['betas']
    means, squares = batch.buffers('exp_avg'), batch.buffers('exp_avg_sq')
    torch._foreach_lerp_(means, batch.grads, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, batch.grads, batch.grads, 1 - beta2)
    return means, list(torch._foreach_sqrt(squares))


class AdamVariant(ShardedOptimizer):
    """Adam with decoupled decay, and ``eps`` added to the root of v before any bias correction."""

    decays_last = False

    def learning_rates(self, group: dict[str, Any], steps: list[int]) -> list[float]:
        """The learning rate of each parameter, given the number of its updates, this one included."""
        return [group['lr']] * len(steps)

    def update(self, batches: list[Batch]) -> None:
        for batch in batches:
            group = batch.group
            steps = batch.count_step()
            rates = self.learning_rates(group, steps)
            sizes = [-rate * _bias_correction(group, step) for rate, step in zip(rates, steps, strict=True)]
            kept = [1 - rate * group['weight_decay'] for rate in rates]
            means, roots = update_moments(batch)
            torch._foreach_add_(roots, group['eps'])
            if group['weight_decay'] and not self.decays_last:
                torch._foreach_mul_(batch.weights, kept)
            torch._foreach_addcdiv_(batch.weights, means, roots, sizes)
            if group['weight_decay'] and self.decays_last:
                torch._foreach_mul_(batch.weights, kept)


def _bias_correction(group: dict[str, Any], step: int) -> float:
    beta1, beta2 = group['betas']
    return math.sqrt(1 - beta2**step) / (1 - beta1**step) if group.get('correct_bias') else 1.0


@OPTIMIZERS.register_module(['BertAdam', 'BertAdam1'])
@ignores_weights
class BertAdam(AdamVariant):
    """The optimizer of BERT (Devlin et al., 2019): no bias correction, and each tensor clipped on its own.

    Args:
        betas: (0.9, 0.999) by default. ``b1`` and ``b2`` are another spelling.
        eps: 1e-6 by default. ``e`` is another spelling.
        max_grad_norm: The largest norm of one tensor's gradient; -1 for no clipping.
        warmup: The fraction of ``t_total`` over which the learning rate rises from 0; -1 for none.
        t_total: The length of the built-in schedule, which multiplies that of ``lr_config``. With -1 there
            is none, unless ``warmup`` or ``schedule`` asks for one: it then lasts as long as the run.
        schedule: The curve after the warm-up, by default ``'warmup_linear'``.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat,
        betas: Betas | None = None,
        eps: NonNegativeFloat | None = None,
        weight_decay: NonNegativeFloat = 0.01,
        max_grad_norm: Number = 1.0,
        warmup: BertWarmup = -1,
        t_total: BertLength = -1,
        schedule: BertCurve | None = None,
        b1: Beta | None = None,
        b2: Beta | None = None,
        e: NonNegativeFloat | None = None,
    ) -> None:
        if betas is not None and (b1, b2) != (None, None):
            raise ConfigError('betas', f'found {betas!r} as well as b1 or b2, expected one spelling.')
        if eps is not None and e is not None:
            raise ConfigError('eps', f'found {eps!r} as well as e, expected one spelling.')
        lasts_the_run = t_total == -1 and (warmup != -1 or schedule is not None)
        defaults = dict(
            lr=lr,
            betas=betas or (0.9 if b1 is None else b1, 0.999 if b2 is None else b2),
            eps=next(value for value in (eps, e, 1e-6) if value is not None),
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            warmup=warmup,
            t_total=None if lasts_the_run else t_total,  # build_schedule fills in None.
            schedule=schedule,
        )
        super().__init__(params, defaults)

    def learning_rates(self, group: dict[str, Any], steps: list[int]) -> list[float]:
        if group['t_total'] is None:
            raise ConfigError('t_total', 'is required with warmup or schedule, outside a training run.')
        curve: BertCurve = group['schedule'] or 'warmup_linear'
        return [
            group['lr'] * bert_factor(step - 1, group['t_total'], group['warmup'], curve) for step in steps
        ]

    def update(self, batches: list[Batch]) -> None:
        clipped = [batch for batch in batches if batch.group['max_grad_norm'] > 0]
        params = [param for batch in clipped for param in batch.params]
        norms = iter(unsharded_norms(params, [grad for batch in clipped for grad in batch.grads]))
        for batch in clipped:
            for index, grad in enumerate(batch.grads):
                scale = batch.group['max_grad_norm'] / (next(norms) + 1e-6)
                if scale < 1:
                    batch.grads[index] = grad * scale  # A copy: hooks may still read the gradient.
        super().update(batches)


@OPTIMIZERS.register_module(['TransformerAdamW', 'TansformerAdamW'])  # The second is iMIX's spelling.
@ignores_weights
class TransformerAdamW(AdamVariant):
    """The AdamW of early Hugging Face Transformers, which decays the weights after the step."""

    decays_last = True

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-6,
        weight_decay: NonNegativeFloat = 0.0,
        correct_bias: bool = True,
    ) -> None:
        super().__init__(
            params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=correct_bias)
        )


@OPTIMIZERS.register_module()
@ignores_weights
class FairseqAdam(AdamVariant):
    """fairseq's Adam: torch's AdamW, except that ``eps`` is added before the bias correction."""

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(
            params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=True)
        )


@OPTIMIZERS.register_module()
@ignores_weights
class AdamWeightDecay(AdamVariant):
    """MindSpore's AdamW, which corrects no bias."""

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-6,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
