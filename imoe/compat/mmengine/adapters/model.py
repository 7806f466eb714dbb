"""MMEngine's ``BaseModel``. It is not wrapped, so its parameters keep their names."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.dist import is_distributed
from mmengine.model import BaseModel, BaseModule
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement
from torch import nn
from torch.distributed.fsdp import FSDPModule

from imoe import scopes
from imoe.compat.mmengine.adapters.building import building, factory, overrides
from imoe.compat.mmengine.adapters.runtime import MMEngineRuntimeHook
from imoe.engine import Hook
from imoe.errors import UserError
from imoe.logs import logger
from imoe.protocols import ModelOutput


def adapt(target: Callable[..., Any]) -> Callable[..., Any]:
    if not (inspect.isclass(target) and _takes_mode(target)):
        return target  # An ordinary model, which may meet imoe's contracts.
    _check_class(target)
    return factory(target)


def adapt_object(model: nn.Module) -> None:
    """Give the model the methods below, through a subclass of the same name."""
    if not isinstance(model, BaseModule) or isinstance(model, _Initializes):
        return
    has_init_cfg = any(getattr(module, 'init_cfg', None) for module in model.modules())
    if has_init_cfg or _takes_mode(type(model)) or scopes.holds(MODELS, type(model)):
        model.__class__ = _subclass(model.__class__)


def _takes_mode(cls: Any) -> bool:
    """Whether it is a ``BaseModel`` that is called as in MMEngine. One written for imoe has no ``mode``."""
    if not issubclass(cls, BaseModel):
        return False
    return 'mode' in inspect.signature(cls.forward).parameters or scopes.holds(MODELS, cls)


@functools.cache
def _subclass(cls: type) -> type:
    methods = _Initializes
    if _takes_mode(cls):
        _check_class(cls)
        methods = _Steps
        if overrides(cls, BaseModel, 'test_step'):
            logger.warning(f'{cls.__name__}.test_step is never called: `imoe test` uses val_step.')
    return type(cls.__name__, (methods, cls), {'__module__': cls.__module__, '_own_class': cls})


def _empty(cls: type) -> Any:
    return object.__new__(_subclass(cls))


def _check_class(cls: type) -> None:
    if overrides(cls, BaseModel, 'train_step'):
        raise UserError(
            f'{cls.__name__} overrides train_step, which imoe would never call: the engine runs backward, '
            "and a hook steps the optimizer. Compute the losses in forward(mode='loss'), and move the rest "
            'into OptimizerHook.update_weights, where runner.forward_backward() runs further passes. '
            'docs/tutorials/own-step.md shows how.'
        )


class _Initializes:
    def initialize_for_training(self: Any) -> None:
        if not self.is_init:
            with building(f'{type(self).__name__}.init_weights'):
                self.init_weights()

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _empty, (self._own_class,), self.__getstate__()  # pickle could not import the subclass.

    def _dump_init_info(self) -> None:
        """MMEngine would print three lines for each parameter."""


class _Steps(_Initializes):
    def run_batch(self: Any, batch: Any, forward: Callable[..., Any]) -> Any:
        """``train_step`` up to the loss, or else ``val_step``."""
        if not (self.training or torch.is_grad_enabled()):
            with _in_float32(self):
                return _validation_output(self.val_step(batch))
        data = self.data_preprocessor(batch, True)
        if overrides(type(self), BaseModel, '_run_forward') and not is_distributed():
            losses = self._run_forward(data, mode='loss')
        else:  # As MMEngine's DDP wrapper does.
            losses = forward(**data, mode='loss') if isinstance(data, dict) else forward(*data, mode='loss')
        if not isinstance(losses, Mapping):
            found = f"forward(mode='loss') returned a {type(losses).__name__}"
            raise UserError(f'model: {found}, expected a dict of losses.')
        loss, logged = self.parse_losses(losses)
        if not isinstance(loss, torch.Tensor):
            raise UserError(f"model: forward returned {', '.join(losses)}, but no name with 'loss' in it.")
        return {**logged, 'loss': loss}

    def classify_pixels(self: Any, pixels: torch.Tensor) -> Any:
        data = self.data_preprocessor({'inputs': pixels}, False)
        return self(data['inputs'], None, mode='tensor')

    def training_hooks(self) -> list[Hook]:
        """Its parts may ask the current ``MessageHub`` for the iteration, or give it values to log."""
        return [MMEngineRuntimeHook()]


def _in_float32(model: nn.Module) -> AbstractContextManager:
    """MMEngine validates without autocast, and metrics and hooks count on that: numpy has no bfloat16."""
    weights = list(model.parameters())
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights)
    if is_sharded or is_half or not weights:  # FSDP gathers its weights in half precision.
        return nullcontext()
    return torch.autocast(weights[0].device.type, enabled=False)


def _validation_output(outputs: Any) -> ModelOutput:
    """A last element that holds only ``loss`` is no prediction, but a dict of validation losses."""
    last = outputs[-1] if isinstance(outputs, list | tuple) and outputs else None
    if not (isinstance(last, BaseDataElement) and last.keys() == ['loss']):
        return ModelOutput({}, predictions=outputs)
    values = {
        name: (torch.stack(value) if isinstance(value, list) else value).mean()
        for name, value in last.get('loss').items()
    }
    total: Any = sum(value for name, value in values.items() if 'loss' in name)
    return ModelOutput({}, values | {'val_loss': total}, predictions=outputs[:-1])
