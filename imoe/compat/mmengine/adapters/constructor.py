"""MMEngine's optimizer wrapper constructors, which give ``paramwise_cfg`` MMEngine's meaning."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from mmengine.config import ConfigDict
from mmengine.optim import OptimWrapperDict
from torch import nn
from torch.optim import Optimizer

from imoe.compat.mmengine.adapters.building import building, redirect_logger
from imoe.errors import ConfigError
from imoe.registry import OPTIMIZERS


def adapt(target: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(ConstructorAdapter, target)


class ConstructorAdapter:
    """Runs the constructor and takes the optimizer out of its wrapper."""

    def __init__(
        self, target: Callable[..., Any], optimizer_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None
    ) -> None:
        self._name = target.__name__
        optimizer = optimizer_cfg | {'type': OPTIMIZERS.require(optimizer_cfg['type'], 'type')}
        with building(self._name):
            self._constructor = target(
                optim_wrapper_cfg=ConfigDict(type='OptimWrapper', optimizer=optimizer),
                paramwise_cfg=None if paramwise_cfg is None else ConfigDict(paramwise_cfg),
            )

    def __call__(self, model: nn.Module) -> Optimizer:
        log = redirect_logger()
        level = log.level
        log.setLevel(logging.ERROR)  # It would print each setting of each parameter.
        # It skips frozen parameters, but a hook may unfreeze them, and they then need their settings.
        frozen = [each for each in model.parameters() if each.is_floating_point() and not each.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_(True)
            with building(self._name):
                wrapper = self._constructor(model)
        finally:
            log.setLevel(level)
            for parameter in frozen:
                parameter.requires_grad_(False)
        if isinstance(wrapper, OptimWrapperDict):
            problem = f'{self._name} builds several optimizers, for a train_step. Use optimizer.groups.'
            raise ConfigError('constructor', problem)
        return wrapper if isinstance(wrapper, Optimizer) else wrapper.optimizer
