"""MindFormers' callbacks, checkpoints, profiler and parallel modes."""

import math
import re
from typing import Any

from imoe.compat.context import Context
from imoe.compat.mindformers.table import SAVERS
from imoe.compat.table import Keys
from imoe.errors import ConfigError

_DEGREES = ('model_parallel', 'pipeline_stage', 'micro_batch_num')
_FALLBACK = 'model.model_config.checkpoint_name_or_path'


def runtime(keys: Keys) -> dict[str, Any]:
    """The top-level keys that say where a run starts, and what it writes."""
    config = dict(work_dir=keys['output_dir'], **_start(keys))
    if config['work_dir'] != './output':
        keys.report.differences.append('output_dir is obeyed. The original always writes to ./output.')
    if (seed := keys['seed']) is not None:
        config['seed'] = seed
    if seed == 0:
        keys.report.differences.append(
            'A seed of 0 fixes the initial weights. The original takes it for none.'
        )
    if keys.peek('context.device_target') == 'CPU':
        config['model_device'] = keys['context.device_target'].lower()
    if keys['recompute_config.recompute']:
        config['recompute'] = True
        keys.report.differences.append("recompute is obeyed. The original's MAE ignores it.")
    if saving := _saving(keys) | _mirror(keys):
        config['checkpoint_config'] = saving
    if summary := _callback(keys, 'SummaryMonitor'):
        keys.ignore(summary, 'imoe writes its own summaries, for TensorBoard')
    monitor = _callback(keys, 'MFLossMonitor')
    period = keys[f'{monitor}.per_print_times'] if monitor else 1
    if keys['profile']:
        config['custom_hooks'] = [_profiler(keys)]
    elif keys['runner_config.sink_mode']:
        period = math.lcm(period, max(1, keys['runner_config.sink_size']))
        keys.report.differences.append(
            'sink_size only spaces the log. The original also rounds the run down to a multiple of it.'
        )
    return config | dict(log_config=dict(period=period))


def layout(keys: Keys, context: Context, data: dict[str, Any]) -> dict[str, Any]:
    """The top-level keys that spread the batch and the model. It adjusts the batch sizes in ``data``."""
    config: dict[str, Any] = {}
    parallel, batch = keys.peek('use_parallel'), data['batch_size']
    sharded = parallel and keys.peek('parallel.parallel_mode') in (1, 2)
    if not parallel:
        keys.ignore('parallel', 'use_parallel is off')
        if context.world_size > 1:
            keys.report.warnings.append(
                f'use_parallel is off, but the {context.world_size} processes of this launch train one model.'
            )
    elif _shards_optimizer(keys, sharded):
        config['parallel'] = dict(fsdp=keys['use_parallel'])
    if sharded:
        keys.ignore('parallel.gradients_mean', 'in modes 1 and 2 the loss is a mean over all ranks')
        if 'parallel.full_batch' in keys and keys.peek('parallel.full_batch'):
            data['global_batch_size'] = batch * keys['parallel_config.data_parallel']
    else:
        for name in _DEGREES:
            keys.ignore(f'parallel_config.{name}', 'it counts only in the parallel modes 1 and 2')
    if (slices := keys['micro_batch_interleave_num']) > 1:
        if batch % slices:
            problem = f'found {slices}, expected a divisor of runner_config.batch_size ({batch}).'
            raise ConfigError('micro_batch_interleave_num', problem)
        data['batch_size'] = batch // slices
        if 'global_batch_size' not in data:
            config['gradient_accumulation_steps'] = slices
    return config


def _start(keys: Keys) -> dict[str, Any]:
    resume = keys['resume_training']
    key = 'load_checkpoint'
    if resume and not keys[key] and '/' in (keys.peek(_FALLBACK) or ''):  # Without a slash it names a model.
        key = _FALLBACK
    path = keys[key]
    if not path:
        if resume:
            problem = (
                "needs load_checkpoint. To go on from the work directory's newest, use --resume instead."
            )
            raise ConfigError('resume_training', problem)
        if keys.peek('run_mode') == 'finetune':
            raise ConfigError(key, 'is required, since run_mode is finetune.')
        return {}
    if path.endswith('.ckpt'):
        keys.refuse(key, "imoe does not read MindSpore's files. Name a run of imoe, or a ViTMAE folder")
    if resume:
        keys.report.differences.append("A resumed run goes on at its next sample. The original's does not.")
    return {'resume_from' if resume else 'load_from': path}


def _callback(keys: Keys, *types: str) -> str | None:
    """The key of the one entry of ``callbacks`` that has one of these types."""
    found = None
    for entry in keys.children('callbacks'):
        if f'{entry}.type' not in keys:
            raise ConfigError(f'{entry}.type', 'is required.')
        if keys.peek(f'{entry}.type') in types:
            if found:
                keys.refuse(f'{entry}.type', f'{found} already does this')
            found = entry
    return found


def _saving(keys: Keys) -> dict[str, Any]:
    keys.report.differences.append('A checkpoint is also saved at the end of each epoch.')
    if not (entry := _callback(keys, *SAVERS)):
        return {}
    saving = dict(
        iter_period=keys[f'{entry}.save_checkpoint_steps'],
        max_num_checkpoints=keys[f'{entry}.keep_checkpoint_max'],
    )
    return saving | (dict(background=True) if keys[f'{entry}.async_save'] else {})


def _mirror(keys: Keys) -> dict[str, Any]:
    url = keys.peek('remote_save_url')
    if not url or not _callback(keys, 'ObsMonitor'):
        return {}
    if not re.match(r'[a-z][a-z0-9+]*://', url):
        if ' ' in url:  # The original's files hold a sentence that asks for a URL.
            return {}
        raise ConfigError('remote_save_url', f'found {url!r}, expected a URL such as s3://bucket/run.')
    mirror = re.sub('^obs://', 's3://', keys['remote_save_url'])
    if mirror != url:
        keys.report.assumptions.append(
            f'{url} is reached through its S3 interface, as {mirror}. '
            'Set AWS_ENDPOINT_URL to the endpoint of that OBS region.'
        )
    keys.report.differences.append(
        'Each checkpoint is mirrored, on any machine, before older copies go. The original mirrors its whole '
        'output folder, only on ModelArts, and deletes the old copies first.'
    )
    return dict(mirror=mirror)


def _profiler(keys: Keys) -> dict[str, Any]:
    first = 1 if keys['init_start_profile'] else keys['profile_start_step']
    if (last := keys['profile_stop_step']) < first:
        raise ConfigError(
            'profile_stop_step', f'found {last}, expected at least profile_start_step ({first}).'
        )
    hook = dict(type='ProfilerHook', start=first - 1, iters=last - first + 1)
    return hook | (dict(profile_memory=True) if keys['profile_memory'] else {})


def _shards_optimizer(keys: Keys, sharded: bool) -> bool:
    """Release 0.6 has a second key for it, which is applied later and so decides."""
    if sharded and 'parallel_config.optimizer_shard' in keys:
        keys.pass_over(
            'parallel.enable_parallel_optimizer', 'parallel_config.optimizer_shard takes its place'
        )
        return keys['parallel_config.optimizer_shard']
    return keys['parallel.enable_parallel_optimizer']
