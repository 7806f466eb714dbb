"""Unscale, clip, and step or skip."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from imoe.arguments import PositiveFactor, PositiveFloat, PositiveInt, arguments_of, construct, satisfies
from imoe.engine.hook import Hook, defers_sync, idempotent
from imoe.engine.runner import Runner
from imoe.errors import ConfigError, RunError
from imoe.parallel import persistent_buffers
from imoe.solver import ClosureStep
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
    weights, the optimizer or buffers such as BatchNorm's. A subclass that overrides ``update_weights`` keeps
    all of that.

    Args:
        grad_clip: The arguments of ``GradClip``.
        max_nonfinite: The run fails after this many such updates in a row.
        fp16: The arguments of ``LossScaler``, which keeps small gradients from underflowing. The config's
            top-level ``fp16`` supplies them.
    """

    priority = 'HIGH'

    def __init__(
        self,
        grad_clip: Annotated[dict[str, Any], arguments_of(GradClip)] | None = None,
        max_nonfinite: PositiveInt = 10,
        *,
        fp16: Mapping[str, Any] | None = None,
    ) -> None:
        self._clip = None if grad_clip is None else construct(GradClip, grad_clip, 'grad_clip')
        self._max_nonfinite = max_nonfinite
        self._loss_scaler = None if fp16 is None else build_loss_scaler(fp16)
        self._in_a_row = self._skipped = 0
        self._norm: float | None = None  # Of this update's latest step.
        self._has_warned = False

    @property
    def failing(self) -> bool:
        """Whether values have been non-finite since the last good update, other than by routine overflow."""
        return self._in_a_row > 0

    def before_train(self, runner: Runner) -> None:
        if self._clip and self._clip.use_scale is not None:
            runner.logger.warning('grad_clip.use_scale has no effect: clipping follows unscaling.')
        if isinstance(runner.optimizer, torch.optim.LBFGS):
            _refuse_pipeline(runner)
        self._parameters = list(runner.model.parameters())
        self._buffers = persistent_buffers(runner.model)
        self._closure_step = ClosureStep(runner.optimizer, runner.world.max)
        runner.failing = self.failing

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        _clear(self._parameters)
        if self._loss_scaler:
            runner.loss_scale = self._loss_scaler.scale
        # A forward pass may change a buffer in place, or replace it with one of another shape.
        buffers = (getattr(module, name) for module, name in self._buffers)
        self._backups = [(buffer, None if buffer is None else buffer.detach().clone()) for buffer in buffers]

    @defers_sync
    def after_backward(self, runner: Runner) -> None:
        runner.skipped = False
        self._norm = None
        steps = []
        with register_optimizer_step_pre_hook(lambda optimizer, *_: steps.append(optimizer)):
            self.update_weights(runner)
        if steps and self._norm is None:
            self._warn_of_direct_step(runner)
        runner.step.sync()
        runner.metrics['lr'] = float(runner.optimizer.param_groups[0]['lr'])
        if self._norm is not None:
            runner.metrics['grad_norm'] = self._norm
        if runner.skipped:
            self._skipped += 1
            self.undo_update(runner)
        else:
            self._in_a_row = 0
        if self._skipped:
            runner.metrics['skipped'] = self._skipped
        runner.step.failed = runner.skipped and not self._is_routine_overflow(runner)
        if runner.step.failed:
            self._count_failure(runner)
        runner.failing = self.failing
        if self._loss_scaler:
            runner.metrics['loss_scale'] = runner.loss_scale
            if math.isfinite(_total_loss(runner)):  # The scale is not to blame for the forward pass.
                self._loss_scaler.update(overflow=runner.skipped)

    def update_weights(self, runner: Runner) -> None:
        """Turn the first pass's gradients into an update. Override it to run more passes or more steps."""
        self.step_optimizer(runner)

    def step_optimizer(self, runner: Runner, parameters: Iterable[Tensor] | None = None) -> float:
        """Unscale and clip the gradients, and step. All ranks must call it.

        If a loss or a gradient is not finite, it sets ``runner.skipped`` instead, and no later call in this
        update steps either.

        Args:
            parameters: Only these are clipped and updated. By default all are.

        Returns:
            The norm of their gradients before clipping.
        """
        chosen = self._parameters if parameters is None else list(parameters)
        norm = self._norm = self._unscale_and_clip(runner, chosen)
        runner.skipped = runner.skipped or not math.isfinite(norm + _total_loss(runner))
        if runner.skipped:
            return norm
        others = [] if parameters is None else set(self._parameters).difference(chosen)
        hidden = {parameter: parameter.grad for parameter in others}
        _clear(others)
        latest_loss = [runner.metrics['loss'], *runner.step.further_losses][-1]
        self._closure_step(latest_loss, lambda: self._closure_pass(runner, chosen, others))
        for parameter, gradient in hidden.items():
            parameter.grad = gradient
        return norm

    def _warn_of_direct_step(self, runner: Runner) -> None:
        settings = {'optimizer_config.grad_clip': self._clip, 'fp16': self._loss_scaler}
        bypassed = ' and '.join(key for key, value in settings.items() if value)
        if bypassed and not self._has_warned:
            self._has_warned = True
            runner.logger.warning(
                f'{type(self).__name__} steps an optimizer itself, so its gradients are not unscaled '
                f'or clipped for {bypassed}. Call self.step_optimizer(runner) instead.'
            )

    def _unscale_and_clip(self, runner: Runner, parameters: list[Any]) -> float:
        if runner.loss_scale != 1 and not runner.step.applied and (every := _gradients(self._parameters)):
            torch._foreach_mul_(_shards(every), 1 / runner.loss_scale)
        runner.step.applied = True
        gradients = _gradients(parameters)
        runner.step.add_norm('grad_norm', gradients, float(self._clip.norm_type) if self._clip else 2)
        norm = runner.step.sync()['grad_norm']
        if self._clip and gradients and math.isfinite(norm):
            self._clip.apply(_shards(gradients), norm)
        return norm

    def _closure_pass(self, runner: Runner, chosen: list[Any], others: Iterable[Any]) -> float:
        """It is too late to skip the step, so a pass that overflows is repeated at a lower loss scale."""
        _refuse_pipeline(runner)
        function, kwargs = runner.step.latest_pass
        while True:
            loss = runner.forward_backward(function, **kwargs)['loss']
            norm = self._unscale_and_clip(runner, chosen)
            if math.isfinite(loss + norm):
                _clear(others)
                return loss
            if not (self._loss_scaler and self._is_routine_overflow(runner)):
                raise RunError(
                    f'Iteration {runner.iter + 1}: the optimizer has moved the weights to where the loss is '
                    f'{loss:.4g} and the gradient norm {norm:.4g}. Resume with a lower learning rate.'
                )
            self._loss_scaler.update(overflow=True)
            runner.loss_scale = self._loss_scaler.scale

    def undo_update(self, runner: Runner) -> None:
        """Undo what this update's forward passes did to the buffers, such as BatchNorm's statistics."""
        for (module, name), (buffer, values) in zip(self._buffers, self._backups, strict=True):
            setattr(module, name, buffer)
            if values is not None:
                buffer.detach().copy_(values)

    def _is_routine_overflow(self, runner: Runner) -> bool:
        scaler = self._loss_scaler
        return bool(scaler and math.isfinite(_total_loss(runner)) and runner.loss_scale > scaler.min_scale)

    def _count_failure(self, runner: Runner) -> None:
        self._in_a_row += 1
        values = f'loss {_total_loss(runner):.4g}, gradient norm {self._norm or 0:.4g}'
        runner.logger.warning(f'Iteration {runner.iter + 1} skipped: non-finite values ({values}).')
        if self._in_a_row >= self._max_nonfinite:
            reason = f'{self._in_a_row} updates in a row had a non-finite loss or gradient'
            runner.stop(f'{reason} (optimizer_config.max_nonfinite)', failed=True)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {'in_a_row': self._in_a_row, 'skipped': self._skipped}
        if self._loss_scaler:
            state |= {'scale': self._loss_scaler.scale, 'good_updates': self._loss_scaler.good_updates}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row, self._skipped = state['in_a_row'], state['skipped']
        if self._loss_scaler and 'scale' in state:  # The run may have been saved without fp16.
            if self._loss_scaler.dynamic:
                self._loss_scaler.scale = max(state['scale'], self._loss_scaler.min_scale)
            self._loss_scaler.good_updates = state['good_updates']


