"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from imoe.arguments import Fraction
from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.registry import HOOKS
from imoe.tensors import local


@HOOKS.register_module()
class EMAHook(Hook):
    """After each update that is not skipped: average = decay * average + (1 - decay) * weights.

    The average starts at the initial weights and is kept in fp32 or better, sharded as the weights are. It
    covers the trainable parameters; buffers are shared with the model.

    Args:
        decay: The share of the old average that is kept.
        evaluate: Whether evaluation, and so ``best`` and ``tools/test.py``, use the average.

    Attributes:
        averages: By parameter name.
    """

    priority = 'ABOVE_NORMAL'  # Before evaluation.

    def __init__(self, decay: Fraction = 0.999, evaluate: bool = True) -> None:
        self.decay, self.evaluate = decay, evaluate
        self._loaded: set[str] = set()

    def prepare(self, runner: Runner) -> None:
        self._weights = {name: p for name, p in runner.model.named_parameters() if p.requires_grad}
        self.averages = {
            name: torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
            for name, weight in self._weights.items()
        }
        first = {weight: name for name, weight in self._weights.items()}
        every = runner.model.named_parameters(remove_duplicate=False)
        # A tied weight is saved under each of its names.
        self._aliases = {name: first[weight] for name, weight in every if weight in first}
        if self.evaluate:
            if sum(isinstance(hook, EMAHook) and hook.evaluate for hook in runner.hooks) > 1:
                problem = 'only one average can be evaluated. Set evaluate=False in the other EMA hooks.'
                raise ConfigError(f'{self.name}.evaluate', problem)
            runner.around_val.append(self.swapped_in)

    @torch.no_grad()
    def before_train(self, runner: Runner) -> None:
        for name in self.averages.keys() - self._loaded:
            self.averages[name].copy_(self._weights[name])

    @torch.no_grad()
    def after_train_iter(self, runner: Runner) -> None:
        if self.averages and not runner.skipped:
            averages = [local(average) for average in self.averages.values()]
            weights = [local(w).to(a.dtype) for w, a in zip(self._weights.values(), averages, strict=True)]
            torch._foreach_lerp_(averages, weights, 1 - self.decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        weights = {name: local(weight).detach() for name, weight in self._weights.items()}
        originals = {name: weight.to('cpu', copy=True) for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.copy_(local(self.averages[name]))
            yield
        finally:
            for name, weight in weights.items():
                weight.copy_(originals[name])

    def state_dict(self) -> dict[str, Any]:
        return {'averages': {name: self.averages[first] for name, first in self._aliases.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = self.averages.keys() & state['averages'].keys()
        for name in self._loaded:
            self.averages[name].copy_(state['averages'][name])
