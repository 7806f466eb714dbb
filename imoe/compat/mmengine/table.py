"""The keys that MMEngine's Runner reads, as of version 0.10.7.

What a hook or a visualizer's backend takes depends on its type, so each config gets a table of its own.
"""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from imoe.arguments import NonNegativeInt, PositiveFloat, PositiveInt
from imoe.compat.table import REQUIRED, Rule, Table, alike, copied, mapped, no_effect, only, under
from imoe.compat.tree import entries, find
from imoe.config.settings import KEYS

SEVERAL_OPTIMIZERS = (
    'Use optimizer.groups, and step them in OptimizerHook.update_weights, as in docs/tutorials/own-step.md'
)
_Path = str | os.PathLike | None
_Names = str | list[str] | None
_SCOPE = no_effect('the section is translated, not built')
_IN_WORK_DIR = no_effect('imoe writes to work_dir, and checkpoint_config.mirror takes a URL')
_PLACES = alike('out_dir file_client_args backend_args', _IN_WORK_DIR)


def _typed(kind: Rule, /, *tables: Table, **more: Rule) -> dict[str, Rule]:
    rules = {name: rule for table in (*tables, more) for name, rule in table.items()}
    return {'type': kind, '_scope_': _SCOPE, **rules}


def _dataloader(split: str) -> dict[str, Rule]:
    data = f'{split}_data'
    own_order = "the order follows from the run's seed, so that a resume can seek"
    sampler = _typed(
        only('DefaultSampler', 'InfiniteSampler', because=own_order),
        shuffle=mapped(bool, True, f'{data}.shuffle', 'evaluation reads its data in order'),
        seed=no_effect(own_order),
        round_up=no_effect('imoe repeats no sample to fill the ranks'),
    )
    return under(
        f'{split}_dataloader',
        under('sampler', sampler),
        alike(
            'persistent_workers prefetch_factor timeout multiprocessing_context pin_memory_device '
            'disable_subprocess_warning',
            no_effect('imoe manages its own workers'),
        ),
        dataset=mapped(dict, REQUIRED, f'{data}.dataset'),
        batch_size=mapped(PositiveInt, 1, f'{data}.batch_size'),
        num_workers=mapped(NonNegativeInt, 0, f'{data}.num_workers'),
        pin_memory=mapped(bool, None, f'{data}.pin_memory', 'there are no workers'),
        collate_fn=mapped(dict | Callable, dict(type='pseudo_collate'), f'{data}.collate_fn'),
        shuffle=mapped(bool | None, False, f'{data}.shuffle', 'the sampler or the evaluation sets the order'),
        drop_last=mapped(bool, False, f'{data}.drop_last', 'only training by epoch drops samples'),
        batch_sampler=only(None, because='imoe batches samples in their seeded order. Set it to None'),
        worker_init_fn=only(None, because='imoe seeds each sample, whichever worker reads it'),
        num_batch_per_epoch=only(None, because="shorten the dataset instead, as with BaseDataset's indices"),
    )


_CLIP = dict(
    type=mapped(Literal['norm', 'value'], 'norm', 'optimizer_config.grad_clip'),
    _scope_=_SCOPE,
    max_norm=mapped(PositiveFloat, REQUIRED, 'optimizer_config.grad_clip.max_norm'),
    norm_type=mapped(PositiveFloat | Literal['inf'], 2, 'optimizer_config.grad_clip.norm_type'),
    clip_value=mapped(PositiveFloat, REQUIRED, 'optimizer_config.grad_clip.clip_value'),
    error_if_nonfinite=mapped(bool, False, 'optimizer_config.max_nonfinite'),
    foreach=no_effect('imoe always clips with the foreach kernels'),
)
_NO_VALIDATION = 'there is no val_dataloader'
_TRAINING: Table = {
    **under(
        'optim_wrapper',
        _typed(mapped(Any, 'OptimWrapper', 'fp16, bf16')),
        under('clip_grad', _CLIP),
        optimizer=mapped(dict, REQUIRED, 'optimizer'),
        constructor=mapped(Any, None, 'optimizer.constructor'),
        paramwise_cfg=mapped(dict | None, None, 'optimizer.paramwise_cfg'),
        accumulative_counts=mapped(PositiveInt, 1, 'gradient_accumulation_steps'),
        dtype=mapped(Any, None, 'fp16, bf16', 'only AmpOptimWrapper reads it'),
        loss_scale=mapped(Literal['dynamic'] | float | dict, 'dynamic', 'fp16', 'only float16 is scaled'),
        use_fsdp=no_effect("imoe's loss scaling works in every layout"),
    ),
    'param_scheduler': mapped(dict | list | None, None, 'lr_config'),
    **under(
        'auto_scale_lr',
        enable=mapped(bool, False, 'auto_scale_lr'),
        base_batch_size=mapped(PositiveInt, REQUIRED, 'auto_scale_lr.base_batch_size', 'enable is not set'),
    ),
    **under(
        'train_cfg',
        _typed(mapped(Any, None, 'by_iter')),
        by_epoch=mapped(bool, REQUIRED, 'by_iter'),
        max_epochs=mapped(PositiveFloat, REQUIRED, 'total_epochs', 'the run goes by iteration'),
        max_iters=mapped(PositiveFloat, REQUIRED, 'total_iters', 'the run goes by epoch'),
        val_interval=mapped(PositiveFloat, None, 'eval_epoch_period, eval_iter_period', _NO_VALIDATION),
        val_begin=mapped(NonNegativeInt, 1, 'eval_begin', _NO_VALIDATION),
        dynamic_intervals=mapped(list | None, None, '', 'val_interval holds for the whole run'),
    ),
}