def _refuse_pipeline(runner: Runner) -> None:
    if runner.world.layout.pipeline > 1:
        problem = 'works through a closure, but would see the gradients of one pipeline stage only.'
        raise ConfigError('optimizer.type', f'{type(runner.optimizer).__name__} {problem}')


def _total_loss(runner: Runner) -> float:
    """The sum over this update's passes, which is finite only if each is."""
    return runner.metrics['loss'] + sum(runner.step.further_losses)


def _clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _gradients(parameters: list[Any]) -> list[Tensor]:
    return [_coalesced(parameter) for parameter in parameters if parameter.grad is not None]


def _shards(gradients: list[Tensor]) -> list[Tensor]:
    return [gradient.values() if gradient.is_sparse else local(gradient) for gradient in gradients]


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
    """``OptimizerHook`` with its ``fp16`` required: the class, and so the name, that an fp16 run has."""

    def __init__(self, fp16: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(fp16=fp16, **kwargs)


def build_loss_scaler(fp16: Mapping[str, Any]) -> LossScaler:
    scaler = construct(LossScaler, fp16, 'fp16')
    unused = [name for name in fp16 if name != 'loss_scale']
    if unused and not scaler.dynamic:
        problem = "has no effect on a fixed loss_scale. Remove it, or use 'dynamic'."
        raise ConfigError(f'fp16.{unused[0]}', problem)
    return scaler
