"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from imoe.arguments import Fraction
from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.layers import copied_modules
from imoe.parallel import persistent_buffers
from imoe.protocols import AveragesWeights, ignores_weights, offers
from imoe.registry import HOOKS
from imoe.tensors import local


@HOOKS.register_module()
class EMAHook(Hook):
    """After each update that is not skipped: average = decay * average + (1 - decay) * weights.

    The average starts at the initial weights and is kept in fp32 or better, sharded as the weights are. It
    covers the trainable parameters and the saved floating-point buffers, such as BatchNorm's statistics.

    Args:
        decay: The share of the old average that is kept.
        evaluate: Whether evaluation, and so ``best`` and ``imoe test``, use the average.

    Attributes:
        averages: By the name of the parameter or buffer.
    """

    priority = 'ABOVE_NORMAL'  # Before evaluation.
    watched = False

    def __init__(self, decay: Fraction = 0.999, evaluate: bool = True) -> None:
        self.decay = decay
        self.evaluate = evaluate
        self._loaded: set[str] = set()

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._parameters = dict(runner.model.named_parameters())
        self._weights = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._model, self._groups = runner.model, runner.optimizer.param_groups
        self._optimized = 0
        prefixes = {module: f'{name}.' if name else '' for name, module in runner.model.named_modules()}
        copies = copied_modules(runner.model)  # A teacher's weights are not averaged, so nor are its buffers.
        self._places = {
            prefixes[module] + name: (module, name)
            for module, name in persistent_buffers(runner.model)
            if module not in copies
        }
        self.averages = {name: _fp32_copy(tensor) for name, tensor in self._tensors().items()}
        self._aliases = self._find_aliases(runner.model)
        self._follow_optimizer()
        if self.evaluate:
            if sum(offers(hook, AveragesWeights) and hook.evaluate for hook in runner.hooks) > 1:
                problem = 'only one average can be evaluated. Set evaluate=False in the other EMA hooks.'
                raise ConfigError(f'{self.name}.evaluate', problem)
            runner.around_val.append(self.swapped_in)

    def before_train(self, runner: Runner) -> None:
        runner.resources.enter_context(runner.optimizer.register_step_pre_hook(self._follow_optimizer))
        for name, tensor in self._tensors().items():
            if name not in self._loaded:
                self.averages[name] = _fp32_copy(tensor)

    @torch.no_grad()
    def after_train_iter(self, runner: Runner) -> None:
        if runner.skipped:
            return
        buffers = self._buffers()
        self._follow_shapes(buffers)
        tensors = self._weights | buffers
        if tensors:
            averages = [local(self.averages[name]) for name in tensors]
            values = [local(t).to(a.dtype) for t, a in zip(tensors.values(), averages, strict=True)]
            torch._foreach_lerp_(averages, values, 1 - self.decay)
        for name, buffer in buffers.items():
            # A mask may hold infinities, whose interpolation is NaN.
            average = local(self.averages[name])
            average.copy_(average.where(average.isfinite(), local(buffer)))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the model has the averaged weights and buffers."""
        buffers = self._buffers()
        self._follow_shapes(buffers)
        with ExitStack() as undo:
            for name, weight in self._weights.items():
                shard = local(weight).detach()
                undo.callback(shard.copy_, shard.to('cpu', copy=True))
                shard.copy_(local(self.averages[name]))
            # Not in place: a buffer may be an expanded view, or a forward pass may replace it.
            for name, buffer in buffers.items():
                undo.callback(setattr, *self._places[name], buffer)
                setattr(*self._places[name], self.averages[name].to(buffer.dtype, copy=True))
            yield

    def state_dict(self) -> dict[str, Any]:
        self._follow_optimizer()
        averages = {name: self.averages[name] for name in self._tensors() if name in self.averages}
        aliases = {name: averages[first] for name, first in self._aliases.items() if first in averages}
        return {'averages': averages | aliases}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = self.averages.keys() & state['averages'].keys()
        for name in self._loaded:
            self.averages[name].copy_(state['averages'][name])

    def _follow_optimizer(self, *_: Any) -> None:
        """The average of a weight that a hook has unfrozen starts at the value that it had all along."""
        count = sum(len(group['params']) for group in self._groups)
        if count == self._optimized:
            return
        self._optimized = count
        optimized = {parameter for group in self._groups for parameter in group['params']}
        for name, parameter in self._parameters.items():
            if parameter in optimized and name not in self._weights:
                self._weights[name] = parameter
                self.averages[name] = _fp32_copy(parameter)
        self._aliases = self._find_aliases(self._model)

    def _tensors(self) -> dict[str, Tensor]:
        return self._weights | self._buffers()

    def _buffers(self) -> dict[str, Tensor]:
        """Looked up anew each time, since a forward pass may replace a buffer."""
        found = {name: getattr(*place) for name, place in self._places.items()}
        return {name: b for name, b in found.items() if b is not None and b.is_floating_point()}

    def _follow_shapes(self, buffers: dict[str, Tensor]) -> None:
        """The average of a buffer that is new, or has another shape, starts at its present value."""
        for name, buffer in buffers.items():
            if name not in self.averages or self.averages[name].shape != buffer.shape:
                self.averages[name] = _fp32_copy(buffer)

    def _find_aliases(self, model: nn.Module) -> dict[str, str]:
        """The further names of tied tensors, each with the name of its average. All of them are saved."""
        first = {tensor: name for name, tensor in self._tensors().items()}
        every: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        every.update(model.named_buffers(remove_duplicate=False))
        return {name: first[t] for name, t in every.items() if t in first and name not in self.averages}


def _fp32_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
