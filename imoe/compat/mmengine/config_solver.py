"""MMEngine's optimizer wrapper, parameter schedulers and training loop."""

import math
from typing import Any

from imoe.compat.mmengine.config_data import has
from imoe.compat.mmengine.config_names import unambiguous
from imoe.compat.mmengine.table import SEVERAL_OPTIMIZERS
from imoe.compat.table import Keys
from imoe.compat.tree import without_defaults

_LOOPS = {'EpochBasedTrainLoop': True, 'IterBasedTrainLoop': False}


def goes_by_epoch(keys: Keys) -> bool:
    loop = keys['train_cfg.type']
    if loop is None:
        return keys['train_cfg.by_epoch']
    if loop not in _LOOPS:
        keys.refuse('train_cfg.type', f'imoe stands in for {" and ".join(_LOOPS)} only')
    return _LOOPS[loop]


def in_updates(keys: Keys, key: str, iterations: float) -> int:
    """MMEngine counts each micro-batch as an iteration, and imoe each update."""
    accumulation = keys.peek('optim_wrapper.accumulative_counts')
    updates = math.ceil(iterations / accumulation)
    if iterations % accumulation and key in keys:
        keys.differ(f'{key} is rounded up to {updates} updates of {accumulation} micro-batches.')
    return updates


def length(keys: Keys, by_epoch: bool) -> dict[str, Any]:
    """How long the run is, and when it evaluates."""
    if by_epoch:
        config: dict[str, Any] = dict(total_epochs=_whole(keys, 'train_cfg.max_epochs'))
    else:
        iterations = _whole(keys, 'train_cfg.max_iters')
        config = dict(by_iter=True, total_iters=in_updates(keys, 'train_cfg.max_iters', iterations))
    if not has(keys, 'val_dataloader'):
        return config
    if keys.peek('train_cfg.dynamic_intervals'):
        keys.warn('train_cfg.dynamic_intervals has no effect: val_interval holds for the whole run.')
    interval = _whole(keys, 'train_cfg.val_interval') if 'train_cfg.val_interval' in keys else None
    begin = keys['train_cfg.val_begin']
    if by_epoch:
        config['eval_epoch_period'] = interval
    else:
        config['eval_iter_period'] = in_updates(keys, 'train_cfg.val_interval', interval or 1000)
    if begin > 1:
        config['eval_begin'] = begin if by_epoch else in_updates(keys, 'train_cfg.val_begin', begin)
    return without_defaults(config, eval_epoch_period=1)


def solver(keys: Keys, by_epoch: bool) -> dict[str, Any]:
    """The optimizer, and all that acts on its gradients and learning rates."""
    config = dict(optimizer=_optimizer(keys)) | _clipping(keys) | _precision(keys)
    accumulation = keys['optim_wrapper.accumulative_counts']
    if accumulation > 1:
        config['gradient_accumulation_steps'] = accumulation
        keys.differ(f'Logs and checkpoints count updates, each of {accumulation} of its iterations.')
        if by_epoch:
            end = 'is dropped' if keys.peek('train_dataloader.drop_last') else 'is shorter'
            keys.warn(
                f"optim_wrapper.accumulative_counts: unless {accumulation} divides an epoch's batches, its "
                f'last update {end}. MMEngine accumulates into the next epoch, so the numbers then differ.'
            )
    if keys['auto_scale_lr.enable']:  # MMEngine's ratio leaves the accumulation out.
        config['auto_scale_lr'] = dict(base_batch_size=keys['auto_scale_lr.base_batch_size'] * accumulation)
    if schedulers := _schedulers(keys):
        config['lr_config'] = dict(policy='ParamSchedulers', schedulers=schedulers, advance_on_skip=True)
        if accumulation > 1:
            config['is_lr_accumulation'] = False
    return config


def _whole(keys: Keys, key: str) -> int:
    """Configs write lengths such as 8e4."""
    value = keys[key]
    if value % 1 != 0:
        keys.reject(key, 'a whole number')
    return int(value)


def _optimizer(keys: Keys) -> dict[str, Any]:
    for key in keys.children('optim_wrapper'):
        if f'{key}.optimizer' in keys:
            keys.refuse(key, f'several optimizer wrappers need a train_step. {SEVERAL_OPTIMIZERS}')
    optimizer = unambiguous(keys['optim_wrapper.optimizer'], 'optimizer', keys.peek('default_scope'))
    constructor = keys['optim_wrapper.constructor']
    paramwise = keys['optim_wrapper.paramwise_cfg']
    if paramwise:
        optimizer['paramwise_cfg'] = paramwise
    if paramwise or constructor:
        optimizer['constructor'] = constructor or 'DefaultOptimWrapperConstructor'
    return optimizer


def _clipping(keys: Keys) -> dict[str, Any]:
    key = 'optim_wrapper.clip_grad'
    if not has(keys, key):
        return {}
    if keys[f'{key}.type'] == 'value':
        return dict(optimizer_config=dict(grad_clip=dict(clip_value=keys[f'{key}.clip_value'])))
    clip = dict(max_norm=keys[f'{key}.max_norm'], norm_type=keys[f'{key}.norm_type'])
    section: dict[str, Any] = dict(grad_clip=without_defaults(clip, norm_type=2))
    if keys[f'{key}.error_if_nonfinite']:
        section['max_nonfinite'] = 1
    return dict(optimizer_config=section)


def _precision(keys: Keys) -> dict[str, Any]:
    wrapper = keys['optim_wrapper.type']
    if wrapper == 'OptimWrapper':
        return {}
    if wrapper != 'AmpOptimWrapper':
        keys.refuse('optim_wrapper.type', 'imoe stands in for OptimWrapper and AmpOptimWrapper only')
    dtype = str(keys['optim_wrapper.dtype'] or 'float16').removeprefix('torch.')
    if dtype not in ('float16', 'bfloat16', 'float32'):
        keys.reject('optim_wrapper.dtype', "'float16', 'bfloat16' or 'float32'")
    if dtype != 'float16':
        return dict(bf16=True) if dtype == 'bfloat16' else {}
    scale = keys['optim_wrapper.loss_scale']
    if isinstance(scale, dict):  # The arguments of torch's GradScaler.
        return dict(fp16=scale if scale.pop('enabled', True) else dict(loss_scale=1.0))
    return dict(fp16=without_defaults(dict(loss_scale=scale), loss_scale='dynamic'))


def _schedulers(keys: Keys) -> list[Any]:
    if 'default_hooks.param_scheduler' in keys and keys.peek('default_hooks.param_scheduler') is None:
        keys.refuse('default_hooks.param_scheduler', 'imoe steps the schedulers. Set param_scheduler=None')
    schedulers = keys['param_scheduler'] or []
    if isinstance(schedulers, dict) and 'type' not in schedulers:
        keys.reject('param_scheduler', 'dict(type=...) or a list of them')
    return [schedulers] if isinstance(schedulers, dict) else list(schedulers)
