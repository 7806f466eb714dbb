"""fairseq's optimizers, rate schedules and half precision."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.table import Keys
from imoe.errors import ConfigError

_GROUPS = 'optimizer.groups'
_SCALE_WINDOW = 2**14  # In micro-batches.


def solver(keys: Keys) -> dict[str, Any]:
    """The run's length, and the sections that say how it updates the weights."""
    if _name(keys, 'optimizer') == 'composite':
        optimizer, policy = _composite(keys)
    else:
        _require(keys, 'optimizer', 'adam', 'only adam and composite are translated')
        keys.ignore(_GROUPS, 'the optimizer is not composite')
        optimizer, policy = _adam(keys, 'optimizer', _common_rate(keys)), _cosine(keys, 'lr_scheduler')
    config = dict(
        by_iter=True, total_iters=keys['optimization.max_update'], optimizer=optimizer, lr_config=policy
    )
    if limit := keys['optimization.clip_norm']:
        config['optimizer_config'] = dict(grad_clip=dict(max_norm=limit))
    if 'weight_decay' in optimizer:
        keys.report.warnings.append(
            "Biases and norms decay too, as in the original's runs, although its model asks to spare them. "
            'To spare them, add --cfg-options optimizer.paramwise_cfg.flat_decay_mult=0.'
        )
    return config


def precision(keys: Keys, micro_batches: int) -> dict[str, Any]:
    """``bf16``, ``fp16`` or neither, for updates of so many micro-batches over all workers."""
    if not (keys['common.bf16'] or keys['common.fp16']):
        return {}
    keys.report.differences.append(
        'Half precision is autocast, and the teacher averages fp32 weights. '
        'The original casts the whole model.'
    )
    if keys['common.bf16']:
        return dict(bf16=True)
    keys.report.differences.append(
        'An update that overflows counts towards max_update, and the loss scale stops at min_loss_scale. '
        'The original does not count it, and fails on reaching that scale.'
    )
    scaling = dict(
        init_scale=keys['common.fp16_init_scale'],
        growth_interval=keys['common.fp16_scale_window'] or max(1, _SCALE_WINDOW // micro_batches),
        min_scale=keys['common.min_loss_scale'],
    )
    return dict(fp16=scaling)


def _composite(keys: Keys) -> tuple[dict[str, Any], dict[str, Any]]:
    _require(keys, 'lr_scheduler', 'pass_through', 'the groups of a composite optimizer have the schedules')
    optimizer, policy = _group(keys, f'{_GROUPS}.default')
    used = {f'{_GROUPS}.default'}
    if keys['model.decoder_group']:
        decoder, own = _group(keys, f'{_GROUPS}.decoder')
        optimizer['groups'] = dict(decoder=dict(params=['decoder.*'], **decoder, lr_config=own))
        used.add(f'{_GROUPS}.decoder')
    for group in set(keys.children(_GROUPS)) - used:
        keys.ignore(group, 'no parameter belongs to this group')
    return optimizer, policy


def _group(keys: Keys, group: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if group not in keys:
        raise ConfigError(group, 'is required, since parameters belong to this group.')
    rate = keys[f'{group}.lr_float']
    optimizer = _adam(keys, f'{group}.optimizer', _common_rate(keys) if rate is None else rate)
    return optimizer, _cosine(keys, f'{group}.lr_scheduler')


def _common_rate(keys: Keys) -> float:
    rates = keys['optimization.lr']
    if not isinstance(rates, list | tuple):
        return rates
    if len(rates) > 1:
        keys.refuse('optimization.lr', 'a cosine has one peak rate')
    return rates[0]


def _adam(keys: Keys, section: str, rate: float) -> dict[str, Any]:
    _require(keys, section, 'adam', 'only adam is translated')
    key = f'{section}.adam_betas'
    given = keys[key]
    try:
        first, second = map(float, given.strip(' ()[]').split(',') if isinstance(given, str) else given)
    except ValueError:
        raise ConfigError(key, f'found {given!r:.80}, expected two numbers, such as (0.9, 0.98).') from None
    adam = dict(type='FairseqAdam', lr=rate, betas=(first, second), eps=keys[f'{section}.adam_eps'])
    decay = keys[f'{section}.weight_decay']
    return adam | (dict(weight_decay=decay) if decay else {})


def _cosine(keys: Keys, section: str) -> dict[str, Any]:
    _require(keys, section, 'cosine', 'only cosine is translated')
    given = {name: value for name in ('warmup_updates', 'min_lr') if (value := keys[f'{section}.{name}'])}
    warmup, length = given.get('warmup_updates', 0), keys.peek('optimization.max_update')
    keys.report.check_warmup(f'{section}.warmup_updates', warmup, length)
    return dict(policy='FairseqCosine', **given)


def _name_key(keys: Keys, section: str) -> str:
    """At the top level, a section may be just its name."""
    bare = '.' not in section and section in keys and not isinstance(keys.peek(section), Mapping)
    if not bare and f'{section}._name' not in keys:
        raise ConfigError(f'{section}._name', 'is required.')
    return section if bare else f'{section}._name'


def _name(keys: Keys, section: str) -> Any:
    return keys.peek(_name_key(keys, section))


def _require(keys: Keys, section: str, name: str, because: str) -> None:
    if _name(keys, section) != name:
        keys.refuse(_name_key(keys, section), because)
