"""Uni-Perceiver's folder, and the original's files in their present naming and in that of DeepSpeed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from imoe.arguments import check_value
from imoe.errors import UserError
from imoe.models.uni_perceiver.model import UniPerceiver
from imoe.pretrained.adapter import Config, FileAdapter, WeightAdapter
from imoe.pretrained.lazy import Tensors, stack
from imoe.pretrained.names import apply_rules, split_qkv
from imoe.registry import ADAPTERS

_OLD_TO_NEW = {
    r'^encoder\.': 'fused_encoder.',
    r'^predictor\.': 'loss_prepare.',
    r'attention\.self\.qkv_proj': 'self_attn.qkv_proj',
    r'attention\.output\.dense': 'self_attn.dense',
    r'ffn\.dense\.': 'linear1.',
    r'ffn\.dense2\.': 'linear2.',
    r'LayerNormModules\.0': 'norm1',
    r'LayerNormModules\.1': 'norm2',
    r'attention_output\.residual_scale': 'gamma_1',
    r'ffn_output\.residual_scale': 'gamma_2',
    r'deepspeed_moe\.': '',
}
_NEW_TO_OWN = {
    r'^token_embed\.embeddings\.': 'embedding.words.',
    r'^token_embed\.embeddings_pos\..*': 'embedding.text_positions',
    r'^token_embed\.embeddings_token_type\..*': 'embedding.text_type',
    r'^token_embed\.embeddings_norm': 'embedding.norm',
    r'^video_embed\.embeddings_norm': 'embedding.visual_norm',
    r'^video_embed\.embeddings\.': 'embedding.patches.',
    r'^video_embed\.embeddings_type\..*': 'embedding.visual_type',
    r'^video_embed\.embeddings_st_pos\.(spatial|temporal)_.*': r'embedding.\1_positions',
    r'^loss_prepare\.ln_post': 'head.norm',
    r'^loss_prepare\.proj': 'head.projection',
    r'^loss_prepare\.logit_scale_': 'head.log_scales.',
    r'^fused_encoder\.': '',
    r'^(token_embed\.)?s_token_bias': 'embedding.prompt_bias',
    r'^layers\.(\d+)\.deep_prompt_embedding\.embedding': r'prompts.deep.\1',
    r'^layers\.(\d+)\.deep_prompt_embedding\.target_embedding': r'prompts.deep_targets.\1',
    r'^prompt_embed\.embeddings\.': 'prompts.inputs.',
    r'^prompt_embed\.target_embedding\.': 'prompts.targets.',
    r'^prompt_embed\.target_embedding$': 'prompts.labels',
    r'^fc_prompt\.': 'prompts.fc_',
    r'^similarity_weight': 'prompts.similarity_scale',
    r'\.norm1\.': '.attention_norm.',
    r'\.norm2\.': '.feed_forward_norm.',
    r'\.gamma_1$': '.attention_residual.scale',
    r'\.gamma_2$': '.feed_forward_residual.scale',
    r'self_attn\.qkv_proj\.gate': 'attention.gate',
    r'self_attn\.(qkv_proj\.|in_proj_)': 'attention.qkv.',
    r'self_attn\.(dense|out_proj)': 'attention.o',
    r'linear1\.gate': 'feed_forward.gate',
    r'linear2\.gate': 'feed_forward.down_gate',
    r'linear1': 'feed_forward.up',
    r'linear2': 'feed_forward.down',
    r'tag_transform\.0': 'projection',
    r'tag_transform\.1': 'norm',
    r'\.wg\.': '.router.',
}
_EXPERT = re.compile(r'\.experts\.deepspeed_experts\.(\d+)')
# The original stores these whether or not its settings use them.
_OPTIONAL = re.compile(r'^visual_embed\.|\.o\.gate\.|\.down_gate\.|\.log_scales\.|\.visual_(type|norm)')
_VISUAL_TYPE, _PATCH_BIAS = 'embedding.visual_type', 'embedding.patches.bias'


@ADAPTERS.register_module('imoe_uni_perceiver')
class FolderAdapter(WeightAdapter):
    """transformers has no such model, so the names are imoe's, and the config has all its arguments."""

    model_class = UniPerceiver

    def arguments(self, config: Config) -> dict[str, Any]:
        for key in 'arguments', 'extra_state':
            check_value(config.get(key), dict, key)
        return config['arguments']

    def build(self, config: Config, model_class: type[nn.Module]) -> nn.Module:
        model = super().build(config, model_class)
        model.set_extra_state(config['extra_state'])
        return model

    def config(self, model: UniPerceiver) -> dict[str, Any]:
        tasks = {  # A type may have been given as a class.
            name: {**section, 'type': getattr(section['type'], '__name__', section['type'])}
            for name, section in model.arguments['tasks'].items()
        }
        return {'arguments': model.arguments | {'tasks': tasks}, 'extra_state': model.get_extra_state()}


@ADAPTERS.register_module('uni_perceiver')
class UniPerceiverAdapter(FileAdapter):
    model_class = UniPerceiver

    def recognizes(self, names: Collection[str]) -> bool:
        return any(name.startswith(('token_embed.', 'video_embed.', 'fused_encoder.')) for name in names)

    def from_stored(self, tensors: Tensors, model: UniPerceiver) -> Tensors:
        plain: dict[str, Tensor] = {}
        experts: dict[str, dict[int, Tensor]] = {}
        renamed = {own_name(original): tensor[...] for original, tensor in tensors.items()}
        for name, tensor in split_qkv(renamed).items():
            if match := _EXPERT.search(name):
                experts.setdefault(_EXPERT.sub('', name), {})[int(match[1])] = tensor
            else:
                plain[name] = _reshaped(name, tensor)
        own = model.state_dict().keys()
        # Old models always added the visual type. Converted files have it in the bias, yet still hold it.
        old = any(name.startswith('encoder.') for name in tensors)
        if old and _VISUAL_TYPE not in own and {_VISUAL_TYPE, _PATCH_BIAS} <= plain.keys():
            plain[_PATCH_BIAS] = plain[_PATCH_BIAS].float() + plain[_VISUAL_TYPE]

        result: Tensors = {name: plain[name] for name in plain if name in own or not _is_spare(name, plain)}
        for name, found in experts.items():
            if sorted(found) != list(range(len(found))) or len({t.shape for t in found.values()}) > 1:
                raise UserError(
                    f'The file has the experts {sorted(found)} of {name}: some are missing or odd.'
                )
            result[name] = stack([found[index] for index in sorted(found)])
        return result


def own_name(original: str) -> str:
    """imoe's name for a tensor of the original, before ``qkv`` is split and the experts are stacked."""
    return apply_rules(apply_rules(original, _OLD_TO_NEW), _NEW_TO_OWN)


def _reshaped(name: str, tensor: Tensor) -> Tensor:
    if name.endswith('_type') and tensor.ndim == 2:  # Only the first row of either table is ever read.
        return tensor[0]
    if '.log_scales.' in name or name.endswith(('_residual.scale', '.prompt_bias', '.similarity_scale')):
        return tensor.squeeze()
    return tensor


def _is_spare(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """A visual norm is spare only as a copy of the text's. Otherwise its loss must be reported."""
    if '.visual_norm.' not in name:
        return bool(_OPTIONAL.search(name))
    text_norm = tensors.get(name.replace('.visual_norm.', '.norm.'))
    return text_norm is not None and torch.equal(text_norm, tensors[name])
