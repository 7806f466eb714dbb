"""The original's parameters beside imoe's, worked out from the settings of a model without building it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from imoe.compat.uni_perceiver.scope import Scope
from imoe.compat.uni_perceiver.table import TEMPERATURES


class Parameter(NamedTuple):
    """A tensor of the original, or a part of it. ``own`` is None if it is never used, and so left out."""

    original: str
    own: str | None
    size: int


def describe_count(top: Scope, model: Mapping[str, Any]) -> str:
    total = sum(parameter.size for parameter in parameters(top, model))
    spare = sum(parameter.size for parameter in parameters(top, model) if parameter.own is None)
    return f'The original has {total:,} parameters. imoe leaves out the {spare:,} that are never used.'


def trainable(top: Scope, model: Mapping[str, Any]) -> list[str]:
    """Short patterns for the parameters that ``PROMPT_PARAM`` picks by their original names."""
    parts = top['MODEL.PROMPT_PARAM']
    used = [(p.own, any(part in p.original for part in parts)) for p in parameters(top, model) if p.own]
    tuned, frozen = [name for name, picked in used if picked], {name for name, picked in used if not picked}
    if not tuned:
        top.refuse('MODEL.PROMPT_PARAM', 'it matches no parameter, so nothing would be trained')
    if frozen.intersection(tuned):
        top.refuse('MODEL.PROMPT_PARAM', 'the experts of a layer are tuned or frozen together')
    patterns: list[str] = []
    for name in tuned:
        if not any(pattern in name for pattern in patterns):
            patterns.append(
                next((p for p in _phrases(name) if not any(p in other for other in frozen)), name)
            )
    return patterns


def parameters(top: Scope, model: Mapping[str, Any]) -> Iterator[Parameter]:
    width, patch = model['hidden_size'], top['MODEL.PATCH_SIZE']
    patches = (top['MODEL.IMG_INPUT_SIZE'] // patch) ** 2
    text, video = 'token_embed.embeddings', 'video_embed.embeddings'
    for original, own, rows in (
        (text, 'embedding.words.weight', model['vocab_size']),
        (
            f'{text}_pos.position_embeddings',
            'embedding.text_positions',
            top['MODEL.TOKEN_EMBED.POSITION_MAX_LEN'],
        ),
        (f'{text}_token_type', 'embedding.text_type', 1),
        (f'{text}_token_type', None, 1),
        (f'{video}_type', 'embedding.visual_type' if 'visual_type' in model else None, 1),
        (f'{video}_st_pos.spatial_pos_embed', 'embedding.spatial_positions', patches),
        (
            f'{video}_st_pos.temporal_pos_embed',
            'embedding.temporal_positions',
            top['MODEL.VIDEO_EMBED.MAX_FRAMES'],
        ),
    ):
        yield Parameter(f'{original}.weight', own, rows * width)
    yield from _affine(f'{text}_norm.', 'embedding.norm.', width)
    if not top['MODEL.SHARE_LAYERNORM']:
        yield from _affine(f'{video}_norm.', 'embedding.visual_norm.', width)
    yield from _affine(f'{video}.', 'embedding.patches.', width, 3 * patch**2)
    for index in range(model['num_layers']):
        for original, own, size in _layer(model, index):
            yield Parameter(f'fused_encoder.layers.{index}.{original}', own and f'layers.{index}.{own}', size)
    yield from _affine('loss_prepare.ln_post.', 'head.norm.', width)
    yield from _affine('loss_prepare.proj.', 'head.projection.', width, width)
    used = {task.get('temperature', name) for name, task in model['tasks'].items()}
    for name in TEMPERATURES:
        yield Parameter(
            f'loss_prepare.logit_scale_{name}', f'head.log_scales.{name}' if name in used else None, 1
        )
    yield from _prompts(model.get('prompts', {}), width, model['num_layers'])


def _layer(model: Mapping[str, Any], index: int) -> Iterator[Parameter]:
    width, inner, moe = model['hidden_size'], model['ffn_hidden_size'], model.get('moe', {})
    layers = moe.get('layers', 'all')
    routed = moe and (layers == 'all' or (index % 2 == 0 if layers == 'even' else index in layers))
    branches = moe.get('branches', ('attention', 'feed_forward')) if routed else ()
    for number, branch in enumerate(('attention', 'feed_forward'), 1):
        yield from _affine(f'norm{number}.', f'{branch}_norm.', width)
        if 'layer_scale' in model:
            yield Parameter(f'gamma_{number}', f'{branch}_residual.scale', width)
    qkv, out = ('qkv_proj.', 'dense.') if moe else ('in_proj_', 'out_proj.')
    maps: Sequence[tuple[str, str, Sequence[str], str | None, int, int]] = (
        (f'self_attn.{qkv}', 'attention', 'qkv', 'gate', width, width),
        (f'self_attn.{out}', 'attention', 'o', None, width, width),
        ('linear1.', 'feed_forward', ['up'], 'gate', inner, width),
        (
            'linear2.',
            'feed_forward',
            ['down'],
            None if moe.get('share_gate', True) else 'down_gate',
            width,
            inner,
        ),
    )
    for original, branch, names, gate, outputs, inputs in maps:
        copies = [original]
        if branch in branches:
            copies = [f'{original}experts.deepspeed_experts.{e}.' for e in range(moe['num_experts'])]
            yield from _gate(f'{original}gate.', gate and f'{branch}.{gate}.', width, len(copies))
        for copy in copies:
            for name in names:
                yield from _affine(copy, f'{branch}.{name}.', outputs, inputs)


def _gate(original: str, own: str | None, width: int, num_experts: int) -> Iterator[Parameter]:
    yield from _affine(f'{original}tag_transform.0.', own and f'{own}projection.', width, 8)
    yield from _affine(f'{original}tag_transform.1.', own and f'{own}norm.', width)
    yield Parameter(f'{original}wg.weight', own and f'{own}router.weight', num_experts * width)


def _prompts(prompts: Mapping[str, Any], width: int, num_layers: int) -> Iterator[Parameter]:
    tables = [
        ('token_bias', 's_token_bias', 'embedding.prompt_bias'),
        ('inputs', 'prompt_embed.embeddings.weight', 'prompts.inputs.weight'),
        ('targets', 'prompt_embed.target_embedding.weight', 'prompts.targets.weight'),
        ('labels', 'prompt_embed.target_embedding', 'prompts.labels'),
    ]
    for index in range(num_layers):
        for key, name in (('deep', 'embedding'), ('deep_targets', 'target_embedding')):
            original = f'fused_encoder.layers.{index}.deep_prompt_embedding.{name}.weight'
            tables.append((key, original, f'prompts.{key}.{index}.weight'))
    yield from (
        Parameter(original, own, prompts[key] * width) for key, original, own in tables if prompts.get(key)
    )
    if 'fc' in prompts:
        yield from _affine('fc_prompt.', 'prompts.fc_', prompts['fc'], width)
        yield Parameter('similarity_weight', 'prompts.similarity_scale', 1)


def _affine(original: str, own: str | None, outputs: int, inputs: int = 1) -> Iterator[Parameter]:
    yield Parameter(f'{original}weight', own and f'{own}weight', outputs * inputs)
    yield Parameter(f'{original}bias', own and f'{own}bias', outputs)


def _phrases(name: str) -> Iterator[str]:
    """Runs of the dotted parts of ``name``, the shortest first, but none that starts with a number."""
    parts = name.split('.')
    for length in range(1, len(parts)):
        for start in range(len(parts) - length + 1):
            if not parts[start].isdigit():
                yield '.'.join(parts[start : start + length])