_OWN_LAUNCH = no_effect('imoe finds its ranks and starts its workers by itself')
_RUNTIME: Table = {
    'custom_imports': copied(dict | None, None, 'custom_imports'),
    'default_scope': mapped(str | None, 'mmengine', 'default_scope'),
    'work_dir': copied(_Path, None, 'work_dir'),
    'load_from': mapped(_Path, None, 'load_from, resume_from'),
    'resume': mapped(bool, False, 'resume_from'),
    'log_level': copied(str, 'INFO', 'log_level', omit='INFO'),
    'compile': mapped(bool | dict | None, None, 'compile'),
    'activation_checkpointing': mapped(_Names, None, 'recompute'),
    'find_unused_parameters': mapped(bool, False, 'find_unused_parameters', 'model_wrapper_cfg decides'),
    'sync_bn': mapped(str | None, None, '', 'there is one process'),
    'efficient_conv_bn_eval': no_effect('it saves memory, and changes no result'),
    'runner_type': only('Runner', because='imoe is the runner. For sharding, add its key parallel'),
    'launcher': _OWN_LAUNCH,
    'experiment_name': no_effect('a run is named by its work_dir'),
    'log_processor': no_effect("imoe logs each update's own values, without smoothing"),
    **under(
        'randomness',
        seed=copied(NonNegativeInt | None, None, 'seed'),
        diff_rank_seed=no_effect('imoe seeds each sample and micro-batch by its position'),
        deterministic=mapped(bool, False, '', "imoe does not switch on torch's deterministic algorithms"),
    ),
    **under(
        'env_cfg',
        under(
            'dist_cfg',
            alike('port init_method init_backend', _OWN_LAUNCH),
            backend=mapped(str, 'nccl', 'dist_params.backend', 'imoe takes NCCL on GPUs and gloo on CPUs'),
            timeout=copied(PositiveFloat, None, 'dist_params.timeout'),
        ),
        alike('mp_cfg resource_limit', _OWN_LAUNCH),
        cudnn_benchmark=copied(bool, False, 'CUDNN_BENCHMARK', omit=False),
    ),
    **under(
        'model_wrapper_cfg',
        _typed(only('MMDistributedDataParallel', because="for sharding, add imoe's key parallel")),
        alike(
            'broadcast_buffers static_graph bucket_cap_mb gradient_as_bucket_view detect_anomalous_params',
            no_effect('imoe synchronises the ranks by itself'),
        ),
        find_unused_parameters=mapped(bool, False, 'find_unused_parameters'),
    ),
}

TABLE: Table = {
    'model': mapped(dict, REQUIRED, 'model'),
    'data_preprocessor': mapped(dict | None, None, 'model.data_preprocessor', 'the model has its own'),
    **_dataloader('train'),
    **_dataloader('val'),
    **_dataloader('test'),
    **_TRAINING,
    **_RUNTIME,
    **{
        key: rule
        for split, loop in (('val', 'ValLoop'), ('test', 'TestLoop'))
        for key, rule in under(
            f'{split}_cfg',
            _typed(only(loop, because='imoe has one evaluation loop')),
            fp16=mapped(bool, False, '', 'evaluation is in float32, unless the weights are sharded'),
        ).items()
    },
    'val_evaluator': mapped(dict | list | None, None, 'val_data.metrics', _NO_VALIDATION),
    'test_evaluator': mapped(dict | list | None, None, 'test_data.metrics', 'there is no test_dataloader'),
    'default_hooks': no_effect('an empty section'),
    'custom_hooks': no_effect('an empty list'),
    'visualizer.vis_backends': no_effect('an empty list'),
    'visualizer.*': no_effect("imoe's loggers take the visualizer's place"),
}
RUNNER_KEYS = frozenset(key.partition('.')[0] for key in TABLE)
# MMEngine's own keys decide these. Under these names its configs have helper variables, and keys of MMCV 1.
_DECIDED = (
    'train_data val_data test_data optimizer optimizer_config lr_config is_lr_accumulation fp16 by_iter '
    'gradient_accumulation_steps total_iters max_iter total_epochs eval_iter_period eval_epoch_period '
    'eval_begin checkpoint_config log_config resume_from seed dist_params CUDNN_BENCHMARK'
)
ADDABLE_KEYS = KEYS - RUNNER_KEYS - set(_DECIDED.split())

