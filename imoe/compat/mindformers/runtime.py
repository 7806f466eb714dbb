"""MindFormers' callbacks, checkpoints, profiler and parallel modes."""

import math
import re
from typing import Any

from imoe.compat.mindformers.data import item_types
from imoe.compat.mindformers.table import SAVERS
from imoe.compat.table import Keys
from imoe.compat.tree import without_defaults
from imoe.errors import ConfigError

_DEGREES = ('model_parallel', 'pipeline_stage', 'micro_batch_num')
_FALLBACK = 'model.model_config.checkpoint_name_or_path'


def runtime(keys: Keys) -> dict[str, Any]:
    """The top-level keys that say where a run starts, and what it writes."""
    config = keys.copy_to('') | _start(keys)
    if config['work_dir'] != './output':
        keys.differ('output_dir is obeyed. The original always writes to ./output.')
    if keys['seed'] == 0:
        keys.differ('A seed of 0 fixes the initial weights. The original takes it for none.')
    if keys.peek('context.device_target') == 'CPU':
        config['model_device'] = keys['context.device_target'].lower()
    if keys['recompute_config.recompute']:
        keys.differ("recompute is obeyed. The original's MAE ignores it.")
    keys.differ('A checkpoint is also saved at the end of each epoch.')
    saver = _callback(keys, *SAVERS)
    saving = keys.copy_to('checkpoint_config', saver) if saver else {}
    saving |= _mirror(keys)
    if saving:
        config['checkpoint_config'] = saving
    if summary := _callback(keys, 'SummaryMonitor'):
        keys.ignore(summary, 'imoe writes its own summaries, for TensorBoard')
    monitor = _callback(keys, 'MFLossMonitor')
    period = keys[f'{monitor}.per_print_times'] if monitor else 1
    if keys['profile']:
        config['custom_hooks'] = [_profiler(keys)]
    elif keys['runner_config.sink_mode']:
        period = math.lcm(period, max(1, keys['runner_config.sink_size']))
        keys.differ('sink_size only sets the log period. The original also rounds the run length by it.')
    return config | dict(log_config=dict(period=period))


def layout(keys: Keys, world_size: int, data: dict[str, Any]) -> dict[str, Any]:
    """The keys for parallelism and gradient accumulation. It adjusts the batch sizes in ``data``."""
    config: dict[str, Any] = {}
    parallel = keys.peek('use_parallel')
    batch = data['batch_size']
    sharded = parallel and keys.peek('parallel.parallel_mode') in (1, 2)
    if not parallel:
        keys.ignore('parallel', 'use_parallel is off')
        if world_size > 1:
            keys.warn(f'use_parallel is off, but the {world_size} processes of this launch train one model.')
    elif _shards_optimizer(keys, sharded):
        config['parallel'] = dict(fsdp=keys['use_parallel'])
    if sharded:
        keys.ignore('parallel.gradients_mean', 'in modes 1 and 2 the loss is a mean over all ranks')
        if keys.peek('parallel.full_batch'):
            data['global_batch_size'] = batch * keys['parallel_config.data_parallel']
    else:
        for name in _DEGREES:
            keys.ignore(f'parallel_config.{name}', 'it counts only in the parallel modes 1 and 2')
    slices = keys['micro_batch_interleave_num']
    if slices > 1:
        if batch % slices:
            keys.reject('micro_batch_interleave_num', f'a divisor of runner_config.batch_size ({batch})')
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
            raise ConfigError('resume_training', 'needs load_checkpoint. For the newest one, use --resume.')
        if keys.peek('run_mode') == 'finetune':
            raise ConfigError(key, 'is required, since run_mode is finetune.')
        return {}
    if path.endswith('.ckpt'):
        keys.refuse(key, "imoe does not read MindSpore's files. Name a run of imoe, or a ViTMAE folder")
    if resume:
        keys.differ("A resumed run continues at its next sample. The original's does not.")
    return {'resume_from' if resume else 'load_from': path}


def _callback(keys: Keys, *types: str) -> str | None:
    """The key of the one entry of ``callbacks`` that has one of these types."""
    found = [item for item, kind in item_types(keys, 'callbacks').items() if kind in types]
    if len(found) > 1:
        keys.refuse(f'{found[1]}.type', f'{found[0]} already does this')
    return found[0] if found else None


def _mirror(keys: Keys) -> dict[str, Any]:
    url = keys.peek('remote_save_url')
    if not url or not _callback(keys, 'ObsMonitor'):
        return {}
    if not re.match(r'[a-z][a-z0-9+]*://', url):
        if ' ' in url:  # The original's files hold a sentence that asks for a URL.
            return {}
        keys.reject('remote_save_url', 'a URL such as s3://bucket/run')
    mirror = re.sub('^obs://', 's3://', keys['remote_save_url'])
    if mirror != url:
        keys.assume(
            f'{url} is reached through its S3 interface, as {mirror}. '
            'Set AWS_ENDPOINT_URL to the endpoint of that OBS region.'
        )
    keys.differ(
        'Each checkpoint is mirrored, on any machine, before old copies go. The original mirrors its whole '
        'output folder, only on ModelArts, and deletes the old copies first.'
    )
    return dict(mirror=mirror)


def _profiler(keys: Keys) -> dict[str, Any]:
    first = 1 if keys['init_start_profile'] else keys['profile_start_step']
    last = keys['profile_stop_step']
    if last < first:
        keys.reject('profile_stop_step', f'at least profile_start_step ({first})')
    hook = dict(type='ProfilerHook', start=first - 1, iters=last - first + 1)
    return without_defaults(dict(hook, profile_memory=keys['profile_memory']), profile_memory=False)


def _shards_optimizer(keys: Keys, sharded: bool) -> bool:
    """Release 0.6 has a second key for it, which is applied later and so decides."""
    if sharded and 'parallel_config.optimizer_shard' in keys:
        keys.explain_unread('parallel.enable_parallel_optimizer', 'optimizer_shard takes its place')
        return keys['parallel_config.optimizer_shard']
    return keys['parallel.enable_parallel_optimizer']
