"""The tables in which ``dict(type='Name', ...)`` is looked up.

Register a class of your own with ``@MODELS.register_module()`` and name its module in ``custom_imports``.
"""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import mmengine.registry

from imoe.arguments import check_arguments, check_value, construct, join_keys
from imoe.errors import ConfigError, UserError, suggest

__all__ = [
    'ADAPTERS',
    'DATASETS',
    'HOOKS',
    'LR_SCHEDULERS',
    'METRICS',
    'MODELS',
    'MODEL_TRANSFORMS',
    'OPTIMIZERS',
    'OPTIMIZER_BUILDERS',
    'TASKS',
    'TRANSFORMS',
]


class Registry(mmengine.registry.Registry):
    """MMEngine's registry, which here checks every key before it builds.

    Args:
        name: What the entries are, for messages.
        package: The package whose import registers the built-in entries. It is imported on first use.
        selector: The config key that holds an entry's name.
    """

    def __init__(self, name: str, package: str, selector: str = 'type') -> None:
        super().__init__(name, scope='imoe')
        self._package = package
        self._selector = selector

    def import_from_location(self) -> None:
        importlib.import_module(self._package)

    def get(self, key: str) -> Any:
        """The entry of that name, or None. Unlike MMEngine's, it never imports a dotted name."""
        self.import_from_location()
        return self.module_dict.get(key)

    def lookup(self, cfg: Any, key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Split ``cfg``, found under the config key ``key``, into the entry it names and the arguments."""
        check_value(cfg, dict, key)
        arguments = dict(cfg)
        return self.require(arguments.pop(self._selector, None), join_keys(key, self._selector)), arguments

    def require(self, name: Any, key: str) -> Callable[..., Any]:
        """The entry that the config key ``key`` names. A class may stand in the place of its name."""
        target = self.get(name) if isinstance(name, str) else name
        if not callable(target):
            problem = 'is required.' if name is None else f'no {self.name} is registered as {name!r}.'
            advice = 'A class of your own needs its module named in custom_imports.'
            raise ConfigError(key, f'{problem} {suggest(name or "", self.module_dict)} {advice}')
        return target

    def check(self, cfg: Any, key: str, supplied: Collection[str] = ()) -> None:
        """Raise ``ConfigError`` unless ``cfg`` fits the entry that it names. Builds nothing."""
        check_arguments(*self.lookup(cfg, key), key, supplied)

    def build(self, cfg: Mapping[str, Any], key: str | None = None, **supplied: Any) -> Any:
        """Check and build ``cfg``. Errors name ``key``; ``supplied`` are arguments that no config gives."""
        key = self.name if key is None else key
        target, arguments = self.lookup(cfg, key)
        return construct(target, arguments, key, **supplied)

    def _register_module(self, module: Any, module_name: Any = None, force: bool = False) -> None:
        self.import_from_location()  # Built-in entries first, so that a clash is reported in the user's file.
        names = [module_name] if isinstance(module_name, str) else module_name or [module.__name__]
        for name in names:
            if name in self.module_dict and not (force or _redefines(module, self.module_dict[name])):
                raise UserError(
                    f'{self.name} {name!r} is already registered, by {self.module_dict[name].__module__}. '
                    f'Give the one in {module.__module__} another name, '
                    'or replace the first with register_module(force=True).'
                )
        super()._register_module(module, module_name, force=True)


def _redefines(new: Any, old: Any) -> bool:
    """Whether the same definition has run again, as in a notebook's cell or a module that is reloaded."""
    first, second = ((entry.__module__, getattr(entry, '__qualname__', '<')) for entry in (new, old))
    return first == second and '<' not in first[1]  # Local classes and lambdas share their names.


MODELS = Registry('model', 'imoe.models')
MODEL_TRANSFORMS = Registry('model transform', 'imoe.models')
ADAPTERS = Registry('weight adapter', 'imoe.models')
TASKS = Registry('task', 'imoe.models')
DATASETS = Registry('dataset', 'imoe.data')
TRANSFORMS = Registry('transform', 'imoe.data')
METRICS = Registry('metric', 'imoe.evaluation')
OPTIMIZERS = Registry('optimizer', 'imoe.solver')
OPTIMIZER_BUILDERS = Registry('optimizer constructor', 'imoe.solver')
LR_SCHEDULERS = Registry('LR scheduler', 'imoe.solver', selector='policy')
HOOKS = Registry('hook', 'imoe.engine')
