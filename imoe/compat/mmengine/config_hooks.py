"""MMEngine's hooks and visualizer backends. Those that imoe has counterparts of become its settings."""

import inspect
from typing import Any

from mmengine.hooks import CheckpointHook

from imoe.compat.mmengine.config_data import has
from imoe.compat.mmengine.config_names import hook_class, unambiguous
from imoe.compat.mmengine.config_solver import in_updates
from imoe.compat.mmengine.table import HOOK_TABLES
from imoe.compat.table import Keys
from imoe.compat.tree import without_defaults

_MODES = {'greater': 'max', 'less': 'min'}
_SWITCHES = ('enable', 'draw')
_TRACKERS = {
    'WandbVisBackend': ('WandbLoggerHook', ['init_kwargs']),
    'MLflowVisBackend': ('MLflowLoggerHook', ['tracking_uri', 'exp_name', 'run_name', 'tags']),
}


def hooks(keys: Keys, epochs: int | None) -> dict[str, Any]:
    """``epochs`` is the length of a run by epoch."""
    built_in, custom = _sort(keys)
    has_tensorboard, trackers = _backends(keys)
    logger = built_in.get('LoggerHook')
    interval = keys[f'{logger}.interval'] if logger else 10
    logging = dict(period=in_updates(keys, f'{logger}.interval', interval), tensorboard=has_tensorboard)
    keys.differ("Logged values are one update's, and are not averaged over a window.")

    saver = built_in.get('CheckpointHook')
    if saver:
        saving = _periods(keys, saver, epochs) | _best(keys, saver)
    else:
        is_off = 'default_hooks.checkpoint' in keys and keys.peek('default_hooks.checkpoint') is None
        saving = without_defaults(dict(epoch_period=epochs if is_off else None)) | dict(best_metric=None)
    keys.differ("Checkpoints are imoe's folders, not .pth files, and the end of a run is always saved.")
    config = dict(log_config=without_defaults(logging, tensorboard=True), checkpoint_config=saving)
    return config | without_defaults(dict(custom_hooks=custom + trackers), custom_hooks=[])


def _sort(keys: Keys) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """The key of each hook that imoe stands in for, by its type, and the sections of all others."""
    built_in: dict[str, str] = {}
    custom = []
    for key in [*keys.children('default_hooks'), *keys.children('custom_hooks')]:
        hook = keys.peek(key)
        if hook is None:
            continue
        kind = hook.get('type')
        name = str(getattr(kind, '__name__', kind))
        if str(kind) in built_in:
            keys.refuse(f'{key}.type', f'{built_in[name]} is one already, and imoe has only one')
        if str(kind) in HOOK_TABLES:
            built_in[name] = key
        elif key != 'default_hooks.visualization' or not _is_idle_visualization(keys, name, hook):
            custom.append(unambiguous(keys[key], 'hook', keys.peek('default_scope')))
    return built_in, custom


def _is_idle_visualization(keys: Keys, name: str, hook: dict[str, Any]) -> bool:
    """OpenMMLab's base configs have such a hook, which draws nothing unless it is switched on."""
    if not name.endswith('VisualizationHook'):
        return False
    cls = hook_class(hook, keys.peek('default_scope'))
    if cls is None:  # Its project is not installed.
        return not any(map(hook.get, _SWITCHES))
    parameters = inspect.signature(cls).parameters
    switches = [hook.get(switch, parameters[switch].default) for switch in _SWITCHES if switch in parameters]
    return bool(switches) and not any(switches)


def _backends(keys: Keys) -> tuple[bool, list[dict[str, Any]]]:
    """Whether TensorBoard is among them, and the hooks for the experiment trackers."""
    has_tensorboard = False
    trackers = []
    for key in keys.children('visualizer.vis_backends'):
        kind = keys.peek(key).get('type')
        if kind == 'TensorboardVisBackend':
            has_tensorboard = bool(keys[f'{key}.type'])
        elif kind in _TRACKERS:
            hook, arguments = _TRACKERS[keys[f'{key}.type']]
            trackers.append(without_defaults({'type': hook, **{n: keys[f'{key}.{n}'] for n in arguments}}))
        elif kind != 'LocalVisBackend':
            keys.warn(f'{key} has no effect: imoe has no logger for {kind}.')
    return has_tensorboard, trackers


def _periods(keys: Keys, saver: str, epochs: int | None) -> dict[str, Any]:
    interval = keys[f'{saver}.interval']
    by_epoch = keys[f'{saver}.by_epoch']
    saving = dict(epoch_period=epochs)
    if interval > 0 and not by_epoch:
        saving['iter_period'] = in_updates(keys, f'{saver}.interval', interval)
    elif interval > 0 and epochs:
        saving['epoch_period'] = interval
    elif interval > 0:
        keys.warn(f'{saver}.by_epoch is True in a run by iteration, so only its end is saved.')
    kept = keys[f'{saver}.max_keep_ckpts']
    if kept and kept > 0:
        saving['max_num_checkpoints'] = kept
    if keys.peek(f'{saver}.out_dir'):
        keys.warn(f'{saver}.out_dir has no effect: checkpoints are saved in work_dir.')
    return without_defaults(saving, epoch_period=1)


def _best(keys: Keys, saver: str) -> dict[str, Any]:
    metrics = _as_list(keys[f'{saver}.save_best']) if has(keys, 'val_dataloader') else []
    if not metrics:
        return dict(best_metric=None)
    metric = metrics[0]
    if len(metrics) > 1:
        keys.warn(f'{saver}.save_best: imoe keeps one best checkpoint, which follows {metric}.')
    rules = _as_list(keys[f'{saver}.rule'])
    if not rules and metric == 'auto':
        return dict(best_metric=metric)
    rule = rules[0] if rules else _inferred_rule(keys, saver, metric)
    if rule not in _MODES:
        keys.reject(f'{saver}.rule', f"'greater' or 'less' for {metric}")
    return dict(best_metric=metric, best_mode=_MODES[rule])


def _inferred_rule(keys: Keys, saver: str, metric: str) -> str | None:
    words = {name: keys[f'{saver}.{name}'] for name in ('greater_keys', 'less_keys')}
    try:
        return CheckpointHook(save_best=metric, **words).rules[0]
    except ValueError:
        return None


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
