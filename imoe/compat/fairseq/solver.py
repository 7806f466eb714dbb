"""fairseq's optimizers, LR schedulers and mixed precision."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.table import Keys
from imoe.errors import ConfigError

_GROUPS = 'optimizer.groups'
_SCALE_WINDOW = 2**14  # In micro-batches.


def solver(keys: Keys) -> dict[str, Any]:
    """The optimizer, the LR scheduler and gradient clipping."""
    if keys.peek(_name_key(keys, 'optimizer')) == 'composite':
        optimizer, schedule = _composite(keys)
    else:
        _require(keys, 'optimizer', 'adam', 'only adam and composite are translated')
        keys.ignore(_GROUPS, 'the optimizer is not composite')
        optimizer, schedule = _adam(keys, 'optimizer', _global_lr(keys)), _cosine(keys, 'lr_scheduler')
    config = dict[str, Any](optimizer=optimizer, lr_config=schedule)
    if limit := keys['optimization.clip_norm']:
        config['optimizer_config'] = dict(grad_clip=dict(max_norm=limit))
    if 'weight_decay' in optimizer:
        keys.warn(
            "Biases and norms decay too, as in the original's runs, although its model asks to spare them. "
            'To spare them, add --cfg-options optimizer.paramwise_cfg.flat_decay_mult=0.'
        )
    return config


def precision(keys: Keys, micro_batches: int) -> dict[str, Any]:
    """``bf16``, ``fp16`` or neither, for updates of so many micro-batches over all workers."""
    if not (keys['common.bf16'] or keys['common.fp16']):
        return {}
    keys.differ('Mixed precision uses autocast, with an fp32 teacher. The original casts the whole model.')
    if keys['common.bf16']:
        return dict(bf16=True)
    keys.differ(
        'An update that overflows counts towards max_update, and the loss scale stops at min_loss_scale. '
        'The original does not count it, and fails on reaching that scale.'
    )
    window = keys['common.fp16_scale_window'] or max(1, _SCALE_WINDOW // micro_batches)
    return dict(fp16=dict(keys.copy_to('fp16'), growth_interval=window))


def _composite(keys: Keys) -> tuple[dict[str, Any], dict[str, Any]]:
    _require(keys, 'lr_scheduler', 'pass_through', 'the groups of a composite optimizer have the schedules')
    optimizer, schedule = _group(keys, f'{_GROUPS}.default')
    if keys['model.decoder_group']:
        decoder, own = _group(keys, f'{_GROUPS}.decoder')
        optimizer['groups'] = dict(decoder=dict(params=['decoder.*'], **decoder, lr_config=own))
    for group in keys.children(_GROUPS):
        if group.removeprefix(f'{_GROUPS}.') not in ('default', *optimizer.get('groups', ())):
            keys.ignore(group, 'no parameter belongs to this group')
    return optimizer, schedule


def _group(keys: Keys, group: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if group not in keys:
        raise ConfigError(group, 'is required, since parameters belong to this group.')
    lr = keys[f'{group}.lr_float']
    optimizer = _adam(keys, f'{group}.optimizer', _global_lr(keys) if lr is None else lr)
    return optimizer, _cosine(keys, f'{group}.lr_scheduler')


def _global_lr(keys: Keys) -> float:
    values = keys['optimization.lr']
    if not isinstance(values, list | tuple):
        return values
    if len(values) > 1:
        keys.refuse('optimization.lr', 'a cosine has one peak learning rate')
    return values[0]


def _adam(keys: Keys, section: str, lr: float) -> dict[str, Any]:
    _require(keys, section, 'adam', 'only adam is translated')
    key = f'{section}.adam_betas'
    given = keys[key]
    try:
        first, second = map(float, given.strip(' ()[]').split(',') if isinstance(given, str) else given)
    except ValueError:
        keys.reject(key, 'two numbers, such as (0.9, 0.98)')
    return dict(type='FairseqAdam', lr=lr, betas=(first, second), **keys.copy_to('optimizer', section))


def _cosine(keys: Keys, section: str) -> dict[str, Any]:
    _require(keys, section, 'cosine', 'only cosine is translated')
    warmup = f'{section}.warmup_updates'
    keys.report.check_warmup(warmup, keys[warmup], keys['optimization.max_update'])
    return dict(policy='FairseqCosine', **keys.copy_to('lr_config', section))


def _name_key(keys: Keys, section: str) -> str:
    """At the top level, a section may be just its name."""
    bare = '.' not in section and section in keys and not isinstance(keys.peek(section), Mapping)
    if not bare and f'{section}._name' not in keys:
        raise ConfigError(f'{section}._name', 'is required.')
    return section if bare else f'{section}._name'


def _require(keys: Keys, section: str, name: str, because: str) -> None:
    key = _name_key(keys, section)
    if keys.peek(key) != name:
        keys.refuse(key, because)