_ORDER = no_effect("imoe's own hook has a fixed place")
_BUILT_IN = no_effect('imoe does this by itself')
_RESUMABLE = no_effect('every checkpoint can be resumed, and the last is always saved')
HOOK_TABLES: Mapping[str, Table] = {
    **{
        name: _typed(_BUILT_IN, priority=_ORDER)
        for name in ('RuntimeInfoHook', 'IterTimerHook', 'DistSamplerSeedHook')
    },
    'ParamSchedulerHook': _typed(only('ParamSchedulerHook'), priority=_ORDER),
    'LoggerHook': _typed(
        only('LoggerHook'),
        _PLACES,
        alike('out_suffix keep_local', _IN_WORK_DIR),
        alike('ignore_last interval_exp_name log_metric_by_epoch', no_effect("imoe's log has one form")),
        priority=_ORDER,
        interval=mapped(PositiveInt, 10, 'log_config.period'),
    ),
    'CheckpointHook': _typed(
        only('CheckpointHook'),
        _PLACES,
        alike('save_optimizer save_param_scheduler save_last save_begin', _RESUMABLE),
        alike('filename_tmpl published_keys', no_effect('a checkpoint is the folder checkpoints/iter_N')),
        alike('greater_keys less_keys', mapped(_Names, None, 'checkpoint_config.best_mode')),
        priority=_ORDER,
        interval=mapped(int, -1, 'checkpoint_config.epoch_period, checkpoint_config.iter_period'),
        by_epoch=mapped(bool, True, 'checkpoint_config.epoch_period, checkpoint_config.iter_period'),
        max_keep_ckpts=mapped(int | None, -1, 'checkpoint_config.max_num_checkpoints'),
        save_best=mapped(_Names, None, 'checkpoint_config.best_metric', _NO_VALIDATION),
        rule=mapped(_Names, None, 'checkpoint_config.best_mode', 'no best checkpoint is kept'),
    ),
}

_BACKEND_TABLES: Mapping[str, Table] = {
    'LocalVisBackend': {'*': no_effect('imoe always writes metrics.jsonl')},
    'TensorboardVisBackend': {'type': mapped(str, REQUIRED, 'log_config.tensorboard'), '*': _IN_WORK_DIR},
    'WandbVisBackend': {
        'type': mapped(str, REQUIRED, 'custom_hooks'),
        'init_kwargs': mapped(dict | None, None, 'custom_hooks'),
        '*': no_effect('WandbLoggerHook takes only init_kwargs'),
    },
    'MLflowVisBackend': {
        'type': mapped(str, REQUIRED, 'custom_hooks'),
        **alike('tracking_uri exp_name run_name tags', mapped(Any, None, 'custom_hooks')),
        '*': no_effect('MLflowLoggerHook does not take it'),
    },
}
_OTHER_BACKEND = {'*': mapped(Any, None, '', 'imoe has no logger for this backend')}


def sections_in(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """The items of these lists or dicts, by their dotted keys."""
    return {f'{key}.{name}': item for key in keys for name, item in entries(find(values, key)).items()}


def table_for(values: Mapping[str, Any], helpers: Collection[str]) -> Table:
    """``TABLE``, with rules for the config's own hooks, backends and variables."""
    table = dict(TABLE)
    for key, hook in sections_in(values, 'default_hooks', 'custom_hooks').items():
        table[key] = mapped(dict | None, None, 'custom_hooks', 'it is switched off')
        table |= under(key, HOOK_TABLES.get(str(find(hook, 'type')), {}))
    for key, backend in sections_in(values, 'visualizer.vis_backends').items():
        table[key] = mapped(dict, REQUIRED, '')
        table |= under(key, _BACKEND_TABLES.get(str(find(backend, 'type')), _OTHER_BACKEND))
    for name in values.keys() - RUNNER_KEYS:
        if name in helpers:
            table[name] = no_effect('a helper variable')
        elif name in ADDABLE_KEYS:
            table[name] = copied(Any, None, name)
        else:
            table[name] = no_effect("MMEngine's Runner does not read it")
    return table
