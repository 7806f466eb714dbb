"""``SOLVER`` and ``LR_SCHEDULER``: the length of a run, its optimizer, its rates and its precision."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.uni_perceiver.parameters import trainable
from imoe.compat.uni_perceiver.scope import Scope, changed

_MATRICES = (
    'layers.*.[qkvo].weight',
    '.up.weight',
    '.down.weight',
    'patches.weight',
    'head.projection.weight',
)
_PROMPT_MATRICES = {'fc': 'fc_weight', 'labels': 'labels'}
_PROMPT_TABLES = ('inputs', 'targets', 'deep', 'deep_targets')


def solver(top: Scope, model: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level keys that only training reads."""
    length, warmup = top['SOLVER.MAX_ITER'], top['LR_SCHEDULER.WARMUP']
    top.keys.report.check_warmup('LR_SCHEDULER.WARMUP', warmup, length)
    lamb, clip = top['SOLVER.NAME'] == 'LAMB', top['SOLVER.GRAD_CLIP']
    if lamb:  # Apex's clips once more, to norm 1.
        clip = min(clip, 1.0) if clip > 0 else 1.0
        top.differ("LAMB follows the formula of Apex's, and has not been compared with it by running both.")
    optimizer = dict(
        type='LAMB' if lamb else 'AdamW',
        lr=top['SOLVER.BASE_LR'],
        betas=list(top['SOLVER.BETAS']),
        eps=top['SOLVER.EPS'],
        **_groups(top, model),
        trainable=trainable(top, model) if top['MODEL.PROMPT'] else None,
    )
    rates = dict(
        policy='WarmupCosine',
        num_warmup_steps=warmup,
        min_lr=top['LR_SCHEDULER.MIN_LR'],
        advance_on_skip=True,
    )
    saving = dict(
        iter_period=top['SOLVER.CHECKPOINT_PERIOD'], max_num_checkpoints=top['SOLVER.CHECKPOINT_MAX_SAVE']
    )
    top.differ('The end of the run is always saved; the original saves only every CHECKPOINT_PERIOD.')
    config = dict(
        by_iter=True,
        total_iters=length,
        optimizer=changed(optimizer, betas=[0.9, 0.999], eps=1e-6 if lamb else 1e-8),
        optimizer_config=dict(grad_clip=dict(max_norm=clip)) if clip > 0 else None,
        lr_config=changed(rates, min_lr=0),
        gradient_accumulation_steps=max(1, top['SOLVER.ACCUM_ITER']),
        fp16=_loss_scale(top),
        custom_hooks=_average(top),
        checkpoint_config=changed(saving) or None,
        log_config=changed(dict(period=top['SOLVER.WRITE_PERIOD']), period=50) or None,
        find_unused_parameters=top['find_unused_parameters'],
    )
    return changed(config, gradient_accumulation_steps=1, find_unused_parameters=False)


def _groups(top: Scope, model: Mapping[str, Any]) -> dict[str, Any]:
    """The original gives each kind of parameter a decay, where imoe takes multiples of one."""
    kinds = ('', '_NORM', '_BIAS', '_EMBEDDING', '_WG')[: 5 if model['moe'] else 4]
    decays = {kind: top[f'SOLVER.WEIGHT_DECAY{kind}'] for kind in kinds}
    unit = decays[''] or max(decays.values())

    def share(kind: str) -> float:
        return decays[kind] / unit if unit else 1.0

    def rate(key: str) -> float:  # The policy raises a base rate to MIN_LR, unless it is 0.
        return top[key] or top['LR_SCHEDULER.MIN_LR'] / top['SOLVER.BASE_LR']

    prompts = [name for name, size in (model['prompts'] or {}).items() if size]
    matrices = [*_MATRICES, *(f'prompts.{_PROMPT_MATRICES[n]}' for n in prompts if n in _PROMPT_MATRICES)]
    tables = ['embedding.words', '_positions', *(f'prompts.{n}.' for n in prompts if n in _PROMPT_TABLES)]
    custom = {name: dict(decay_mult=share('_EMBEDDING')) for name in tables}
    custom |= {name: dict(decay_mult=share('')) for name in matrices}
    if model['moe']:
        for name in ('gate.projection.weight', 'gate.router'):
            custom[name] = dict(lr_mult=rate('SOLVER.WG_LR_FACTOR'), decay_mult=share('_WG'))
    custom = {name: kept for name, rule in custom.items() if (kept := changed(rule, lr_mult=1, decay_mult=1))}
    if decays['_EMBEDDING']:  # Tables in the original, and vectors here.
        custom['_type'] = dict(decay_mult=share('_EMBEDDING'))
    rules = dict(
        flat_decay_mult=0.0 if unit else None,
        norm_decay_mult=share('_NORM') if decays['_NORM'] else None,
        bias_decay_mult=share('_BIAS') if decays['_BIAS'] else None,
        bias_lr_mult=rate('SOLVER.BIAS_LR_FACTOR'),
        custom_keys=custom,
    )
    return dict(weight_decay=unit, paramwise_cfg=changed(rules, bias_lr_mult=1, custom_keys={}) or None)


def _loss_scale(top: Scope) -> dict[str, Any] | None:
    if not top['SOLVER.AMP_FP16']:
        return None
    top.differ(
        'The loss scale always waits LOSS_SCALE_WINDOW updates to grow. Past update 5000, the original waits '
        'only 5 while it is below MIN_LOSS_SCLE.'
    )
    return changed(
        dict(init_scale=8192, growth_interval=top['SOLVER.LOSS_SCALE_WINDOW']), growth_interval=2000
    )


def _average(top: Scope) -> list[dict[str, Any]] | None:
    if not top['MODEL.MODEL_EMA']:
        return None
    top.differ(
        'The moving average starts at the loaded weights, not at random ones, and it alone is evaluated.'
    )
    return [dict(type='EMAHook', decay=top['MODEL.MODEL_EMA_DECAY'])]
