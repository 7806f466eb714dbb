"""The original's parameters, listed from the settings of a model without building it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from imoe.compat.uni_perceiver.scope import Scope
from imoe.compat.uni_perceiver.table import TEMPERATURES
from imoe.models.uni_perceiver.weights import own_name

_EXPERT = re.compile(r'experts\.deepspeed_experts\.\d+\.')


class Parameter(NamedTuple):
    """A tensor of the original, or a part of it. imoe leaves out those that are never used."""

    name: str
    size: int
    used: bool = True


def describe_count(top: Scope, model: Mapping[str, Any]) -> str:
    total = sum(parameter.size for parameter in _parameters(top, model))
    spare = sum(parameter.size for parameter in _parameters(top, model) if not parameter.used)
    return f'The original has {total:,} parameters. imoe leaves out the {spare:,} that are never used.'


def trainable(top: Scope, model: Mapping[str, Any]) -> list[str]:
    """Short patterns for the parameters that ``PROMPT_PARAM`` picks by their original names."""
    parts = top['MODEL.PROMPT_PARAM']
    used = [parameter.name for parameter in _parameters(top, model) if parameter.used]
    picked = dict.fromkeys((_EXPERT.sub('', name), any(part in name for part in parts)) for name in used)
    tuned = [own for name, is_picked in picked if is_picked for own in _own_names(name)]
    frozen = {own for name, is_picked in picked if not is_picked for own in _own_names(name)}
    if not tuned:
        top.refuse('MODEL.PROMPT_PARAM', 'it matches no parameter, so nothing would be trained')
    if frozen.intersection(tuned):
        top.refuse('MODEL.PROMPT_PARAM', 'the experts of a layer are tuned or frozen together')
    patterns: list[str] = []
    for name in tuned:
        if not any(pattern in name for pattern in patterns):
            unique = (phrase for phrase in _phrases(name) if not any(phrase in other for other in frozen))
            patterns.append(next(unique, name))
    return patterns


def _own_names(original: str) -> list[str]:
    name = own_name(original)
    return [name.replace('.qkv.', f'.{letter}.') for letter in 'qkv'] if '.qkv.' in name else [name]


def _parameters(top: Scope, model: Mapping[str, Any]) -> Iterator[Parameter]:
    width, patch = model['hidden_size'], top['MODEL.PATCH_SIZE']
    text, video = 'token_embed.embeddings', 'video_embed.embeddings'
    for name, rows, used in (
        (text, model['vocab_size'], True),
        (f'{text}_pos.position_embeddings', top['MODEL.TOKEN_EMBED.POSITION_MAX_LEN'], True),
        (f'{text}_token_type', 1, True),
        (f'{text}_token_type', 1, False),
        (f'{video}_type', 1, 'visual_type' in model),
        (f'{video}_st_pos.spatial_pos_embed', (top['MODEL.IMG_INPUT_SIZE'] // patch) ** 2, True),
        (f'{video}_st_pos.temporal_pos_embed', top['MODEL.VIDEO_EMBED.MAX_FRAMES'], True),
    ):
        yield Parameter(f'{name}.weight', rows * width, used)
    yield from _affine(f'{text}_norm.', width)
    if not top['MODEL.SHARE_LAYERNORM']:
        yield from _affine(f'{video}_norm.', width)
    yield from _affine(f'{video}.', width, 3 * patch**2)
    for index in range(model['num_layers']):
        for name, size, used in _layer(model, index):
            yield Parameter(f'fused_encoder.layers.{index}.{name}', size, used)
    yield from _affine('loss_prepare.ln_post.', width)
    yield from _affine('loss_prepare.proj.', width, width)
    temperatures = {task['temperature'] for task in model['tasks'].values()}
    for name in TEMPERATURES:
        yield Parameter(f'loss_prepare.logit_scale_{name}', 1, name in temperatures)
    yield from _prompts(model.get('prompts', {}), width, model['num_layers'])


def _layer(model: Mapping[str, Any], index: int) -> Iterator[Parameter]:
    width, inner, moe = model['hidden_size'], model['ffn_hidden_size'], model.get('moe', {})
    layers = moe.get('layers', 'all')
    routed = moe and (layers == 'all' or (index % 2 == 0 if layers == 'even' else index in layers))
    branches = moe.get('branches', ('attention', 'feed_forward')) if routed else ()
    for number in (1, 2):
        yield from _affine(f'norm{number}.', width)
        if 'layer_scale' in model:
            yield Parameter(f'gamma_{number}', width)
    qkv, out = ('qkv_proj.', 'dense.') if moe else ('in_proj_', 'out_proj.')
    for name, branch, outputs, inputs, uses_gate in (
        (f'self_attn.{qkv}', 'attention', 3 * width, width, True),
        (f'self_attn.{out}', 'attention', width, width, False),
        ('linear1.', 'feed_forward', inner, width, True),
        ('linear2.', 'feed_forward', width, inner, not moe.get('share_gate', True)),
    ):
        if branch in branches:
            yield from _affine(f'{name}gate.tag_transform.0.', width, 8, uses_gate)
            yield from _affine(f'{name}gate.tag_transform.1.', width, 1, uses_gate)
            yield Parameter(f'{name}gate.wg.weight', moe['num_experts'] * width, uses_gate)
            for expert in range(moe['num_experts']):
                yield from _affine(f'{name}experts.deepspeed_experts.{expert}.', outputs, inputs)
        else:
            yield from _affine(name, outputs, inputs)


def _prompts(prompts: Mapping[str, Any], width: int, num_layers: int) -> Iterator[Parameter]:
    tables = {
        's_token_bias': 'token_bias',
        'prompt_embed.embeddings.weight': 'inputs',
        'prompt_embed.target_embedding.weight': 'targets',
        'prompt_embed.target_embedding': 'labels',
    }
    for index in range(num_layers):
        deep = f'fused_encoder.layers.{index}.deep_prompt_embedding'
        tables |= {f'{deep}.embedding.weight': 'deep', f'{deep}.target_embedding.weight': 'deep_targets'}
    yield from (Parameter(name, prompts[key] * width) for name, key in tables.items() if prompts.get(key))
    if 'fc' in prompts:
        yield from _affine('fc_prompt.', prompts['fc'], width)
        yield Parameter('similarity_weight', 1)


def _affine(prefix: str, outputs: int, inputs: int = 1, used: bool = True) -> list[Parameter]:
    return [Parameter(f'{prefix}weight', outputs * inputs, used), Parameter(f'{prefix}bias', outputs, used)]


def _phrases(name: str) -> Iterator[str]:
    """Runs of the dotted parts of ``name``, the shortest first, but none that starts with a number."""
    parts = name.split('.')
    for length in range(1, len(parts)):
        for start in range(len(parts) - length + 1):
            if not parts[start].isdigit():
                yield '.'.join(parts[start : start + length])
