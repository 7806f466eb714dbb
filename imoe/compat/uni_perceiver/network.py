"""``MODEL`` and ``MOE``, as the arguments of ``UniPerceiver``."""

import os
from typing import Any

from imoe.compat.tree import without_defaults
from imoe.compat.uni_perceiver.scope import Scope

MERGES = 'bpe_simple_vocab_16e6.txt.gz'
HUB_TOKENIZER = 'openai/clip-vit-base-patch16'
_BRANCHES = {'SA': 'attention', 'FFN': 'feed_forward'}
_MOST_EXPERTS = 2**16  # The original's parameters are listed one by one.
_NOISES = {'vmoe': 'gaussian', 'RSample': 'gumbel', 'Jitter': 'jitter'}


def find_tokenizer(top: Scope) -> str:
    """CLIP's merges file if it is at hand, or else the same tokenizer on the hub. No key names one."""
    for path in (top.locate(MERGES), MERGES):
        if os.path.isfile(os.path.expanduser(path)):
            top.assume(f"The tokenizer is CLIP's, from {path}.")
            return path
    top.assume(
        f"The tokenizer is CLIP's, from {HUB_TOKENIZER} on the Hugging Face hub. To use a local file, put "
        f'{MERGES} in DATA_PATH or in the current folder.'
    )
    return HUB_TOKENIZER


def network(top: Scope, tokenizer: str) -> dict[str, Any]:
    """All of ``model`` but its tasks."""
    width, patch = top['MODEL.BERT.HIDDEN_SIZE'], top['MODEL.PATCH_SIZE']
    for key in ('MODEL.ENCODER_DIM', 'MODEL.TOKEN_EMBED.DIM', 'MODEL.VIDEO_EMBED.OUT_DIM'):
        if top.given_or(key, width) != width:
            top.refuse(key, f'it must equal MODEL.BERT.HIDDEN_SIZE, which is {width}')
    if top.given_or('MODEL.VIDEO_EMBED.IN_DIM', 3 * patch**2) != 3 * patch**2:
        top.refuse('MODEL.VIDEO_EMBED.IN_DIM', f'an RGB patch of MODEL.PATCH_SIZE has {3 * patch**2} values')
    model = dict(type='UniPerceiver', tokenizer=tokenizer, **top.keys.copy_to('model'), **_positions(top))
    model |= dict(
        layer_scale=top['MODEL.LAYER_SCALE_INIT'] if top['MODEL.LAYER_SCALE'] else None,
        drop_path_rises='drop_path' in model and not top['MODEL.BERT.DROP_PATH_PROB_FIXED'],
        moe=_experts(top, model['num_layers']),
        prompts=_prompts(top) or None,
    )
    recomputes = model.get('position_scale', 1) != 1 and not model['learn_spatial_positions']
    if top['MODEL.CHECKPOINT_FILETER'] == recomputes:  # Otherwise the model chooses alike by itself.
        model['interpolate_positions'] = top['MODEL.CHECKPOINT_FILETER']
    if top['MODEL.LEARN_TEMP']:
        top.differ('A temperature can leave its limit of 0.01 again; in the original it stays there.')
    return without_defaults(model, position_scale=1, learn_spatial_positions=False, drop_path_rises=False)


def _positions(top: Scope) -> dict[str, Any]:
    if top['MODEL.MAEParamsInit']:
        return dict(
            position_scale=top['MODEL.POSEMBED_SCALE'], learn_spatial_positions=not top['MODEL.POSEMBEDFIX']
        )
    if not top['MODEL.WEIGHTS']:
        top.refuse(
            'MODEL.MAEParamsInit', "imoe has only MAE's initialisation. Turn it on, or give MODEL.WEIGHTS"
        )
    top.differ('Weights that MODEL.WEIGHTS lacks start as under MAEParamsInit.')
    return dict(learn_spatial_positions=True)


