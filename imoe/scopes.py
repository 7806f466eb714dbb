"""Look names up in MMEngine's registries, which form a tree with a scope for each project.

MMEngine imports whatever a ``type`` or a scope names. A saved config must not, so it is built under
``without_imports``.
"""

import importlib
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mmengine.registry.registry as resolver
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.registry import DefaultScope, Registry

from imoe.errors import ConfigError

ROOT = 'mmengine'
_OURS = 'imoe-'  # Begins the name of each DefaultScope that is made here.


def current_scope() -> str:
    current = DefaultScope.get_current_instance()
    return current.scope_name if current else ROOT


def set_scope(scope: str) -> None:
    """Make ``scope`` MMEngine's default scope in this process. It imports nothing."""
    if scope != current_scope():
        DefaultScope.get_instance(f'{_OURS}{uuid.uuid4()}', scope_name=scope)


def import_scope(scope: str | None) -> None:
    """Import the registries of a config's ``default_scope``, and make it the default.

    Without one, an earlier run's scope ends, but one that the user's code has set stays.
    """
    if scope is None:
        current = DefaultScope.get_current_instance()
        if current and current.instance_name.startswith(_OURS):
            set_scope(ROOT)
        return
    if not scope.isidentifier():
        raise ConfigError('default_scope', f"found {scope!r}, expected a name such as 'mmpretrain'.")
    try:
        importlib.import_module(f'{scope}.registry')
    except ImportError as error:
        if not any(registry.scope == scope for root in _roots() for registry in tree_of(root)):
            problem = f'no registry has the scope {scope!r}, and importing {scope}.registry failed: {error}.'
            raise ConfigError('default_scope', problem) from None
    set_scope(scope)


def tree_of(registry: Registry) -> Iterator[Registry]:
    """The registry and all its descendants."""
    yield registry
    for child in registry.children.values():
        yield from tree_of(child)


def visible(root: Registry, scope: str) -> dict[str, Any]:
    """The entries that a name without a scope can mean there: the scope's own, then its ancestors'."""
    registry: Any = next((each for each in tree_of(root) if each.scope == scope), root)
    registry.import_from_location()
    entries: dict[str, Any] = {}
    while registry is not None:
        entries = registry.module_dict | entries
        registry = registry.parent
    return entries


def find(root: Registry, name: str) -> Any:
    """The entry for ``NAME``, ``SCOPE.NAME`` or a registered class's ``module.NAME``, or None.

    ``mmengine.NAME`` is what MMEngine finds for ``NAME``, so the default scope comes first there too.
    """
    scope, _, plain = name.rpartition('.')
    if scope in ('', ROOT):
        return visible(root, current_scope()).get(plain)
    if scope == current_scope() or any(registry.scope == scope for registry in tree_of(root)):
        return visible(root, scope).get(plain)
    return _registered_as(name, [root])


def import_project(name: str) -> None:
    """Import the registries of the OpenMMLab project, if any, that a name has as its scope."""
    scope = name.partition('.')[0]
    if scope in MODULE2PACKAGE:
        with suppress(ImportError):
            resolver.import_module(f'{scope}.registry')


def holds(root: Registry, entry: Any) -> bool:
    """Whether the entry is registered in the tree, under any name."""
    return any(entry is other for registry in tree_of(root) for other in registry.module_dict.values())


@contextmanager
def without_imports(scope: Any) -> Iterator[None]:
    """A block with ``scope`` as the default, in which names mean only registered classes.

    The registries of a package that is imported already may still fill themselves. MMEngine has no setting
    for this, and constructors build their parts through it, so its two ways to import are replaced.
    """
    originals = resolver.import_module, resolver.get_object_from_string
    resolver.import_module = _import_from_known_package
    resolver.get_object_from_string = lambda name: _registered_as(name, _roots())
    try:
        with DefaultScope.overwrite_default_scope(scope if isinstance(scope, str) else None):
            with suppress(ImportError):
                _import_from_known_package(f'{current_scope()}.registry')
            yield
    finally:
        resolver.import_module, resolver.get_object_from_string = originals


def _import_from_known_package(name: str) -> Any:
    package = name.partition('.')[0]
    scopes = {registry.scope for root in _roots() for registry in tree_of(root)}
    if package not in sys.modules or package not in {*scopes, *MODULE2PACKAGE}:
        locations = (place for root in _roots() for each in tree_of(root) for place in each._locations)
        if name not in locations:
            raise ImportError(f'A saved config imports nothing, and so not {name}.')
    return importlib.import_module(name)


def _registered_as(path: str, roots: list[Registry]) -> Any:
    """A class that a config gave in place of its name is saved as ``module.NAME``."""
    module, _, name = path.rpartition('.')
    for registry in (registry for root in roots for registry in tree_of(root)):
        if registry.scope == module.partition('.')[0]:
            registry.import_from_location()
        for entry in registry.module_dict.values():
            if (getattr(entry, '__module__', None), getattr(entry, '__name__', None)) == (module, name):
                return entry
    return None


def _roots() -> list[Registry]:
    return [value for value in vars(sys.modules['mmengine.registry']).values() if isinstance(value, Registry)]
