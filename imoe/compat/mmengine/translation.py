"""An MMEngine config as a whole, with its model and its runtime."""

import difflib
from collections.abc import Mapping
from typing import Any

from imoe.arguments import construct
from imoe.compat.mmengine.config_data import evaluation_data, has, train_data
from imoe.compat.mmengine.config_hooks import hooks
from imoe.compat.mmengine.config_names import unambiguous, with_plain_names
from imoe.compat.mmengine.config_solver import goes_by_epoch, length, solver
from imoe.compat.mmengine.reading import Variables, has_mmengine_keys
from imoe.compat.mmengine.table import ADDABLE_KEYS, RUNNER_KEYS, table_for
from imoe.compat.table import Format, Keys
from imoe.compat.tree import find, without_defaults
from imoe.config.imports import import_modules, locate_imports
from imoe.config.merging import apply_overrides
from imoe.config.settings import KEYS
from imoe.errors import ConfigError, suggest


def own_overrides(variables: Variables, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change the config before it is translated. The others are imoe's, and follow."""
    own = {}
    for key, value in overrides.items():
        name = key.partition('.')[0]
        if name in RUNNER_KEYS:
            own[key] = value
        elif name not in KEYS and name in variables.values:
            problem = 'setting it has no effect, since the Runner does not read it.'
            raise ConfigError(name, f'{problem} Set the keys that were computed from it instead.')
        elif name not in KEYS:
            raise ConfigError(name, f'unknown key. {suggest(name, RUNNER_KEYS | KEYS)}')
    return own


def prepare(variables: Variables, overrides: Mapping[str, Any]) -> tuple[Format, dict[str, Any], list[str]]:
    """The format with this config's table, the values to translate, and warnings about its variables."""
    values = apply_overrides(dict(variables.values), overrides, [])
    if values.get('custom_imports') is not None:  # What a name means depends on what they register.
        imports = locate_imports(values['custom_imports'], variables.folders)
        construct(import_modules, imports, 'custom_imports')
    if isinstance(backend := find(values, 'visualizer.vis_backends'), dict):
        values['visualizer']['vis_backends'] = [backend]
    values = with_plain_names(values)
    unread = [name for name in values if name not in {*RUNNER_KEYS, *ADDABLE_KEYS, *variables.helpers}]
    table = table_for(values, variables.helpers)
    found = Format('MMEngine', table, '', has_mmengine_keys, translate, '--cfg-options')
    return found, values, [warning for name in unread if (warning := _suspicion(name))]


def translate(keys: Keys, world_size: int) -> dict[str, Any]:
    """The native config that trains as MMEngine's Runner would."""
    config: dict[str, Any] = dict(model=_model(keys))
    if any(has(keys, key) for key in ('train_dataloader', 'train_cfg', 'optim_wrapper')):
        by_epoch = goes_by_epoch(keys)
        config['train_data'] = train_data(keys, by_epoch)
        config |= solver(keys, by_epoch) | length(keys, by_epoch)
        config |= hooks(keys, config.get('total_epochs'))
    else:
        for key in ('default_hooks', 'custom_hooks', 'visualizer'):
            keys.ignore(key, 'the config does not train, and `imoe test` calls no hooks')
    if has(keys, 'val_dataloader'):
        config['val_data'] = evaluation_data(keys, 'val')
    if has(keys, 'test_dataloader'):
        config['test_data'] = evaluation_data(keys, 'test')
        if 'val_data' not in config:
            config['test_data']['is_run_eval'] = False
    if keys.peek('val_cfg.fp16') or keys.peek('test_cfg.fp16'):
        keys.differ('Evaluation is in float32 unless the weights are sharded, whatever val_cfg.fp16 says.')
    return config | _start(keys) | _runtime(keys, world_size)


def _suspicion(name: str) -> str | None:
    """MMEngine ignores a variable that it does not know, so this is no error."""
    if name in KEYS:
        return f"{name} has no effect, as in MMEngine. To set imoe's key of that name, use --cfg-options."
    if near := difflib.get_close_matches(name, RUNNER_KEYS | ADDABLE_KEYS, n=1, cutoff=0.88):
        return f'{name} has no effect, as in MMEngine. Did you mean {near[0]!r}?'
    return None


def _model(keys: Keys) -> dict[str, Any]:
    model = unambiguous(keys['model'], 'model', keys.peek('default_scope'))
    if 'data_preprocessor' not in model and keys['data_preprocessor'] is not None:
        model['data_preprocessor'] = keys['data_preprocessor']
    return model


def _start(keys: Keys) -> dict[str, Any]:
    path = keys['load_from']
    if keys['resume']:
        return dict(resume_from=path or True)
    return dict(load_from=path) if path else {}


def _runtime(keys: Keys, world_size: int) -> dict[str, Any]:
    if keys.peek('sync_bn') and world_size > 1:
        keys.refuse('sync_bn', 'imoe does not convert BatchNorm layers. Build the model with SyncBN')
    if keys.peek('randomness.deterministic'):
        keys.warn('randomness.deterministic has no effect: imoe leaves the choice of GPU kernels to torch.')
    if keys['activation_checkpointing']:
        keys.differ('Activation checkpointing covers the whole model, not the named modules.')
    distributed = keys.copy_to('dist_params')
    if keys.peek('env_cfg.dist_cfg.backend') != 'nccl':
        distributed['backend'] = keys['env_cfg.dist_cfg.backend']
    wrapper = 'model_wrapper_cfg.' if has(keys, 'model_wrapper_cfg') else ''
    runtime = dict(
        default_scope=keys['default_scope'],
        compile=keys['compile'],
        recompute=bool(keys['activation_checkpointing']),
        find_unused_parameters=keys[f'{wrapper}find_unused_parameters'],
        dist_params=distributed or None,
    )
    defaults = dict.fromkeys(('compile', 'recompute', 'find_unused_parameters'), False)
    return without_defaults(runtime, default_scope='mmengine', **defaults) | keys.copy_to('')
