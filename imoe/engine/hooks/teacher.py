"""Drive the teacher of a self-distilling model, and stop a run that collapses."""

from collections.abc import Collection
from typing import Any, cast

import torch
from torch import nn

from imoe.engine.hook import Hook
from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.runner import Runner
from imoe.models import Data2VecText
from imoe.parallel.gradients import total_norm
from imoe.tensors import local


def has_teacher(model: nn.Module) -> bool:
    return hasattr(model, 'teacher_pairs')


@torch.no_grad()
def start_teacher(model: Any, loaded: Collection[str]) -> None:
    """Copy the student into each tensor of the teacher that is not among the ``loaded`` names."""
    for name, average, weight in model.teacher_pairs():
        if name not in loaded:
            local(average).copy_(local(weight))


class TeacherHook(Hook):
    """After each update that is not skipped: teacher = decay * teacher + (1 - decay) * student.

    The builder adds it for a model that has ``teacher_pairs()``, such as ``Data2VecText``, whose ``ema`` and
    ``guards`` it reads. It logs ``ema_decay`` (in thousandths), ``model_norm`` and ``ema_norm``, and has the
    model measure ``text_var`` in the updates that are logged.

    Attributes:
        updates: How many steps the teacher has taken.
    """

    priority = 'HIGH'  # Before evaluation.

    def __init__(self) -> None:
        self.updates = 0

    def prepare(self, runner: Runner) -> None:
        self._model = cast(Data2VecText, runner.model)
        _, self._averages, self._weights = zip(*self._model.teacher_pairs(), strict=True)
        self._loggers = [hook for hook in runner.hooks if isinstance(hook, LoggerHook)]

    def before_train_iter(self, runner: Runner) -> None:
        update = runner.iter + 1
        periods = [hook.period for hook in self._loggers if hook.period]
        logged = update == runner.total_iters or any(update % period == 0 for period in periods)
        self._model._compares_texts = logged

    @torch.no_grad()
    def after_train_iter(self, runner: Runner) -> None:
        if not runner.skipped:
            self._guard(runner)
            self.updates += 1
            # Both are sharded alike, so each rank averages what it holds.
            averages, weights = ([local(t) for t in tensors] for tensors in (self._averages, self._weights))
            torch._foreach_lerp_(averages, weights, 1 - self._model.ema.decay_at(self.updates))
        runner._metrics['ema_decay'] = 1000 * self._model.ema.decay_at(self.updates)
        # Each norm reads all the weights again, so they are taken only when they will be written.
        if any(runner._is_due(hook.period) for hook in self._loggers):
            for key, tensors in (('model_norm', self._weights), ('ema_norm', self._averages)):
                parameters = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
                runner.metrics[key] = total_norm(parameters, 2, runner.world)

    def _guard(self, runner: Runner) -> None:
        """The metrics are pooled over all ranks, so all decide alike."""
        guards = self._model.guards
        for key in ('target_var', 'pred_var') if self.updates > guards.after_iters else ():
            if (value := runner._metrics[key]) < (least := getattr(guards, f'min_{key}')):
                reason = f'the features have collapsed: {key} is {value:.3g}, below model.guards.min_{key}'
                runner.stop(
                    f'{reason} ({least}). Try a lower learning rate or a higher model.ema.decay', failed=True
                )

    def state_dict(self) -> dict[str, Any]:
        return {'updates': self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state['updates']
