"""Unscale, clip, and step or skip."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from imoe.arguments import PositiveFactor, PositiveFloat, PositiveInt, arguments_of, construct, satisfies
from imoe.engine.hook import Hook, defers_sync, idempotent
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.parallel import persistent_buffers
from imoe.tensors import local


@dataclass
class GradClip:
    """The keys of ``optimizer_config.grad_clip``: a limit on the norm of all gradients, or on each value.

    ``clip_norm_mode``, ``max_grad_l2_norm`` and ``use_scale`` are iMIX's other spelling of the first.
    """

    max_norm: PositiveFloat | None = None
    norm_type: PositiveFloat | Literal['inf'] = 2
    clip_value: PositiveFloat | None = None
    clip_norm_mode: Literal['all'] = 'all'
    max_grad_l2_norm: PositiveFloat | None = None
    use_scale: bool | None = None

    def __post_init__(self) -> None:
        if [self.max_norm, self.clip_value, self.max_grad_l2_norm].count(None) != 2:
            raise ConfigError('', 'give exactly one of max_norm, clip_value and max_grad_l2_norm.')
        if self.norm_type != 2 and self.max_norm is None:
            raise ConfigError('norm_type', 'applies only together with max_norm.')
        self.max_norm = self.max_norm or self.max_grad_l2_norm

    def apply(self, gradients: list[Tensor], norm: float) -> None:
        if self.clip_value:
            torch._foreach_clamp_min_(gradients, -self.clip_value)
            torch._foreach_clamp_max_(gradients, self.clip_value)
        elif self.max_norm and norm + 1e-6 > self.max_norm:  # The same guard as in torch's clip_grad_norm_.
            torch._foreach_mul_(gradients, self.max_norm / (norm + 1e-6))


class OptimizerHook(Hook):
    """Clears the gradients before an update, and applies them after backward. Set by ``optimizer_config``.

    An update whose loss or gradient is not finite on any rank is skipped on all, and leaves no trace in the
    weights, the optimizer or buffers such as BatchNorm's.

    Args:
        grad_clip: The arguments of ``GradClip``.
        max_nonfinite: The run fails after this many such updates in a row.
    """

    priority = 'HIGH'

    def __init__(
        self,
        grad_clip: Annotated[dict[str, Any], arguments_of(GradClip)] | None = None,
        max_nonfinite: PositiveInt = 10,
    ) -> None:
        self._clip = None if grad_clip is None else construct(GradClip, grad_clip, 'grad_clip')
        self._max_nonfinite = max_nonfinite
        self._in_a_row = self._skipped = 0

    @property
    def failing(self) -> bool:
        """Whether values have been non-finite since the last good update, other than by routine overflow."""
        return self._in_a_row > 0

    def before_train(self, runner: Runner) -> None:
        if self._clip and self._clip.use_scale is not None:
            runner.logger.warning('grad_clip.use_scale has no effect: clipping follows unscaling.')
        self._parameters = list(runner.model.parameters())
        self._buffers = persistent_buffers(runner.model)
        runner.failing = self.failing

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        # A forward pass may change a buffer in place, or replace it with one of another shape.
        buffers = (getattr(module, name) for module, name in self._buffers)
        self._backups = [(buffer, None if buffer is None else buffer.detach().clone()) for buffer in buffers]

    @defers_sync
    def after_backward(self, runner: Runner) -> None:
        gradients = [_coalesced(parameter) for parameter in self._parameters if parameter.grad is not None]
        shards = [gradient.values() if gradient.is_sparse else local(gradient) for gradient in gradients]
        if runner.loss_scale != 1 and shards:
            torch._foreach_mul_(shards, 1 / runner.loss_scale)
        runner.step.add_norm('grad_norm', gradients, float(self._clip.norm_type) if self._clip else 2)
        norm = runner.step.sync()['grad_norm']
        runner.skipped = not (math.isfinite(norm) and math.isfinite(runner.metrics['loss']))
        if runner.skipped:
            self._skipped += 1
            self.undo_update(runner)
        else:
            self._in_a_row = 0
            if self._clip and shards:
                self._clip.apply(shards, norm)
            runner.optimizer.step()
        runner.metrics |= {'lr': float(runner.optimizer.param_groups[0]['lr']), 'grad_norm': norm}
        if self._skipped:
            runner.metrics['skipped'] = self._skipped
        runner.step.failed = runner.skipped and not self._is_routine_overflow(runner)
        if runner.step.failed:
            self._count_failure(runner)
        runner.failing = self.failing

    def undo_update(self, runner: Runner) -> None:
        """Undo what this update's forward passes did to the buffers, such as BatchNorm's statistics."""
        for (module, name), (buffer, values) in zip(self._buffers, self._backups, strict=True):
            setattr(module, name, buffer)
            if values is not None:
                buffer.detach().copy_(values)

    def _is_routine_overflow(self, runner: Runner) -> bool:
        return False

    def _count_failure(self, runner: Runner) -> None:
        self._in_a_row += 1
        values = f'loss {runner.metrics["loss"]:.4g}, gradient norm {runner.metrics["grad_norm"]:.4g}'
        runner.logger.warning(f'Iteration {runner.iter + 1} skipped: non-finite values ({values}).')
        if self._in_a_row >= self._max_nonfinite:
            reason = f'{self._in_a_row} updates in a row had a non-finite loss or gradient'
            runner.stop(f'{reason} (optimizer_config.max_nonfinite)', failed=True)

    def state_dict(self) -> dict[str, Any]:
        return {'in_a_row': self._in_a_row, 'skipped': self._skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row, self._skipped = state['in_a_row'], state['skipped']


def _coalesced(parameter: Any) -> Tensor:
    """The gradient. A sparse one is first left with one value per entry, so that it can be clipped."""
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
    return parameter.grad


@dataclass
class LossScaler:
    """The keys of ``fp16``. The rule is that of ``torch.amp.GradScaler``, with a floor.

    torch's class is not used, since it decides on overflow per rank, and pipeline stages would disagree.

    Args:
        loss_scale: ``'dynamic'``, or a fixed scale, which takes none of the other arguments.
        min_scale: An overflow at this scale counts as a non-finite update. Above it, it is routine.
    """

    loss_scale: PositiveFactor | Literal['dynamic'] = 'dynamic'
    init_scale: PositiveFactor = 2.0**16
    growth_factor: Annotated[float, satisfies(lambda x: x > 1, 'a number above 1')] = 2.0
    backoff_factor: Annotated[float, satisfies(lambda x: 0 < x < 1, 'a number between 0 and 1')] = 0.5
    growth_interval: PositiveInt = 2000
    min_scale: PositiveFactor = 1.0

    def __post_init__(self) -> None:
        self.dynamic = self.loss_scale == 'dynamic'
        self.scale = float(self.init_scale if self.dynamic else self.loss_scale)
        if not self.dynamic:
            self.min_scale = self.scale
        if self.scale < self.min_scale:
            raise ConfigError(
                'min_scale', f'found {self.min_scale}, which is above init_scale ({self.init_scale}).'
            )
        self.good_updates = 0

    def update(self, overflow: bool) -> None:
        self.good_updates = 0 if overflow else self.good_updates + 1
        if overflow:
            self.scale = max(self.scale * self.backoff_factor, self.min_scale)
        elif self.dynamic and self.good_updates >= self.growth_interval:
            self.scale = min(self.scale * self.growth_factor, 2.0**127)
            self.good_updates = 0


class Fp16OptimizerHook(OptimizerHook):
    """``OptimizerHook`` for fp16 mixed precision: loss scaling keeps small gradients from underflowing.

    Args:
        fp16: The arguments of ``LossScaler``.
    """

    def __init__(self, fp16: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._scaler = build_loss_scaler(fp16)

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        super().before_train_iter(runner)
        runner.loss_scale = self._scaler.scale

    @defers_sync
    def after_backward(self, runner: Runner) -> None:
        super().after_backward(runner)
        runner.metrics['loss_scale'] = runner.loss_scale
        if math.isfinite(runner.metrics['loss']):  # The scale is not to blame for the forward pass.
            self._scaler.update(overflow=runner.skipped)

    def _is_routine_overflow(self, runner: Runner) -> bool:
        return math.isfinite(runner.metrics['loss']) and runner.loss_scale > self._scaler.min_scale

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {'scale': self._scaler.scale, 'good_updates': self._scaler.good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._scaler.dynamic:
            self._scaler.scale = max(state['scale'], self._scaler.min_scale)
        self._scaler.good_updates = state['good_updates']


def build_loss_scaler(fp16: Mapping[str, Any]) -> LossScaler:
    scaler = construct(LossScaler, fp16, 'fp16')
    unused = [name for name in fp16 if name != 'loss_scale']
    if unused and not scaler.dynamic:
        problem = "has no effect on a fixed loss_scale. Remove it, or use 'dynamic'."
        raise ConfigError(f'fp16.{unused[0]}', problem)
    return scaler
