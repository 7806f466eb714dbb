"""What the ``type`` of a section means to MMEngine, and how a native config says the same."""

from collections.abc import Mapping
from typing import Any

import mmengine.registry as theirs

from imoe import registry as ours
from imoe.compat.mmengine.table import HOOK_TABLES, sections_in
from imoe.compat.tree import find, map_leaves

_SPLITS = ('train', 'val', 'test')
_INTERPRETED = {
    'optim_wrapper': theirs.OPTIM_WRAPPERS,
    'model_wrapper_cfg': theirs.MODEL_WRAPPERS,
    **{f'{split}_cfg': theirs.LOOPS for split in _SPLITS},
    **{f'{split}_dataloader.sampler': theirs.DATA_SAMPLERS for split in _SPLITS},
}
_REGISTRIES = {
    'model': (ours.MODELS, theirs.MODELS),
    'dataset': (ours.DATASETS, theirs.DATASETS),
    'metric': (ours.METRICS, theirs.METRICS),
    'hook': (ours.HOOKS, theirs.HOOKS),
    'optimizer': (ours.OPTIMIZERS, theirs.OPTIMIZERS),
}


def with_plain_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which the classes of MMEngine that the translation stands in for have their bare names.

    A config may give them as classes or by longer names. A project's own class of such a name gets its
    module's name in front, so that it is not taken for MMEngine's.
    """
    hooks = dict.fromkeys(sections_in(values, 'default_hooks', 'custom_hooks'), theirs.HOOKS)
    backends = dict.fromkeys(sections_in(values, 'visualizer.vis_backends'), theirs.VISBACKENDS)
    registries = _INTERPRETED | hooks | backends

    def rename(key: str, value: Any) -> Any:
        section, _, name = key.rpartition('.')
        if name != 'type' or section not in registries:
            return value
        cls = _meaning(registries[section], value, _scope(find(values, section), values.get('default_scope')))
        if not isinstance(cls, type) or (section in hooks and cls.__name__ not in HOOK_TABLES):
            return value
        return cls.__name__ if cls.__module__.startswith('mmengine.') else f'{cls.__module__}.{cls.__name__}'

    return map_leaves(dict(values), rename)


def unambiguous(section: dict[str, Any], kind: str, default_scope: str | None) -> dict[str, Any]:
    """``section``, with ``mmengine.`` before its type if imoe has another class of that name."""
    native, registry = _REGISTRIES[kind]
    name, scope = section.get('type'), _scope(section, default_scope)
    if not isinstance(name, str):
        return section
    native.import_from_location()
    own = native.module_dict.get(name)
    if own is None or _meaning(registry, name, scope) in (None, own):
        return section
    return section | {'type': f'mmengine.{name}'}


def hook_class(section: Mapping[str, Any], default_scope: str | None) -> Any:
    return _meaning(theirs.HOOKS, section.get('type'), _scope(section, default_scope))


def _scope(section: Mapping[str, Any], default_scope: str | None) -> str:
    return section.get('_scope_') or default_scope or 'mmengine'


def _meaning(registry: theirs.Registry, name: Any, scope: str) -> Any:
    if not isinstance(name, str):
        return name
    return registry.get(f'{scope}.{name}') or registry.get(name)