def _experts(top: Scope, num_layers: int) -> dict[str, Any] | None:
    if not top['MOE.MOE']:
        for key in (*top.keys.children('MOE'), 'MOE.TAG_Transform', 'MODEL.BERT.UNIFY_QKV'):
            if key != 'MOE.MOE':
                top.keys.ignore(key, 'MOE.MOE is off')
        return None
    step = {'all': 1, 'odd': 2, 'four': 4, 'none': 0}[top['MOE.MOE_EXPERT_LOCATION']]
    start, end = top['MOE.MOE_LAYER_START_IDX'], top['MOE.MOE_LAYER_END_IDX']
    layers = [index for index in range(num_layers) if step and index % step == 0 and start <= index < end]
    if not layers:
        return None
    named = {'all': list(range(num_layers)), 'even': list(range(0, num_layers, 2))}
    kinds = {kind.strip() for kind in top['MOE.MOE_EXPERT_TYPE'].split(',')}
    if not kinds <= _BRANCHES.keys():
        top.refuse('MOE.MOE_EXPERT_TYPE', "expected 'FFN', 'SA' or 'FFN,SA'")
    count = top['MOE.NUM_EXPERTS']
    if count * len(layers) > _MOST_EXPERTS:
        top.refuse('MOE.NUM_EXPERTS', f'a translation takes up to {_MOST_EXPERTS:,} experts in all layers')
    experts = dict(
        top.keys.copy_to('model.moe'),
        layers=next((name for name, indices in named.items() if indices == layers), layers),
        branches=[_BRANCHES[kind] for kind in kinds] if len(kinds) == 1 else None,
        share_gate='FFN' not in kinds or top['MOE.FFN_SHARE_GATE_DECISION'],
        **_noise(top, count),
    )
    top.differ('Gates run in fp32. An expert that was not chosen still gets momentum and weight decay.')
    return without_defaults(experts, layers='all', share_gate=True)


def _noise(top: Scope, num_experts: int) -> dict[str, Any]:
    noise = _NOISES.get(top['MOE.NOISY_GATE_POLICY'])
    deviation = top['MOE.NOISE_STD'] if noise in ('gaussian', 'gumbel') else 1
    if deviation in (0, 1):
        return dict(noise=noise) if deviation else {}
    return dict(noise=noise, noise_scale=deviation / num_experts if noise == 'gaussian' else deviation)


def _prompts(top: Scope) -> dict[str, Any]:
    def embed(name: str) -> Any:
        return top[f'MODEL.PROMPT_EMBED.{name}']

    def candidates(key: str) -> int:
        if top[key] < 1:
            top.refuse(key, 'it must be the number of candidates')
        return top[key]

    prompts: dict[str, Any] = {}
    if top['MODEL.PROMPT']:
        prompts['inputs'] = embed('INPUT_PROMPT') and embed('PROMPT_LENGTH')
        if embed('TARGET_PROMPT') and embed('TARGET_PROMPT_LENGTH'):
            if embed('LABLE_PROMPT'):
                prompts['labels'] = candidates('MODEL.PROMPT_EMBED.LABEL_SIZE')
            else:
                prompts['targets'] = embed('TARGET_PROMPT_LENGTH')
    if not any(prompts.values()):
        for name in ('NAME', 'ACTIVATION', 'USE_NORM', 'DROPOUT'):
            top.keys.ignore(f'MODEL.PROMPT_EMBED.{name}', 'it is only for input and target prompts')
    if top['MODEL.PROMPT']:  # Unless it is tuned, this vector stays 0.
        prompts['token_bias'] = any(part in 's_token_bias' for part in top['MODEL.PROMPT_PARAM'])
    prompts['deep'] = embed('DEEP_PROMPT') and embed('INPUT_DEEP_PROMPT_LENGTH')
    prompts['fc'] = top['MODEL.FC_PROMPT'] and candidates('MODEL.FC_PROMPT_OUT')
    prompts = {name: value for name, value in prompts.items() if value}
    if embed('DEEP_PROMPT') and not embed('SHARE_DEEP_PROMPT') and embed('TARGET_DEEP_PROMPT'):
        prompts['deep_targets'] = embed('TARGET_DEEP_PROMPT_LENGTH')
    return prompts
