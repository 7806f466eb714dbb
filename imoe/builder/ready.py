"""Objects that stand in a config where ``dict(type=...)`` would, and are used as they are."""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from imoe.arguments import join_keys
from imoe.config.merging import DELETE
from imoe.config.nesting import check_nesting
from imoe.engine import Hook
from imoe.errors import ConfigError
from imoe.evaluation import Metric
from imoe.parallel import World

_DATA = r'(train|val|test)_data(\.tasks\.[^.]+)?'
_PLACES: dict[str, tuple[type, str]] = {
    'model': (nn.Module, 'a torch.nn.Module'),
    'optimizer': (Optimizer, 'a torch.optim.Optimizer'),
    r'custom_hooks\.\d+': (Hook, 'an imoe.engine.Hook'),
    rf'{_DATA}\.metrics\.\d+': (Metric, 'an imoe.evaluation.Metric'),
    rf'{_DATA}\.dataset': (object, 'a dataset'),
}
_MARK = 'ready '


class Ready:
    """A ``type`` that builds nothing, and gives the user's object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value

    def __deepcopy__(self, memo: dict) -> 'Ready':
        return self

    def __repr__(self) -> str:
        """All that a run saves. It omits the module, so that a script can resume a notebook's run."""
        return _MARK + type(self.value).__name__


def wrap_objects(config: Mapping[str, Any]) -> dict[str, Any]:
    """``config`` with ``dict(type=Ready(...))`` in the place of each object."""
    check_nesting(config)
    return _wrapped(config, '')


def _wrapped(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _wrapped(item, join_keys(key, str(name))) for name, item in value.items()}
    for place, (kind, wanted) in _PLACES.items():
        if value is not None and re.fullmatch(place, key):
            if isinstance(value, type | str) or not isinstance(value, kind):
                found = f'the class {value.__name__}' if isinstance(value, type) else f'{value!r:.80}'
                raise ConfigError(key, f'found {found}, expected dict(type=...) or an object: {wanted}.')
            return {'type': Ready(value), DELETE: True}
    if value is not None and re.fullmatch(_DATA, key):
        raise ConfigError(key, f'found a {type(value).__name__}, expected dict(dataset=..., batch_size=...).')
    if type(value) in (list, tuple):
        return type(value)(_wrapped(item, f'{key}.{index}') for index, item in enumerate(value))
    return value


def check_sections(value: Any, key: str = '') -> None:
    """Refuse arguments for an object, and the record of one that has not been given again."""
    if type(value) in (list, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return
    if any(re.fullmatch(place, key) for place in _PLACES):
        if name := recorded_class(value):
            problem = f'was a {name} built in Python, which a config file cannot hold.'
            raise ConfigError(
                key, f'{problem} Give it to imoe.train again, or describe it as dict(type=...).'
            )
        if object_in(value) is not None and (others := sorted(value.keys() - {'type'})):
            raise ConfigError(f'{key}.{others[0]}', f'has no effect, since {key} is an object.')
    for name, item in value.items():
        check_sections(item, join_keys(key, str(name)))


def recorded(config: dict[str, Any]) -> dict[str, Any]:
    """A config as its run saves it, with the name of its class for each object."""
    return tree_map_only(Ready, repr, config)


def recorded_class(section: Mapping[str, Any]) -> str | None:
    """The name of the class, if this section of a saved config stands for an object."""
    name = section.get('type')
    return name.removeprefix(_MARK) if isinstance(name, str) and name.startswith(_MARK) else None


def object_in(section: Mapping[str, Any] | None) -> Any:
    """The object that a section holds, or None."""
    target = (section or {}).get('type')
    return target.value if isinstance(target, Ready) else None


def class_of(target: Any) -> Any:
    """The class of what a section's ``type`` gives."""
    return type(target.value) if isinstance(target, Ready) else target


@torch.no_grad()
def share_weights(model: nn.Module, world: World) -> None:
    """Give every rank the first one's weights. Each has built its own, and sharding compares none."""
    if world.size == 1:
        return
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            sent = tensor.to(world.device).contiguous()
            dist.broadcast(sent, 0)
            tensor.copy_(sent)


def check_fit(optimizer: Optimizer, model: nn.Module, world: World) -> None:
    """Refuse a user's optimizer that would update other tensors than the model runs on."""
    if world.size > 1 and world.layout.is_sharded:
        problem = 'is an object, and this parallel layout replaces the parameters that it holds.'
        raise ConfigError('optimizer', f'{problem} Give dict(type=...) instead.')
    own = set(model.parameters())
    if any(parameter not in own for group in optimizer.param_groups for parameter in group['params']):
        raise ConfigError('optimizer', "holds parameters that are not the model's. Build it on this model.")


@contextmanager
def borrowing(optimizer: Optimizer, model: nn.Module) -> Iterator[Optimizer]:
    """Name the parameters of each group, and afterwards put back its settings.

    A run that is resumed with the same object would otherwise take a scheduled learning rate for the base.
    """
    names = {parameter: name for name, parameter in model.named_parameters()}
    given = [dict(group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group.update({key: value.clone() for key, value in group.items() if torch.is_tensor(value)})
        group['param_names'] = [names[parameter] for parameter in group['params']]
    try:
        yield optimizer
    finally:
        for group, settings in zip(optimizer.param_groups, given, strict=False):
            group.clear()
            group.update(settings)
