"""``SOLVER`` and ``LR_SCHEDULER``: the length of a run, its optimizer, its LR schedule and its precision."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.tree import without_defaults
from imoe.compat.uni_perceiver.parameters import trainable
from imoe.compat.uni_perceiver.scope import Scope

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
    lamb = top['SOLVER.NAME'] == 'LAMB'
    clip = top['SOLVER.GRAD_CLIP']
    if lamb:  # Apex's clips once more, to norm 1.
        clip = min(clip, 1.0) if clip > 0 else 1.0
        top.differ("LAMB follows the formula of Apex's, and has not been compared with it by running both.")
    optimizer = dict(
        type='LAMB' if lamb else 'AdamW',
        **top.keys.copy_to('optimizer'),
        eps=top['SOLVER.EPS'],
        **_param_groups(top, model),
        trainable=trainable(top, model) if top['MODEL.PROMPT'] else None,
    )
    top.differ('The end of the run is always saved; the original saves only every CHECKPOINT_PERIOD.')
    config = dict(
        top.keys.copy_to(''),
        by_iter=True,
        optimizer=without_defaults(optimizer, eps=1e-6 if lamb else 1e-8),
        optimizer_config=dict(grad_clip=dict(max_norm=clip)) if clip > 0 else None,
        lr_config=dict(policy='WarmupCosine', **top.keys.copy_to('lr_config'), advance_on_skip=True),
        gradient_accumulation_steps=max(1, top['SOLVER.ACCUM_ITER']),
        fp16=_loss_scale(top),
        custom_hooks=_ema_hook(top),
        checkpoint_config=top.keys.copy_to('checkpoint_config'),
        log_config=top.keys.copy_to('log_config'),
    )
    return without_defaults(config, gradient_accumulation_steps=1, log_config={})


def _param_groups(top: Scope, model: Mapping[str, Any]) -> dict[str, Any]:
    """The original gives each kind of parameter a decay, where imoe takes multiples of one."""
    kinds = ('', '_NORM', '_BIAS', '_EMBEDDING', '_WG')[: 5 if 'moe' in model else 4]
    decays = {kind: top[f'SOLVER.WEIGHT_DECAY{kind}'] for kind in kinds}
    unit = decays[''] or max(decays.values())

    def decay_mult(kind: str) -> float:
        return decays[kind] / unit if unit else 1.0

    def lr_mult(key: str) -> float:  # The scheduler raises a learning rate to MIN_LR, unless it is 0.
        return top[key] or top['LR_SCHEDULER.MIN_LR'] / top['SOLVER.BASE_LR']

    prompts = [name for name, size in model.get('prompts', {}).items() if size]
    matrices = [*_MATRICES, *(f'prompts.{_PROMPT_MATRICES[n]}' for n in prompts if n in _PROMPT_MATRICES)]
    tables = ['embedding.words', '_positions', *(f'prompts.{n}.' for n in prompts if n in _PROMPT_TABLES)]
    custom = {name: dict(decay_mult=decay_mult('_EMBEDDING')) for name in tables}
    custom |= {name: dict(decay_mult=decay_mult('')) for name in matrices}
    if 'moe' in model:
        for name in ('gate.projection.weight', 'gate.router'):
            custom[name] = dict(lr_mult=lr_mult('SOLVER.WG_LR_FACTOR'), decay_mult=decay_mult('_WG'))
    custom = {name: without_defaults(rule, lr_mult=1, decay_mult=1) for name, rule in custom.items()}
    custom = {name: rule for name, rule in custom.items() if rule}
    if decays['_EMBEDDING']:  # Tables in the original, and vectors here.
        custom['_type'] = dict(decay_mult=decay_mult('_EMBEDDING'))
    rules = dict(
        flat_decay_mult=0.0 if unit else None,
        norm_decay_mult=decay_mult('_NORM') if decays['_NORM'] else None,
        bias_decay_mult=decay_mult('_BIAS') if decays['_BIAS'] else None,
        bias_lr_mult=lr_mult('SOLVER.BIAS_LR_FACTOR'),
        custom_keys=custom,
    )
    return dict(
        weight_decay=unit, paramwise_cfg=without_defaults(rules, bias_lr_mult=1, custom_keys={}) or None
    )


def _loss_scale(top: Scope) -> dict[str, Any] | None:
    if not top['SOLVER.AMP_FP16']:
        return None
    top.differ(
        'The loss scale always waits LOSS_SCALE_WINDOW updates to grow. Past update 5000, the original waits '
        'only 5 while it is below MIN_LOSS_SCLE.'
    )
    return dict(init_scale=8192, **top.keys.copy_to('fp16'))


def _ema_hook(top: Scope) -> list[dict[str, Any]] | None:
    if not top['MODEL.MODEL_EMA']:
        return None
    top.differ('The EMA starts at the loaded weights, not at random ones, and only the EMA is evaluated.')
    return [dict(type='EMAHook', decay=top['MODEL.MODEL_EMA_DECAY'])]
