"""MMEngine's optimizer wrapper constructors, which give ``paramwise_cfg`` MMEngine's meaning."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from mmengine.config import ConfigDict
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapperDict
from torch import nn
from torch.optim import Optimizer

from imoe.compat.mmengine.adapters.building import building, redirect_logger
from imoe.compat.mmengine.table import SEVERAL_OPTIMIZERS
from imoe.errors import ConfigError, suggest
from imoe.logs import logger
from imoe.registry import OPTIMIZERS

_PARAMWISE_KEYS = (
    *(f'{kind}_decay_mult' for kind in ('bias', 'norm', 'dwconv', 'flat')),
    *('custom_keys', 'bias_lr_mult', 'dcn_offset_lr_mult', 'bypass_duplicate'),
)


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
        if type(self._constructor) is DefaultOptimWrapperConstructor:  # Any other has keys of its own.
            _warn_of_idle_keys(self._constructor.paramwise_cfg, model)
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
            problem = f'{self._name} builds several optimizers, for a train_step.'
            raise ConfigError('constructor', f'{problem} {SEVERAL_OPTIMIZERS}.')
        return wrapper if isinstance(wrapper, Optimizer) else wrapper.optimizer


def _warn_of_idle_keys(paramwise: dict[str, Any], model: nn.Module) -> None:
    """MMEngine ignores them without a word, so a config that has them must still run."""
    for key in paramwise:
        if key not in _PARAMWISE_KEYS:
            logger.warning(
                f'paramwise_cfg.{key} has no effect, as in MMEngine. {suggest(key, _PARAMWISE_KEYS)}'
            )
    # MMEngine puts a dot before the name of a parameter that is in no submodule.
    names = [
        name if '.' in name else f'.{name}' for name, _ in model.named_parameters(remove_duplicate=False)
    ]
    for key in paramwise.get('custom_keys', {}):
        if not any(key in name for name in names):
            logger.warning(
                f"paramwise_cfg.custom_keys: {key!r} has no effect, since no parameter's name has it."
            )
