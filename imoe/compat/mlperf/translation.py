"""The run as a whole: solver, length, layout and hooks."""

import posixpath
from collections.abc import Mapping
from typing import Any

import torch

from imoe.compat.mlperf.data import data_ranks, translate_data
from imoe.compat.mlperf.model import translate_model
from imoe.compat.mlperf.table import TABLE
from imoe.compat.table import Format, Keys
from imoe.compat.tree import without_defaults
from imoe.errors import ConfigError

_MARKS = {'per_device_train_batch_size', 'global_train_batch_size', 'target_eval_loss', 'sched', 'exp_name'}
_TOKENS_BETWEEN_EVALUATIONS = 24576 * 2048
_DIFFERENCES = (
    'The two newest checkpoints and the best are kept, saved at evaluations. The original never saves.',
    'The run always ends with an evaluation and one run_stop, and every evaluation may meet the target.',
    'The data starts again when it runs out before max_steps. XLA stops there.',
    'Each update logs its own learning rate, eval_samples is counted, and there is no output.txt or port.',
)


def recognizes(raw: Mapping[str, Any]) -> bool:
    defaults = raw.get('defaults')
    groups = [entry for entry in defaults if isinstance(entry, Mapping)] if isinstance(defaults, list) else []
    return len(_MARKS & raw.keys()) >= 2 or any('sched' in group for group in groups)


def translate(keys: Keys, world_size: int) -> dict[str, Any]:
    """The native config. The reference's XLA backend decides wherever it has the key."""
    config = translate_model(keys) | translate_data(keys, world_size) | keys.copy_to('')
    steps, ranks = keys['gradient_accumulation_steps'], data_ranks(keys, world_size)
    if steps > 1:
        keys.differ('Gradient accumulation multiplies the batch, as the file says. XLA divides it instead.')
    if ranks > 1:
        keys.differ("The load-balancing loss pools each rank's rows, not all ranks'.")
    if (period := keys['eval_frequency']) == -1:
        tokens = config['train_data']['batch_size'] * ranks * steps * keys['max_length']
        period = -(-_TOKENS_BETWEEN_EVALUATIONS // tokens)
    clip = keys['max_grad_norm']
    config |= dict(
        optimizer=_optimizer(keys),
        optimizer_config=dict(grad_clip=dict(max_norm=clip)) if clip > 0 else None,
        lr_config=_schedule(keys),
        **_precision(keys),
        by_iter=True,
        eval_iter_period=period,
        checkpoint_config=dict(iter_period=period, max_num_checkpoints=2),
        log_config=keys.copy_to('log_config'),
        custom_hooks=_hooks(keys),
        parallel=dict(fsdp=True, **keys.copy_to('parallel')),
        work_dir=_work_dir(keys),
    )
    keys.report.differences += _DIFFERENCES
    return without_defaults(config)


def _optimizer(keys: Keys) -> dict[str, Any]:
    name = 'AdamW' if keys['optimizer'] == 'ADAMW_TORCH_XLA' else keys['optimizer']
    found = getattr(torch.optim, name, None)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)) or name == 'Optimizer':
        keys.refuse('optimizer', 'expected ADAMW_TORCH_XLA or a class of torch.optim, such as RMSprop')
    if name in ('LBFGS', 'Muon', 'Rprop', 'SparseAdam'):
        keys.refuse('optimizer', 'that class cannot update all of this model with lr and weight_decay')
    return dict(type=name, **keys.copy_to('optimizer'), weight_decay=keys['weight_decay'])


def _schedule(keys: Keys) -> dict[str, Any]:
    policy, length = keys['sched.name'], keys['max_steps']
    config: dict[str, Any] = dict(policy=policy)
    for phase in ('warmup', 'hold') if policy == 'WarmupHoldPolicy' else ('warmup',):
        given = {name: keys[f'sched.{name}'] for name in (f'{phase}_steps', f'{phase}_ratio')}
        if None not in given.values():
            problem = f'cannot stand beside sched.{phase}_steps. Set one of the two to null.'
            raise ConfigError(f'sched.{phase}_ratio', problem)
        config |= {name: value for name, value in given.items() if value}
    if floor := keys['sched.min_lr']:
        if policy == 'CosineAnnealing' and floor > keys['lr']:
            keys.reject('sched.min_lr', f'at most lr, {keys["lr"]}')
        config['min_lr'] = floor
    if keys['sched.max_steps'] not in (None, length):
        config['max_steps'] = keys['sched.max_steps']
    key = 'sched.warmup_steps' if 'warmup_steps' in config else 'sched.warmup_ratio'
    by_ratio = int(config.get('warmup_ratio', 0) * config.get('max_steps', length))
    keys.report.check_warmup(key, config.get('warmup_steps', by_ratio), length)
    return config


def _precision(keys: Keys) -> dict[str, Any]:
    dtype = keys['model.dtype']
    if dtype == 'float32':
        if not keys.peek('full_precision'):
            keys.differ('Matmuls run in full float32, even without full_precision.')
        return {}
    if keys.peek('full_precision'):
        raise ConfigError('full_precision', f'found True, which needs model.dtype float32, not {dtype}.')
    keys.differ(
        f'{dtype} is mixed precision: weights and optimizer state stay float32, where XLA rounds them too.'
    )
    return dict(bf16=True) if dtype == 'bfloat16' else dict(fp16={})


def _hooks(keys: Keys) -> list[dict[str, Any]]:
    hooks: list[dict[str, Any]] = [dict(type='MLPerfLoggerHook')]
    if keys['do_first_eval']:
        hooks.append(dict(type='InitialEvalHook'))
    if (target := keys['target_eval_loss']) > 0:
        hooks.append(dict(type='EarlyStoppingHook', target=target))
    if (step := keys['xla_profile_step']) >= 0:
        hooks.append(dict(type='ProfilerHook', start=step))
        keys.differ('torch.profiler records three updates, where XLA records 20 seconds.')
    return hooks


def _work_dir(keys: Keys) -> str:
    folder = keys['run_dir'] or posixpath.join(keys['output_dir'], str(keys['exp_name']))
    if '://' in folder:
        keys.refuse('run_dir', 'the work directory is local. checkpoint_config.mirror copies it to a URL')
    return folder


FORMAT = Format('MLPerf MoE', TABLE, 'defaults', recognizes, translate)
