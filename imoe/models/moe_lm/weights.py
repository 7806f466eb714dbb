"""Hugging Face's Mixtral folder."""

import inspect
import warnings
from typing import Any, ClassVar

from torch import nn

from imoe.arguments import PositiveFloat, PositiveInt, check_value
from imoe.errors import ConfigError, UserError
from imoe.layers import MoE
from imoe.models.moe_lm.model import MoELM
from imoe.pretrained.adapter import Config, WeightAdapter, require_supported
from imoe.pretrained.lazy import Tensors
from imoe.registry import ADAPTERS

NOT_APPLIED = ('router_jitter_noise', 'attention_dropout')
# Arguments of MoE that the format fixes at their defaults. The others are stored, or act in training only.
_FIXED = ('activation', 'bias', 'num_shared_experts', 'score', 'normalize', 'scale', 'num_groups')
_EXPERT = 'model.layers.{}.block_sparse_moe.experts.{}'


@ADAPTERS.register_module('mixtral')
class MixtralAdapter(WeightAdapter):
    model_class = MoELM
    architecture = 'MixtralForCausalLM'
    strict = True
    config_keys: ClassVar = {
        'vocab_size': 'vocab_size',
        'hidden_size': 'hidden_size',
        'num_layers': 'num_hidden_layers',
        'num_heads': 'num_attention_heads',
        'num_kv_heads': 'num_key_value_heads',
        'head_size': 'head_dim',
        'ffn_hidden_size': 'intermediate_size',
        'rope_theta': 'rope_theta',
        'norm_eps': 'rms_norm_eps',
        'moe.num_experts': 'num_local_experts',
        'moe.top_k': 'num_experts_per_tok',
    }
    # Without the explicit None, transformers would take ids 1 and 2 for special tokens.
    config_defaults: ClassVar = {'bos_token_id': None, 'eos_token_id': None}
    names: ClassVar = {
        'embedding': 'model.embed_tokens',
        'norm': 'model.norm',
        'head': 'lm_head',
        'layers.{}.attention_norm': 'model.layers.{}.input_layernorm',
        'layers.{}.attention.q': 'model.layers.{}.self_attn.q_proj',
        'layers.{}.attention.k': 'model.layers.{}.self_attn.k_proj',
        'layers.{}.attention.v': 'model.layers.{}.self_attn.v_proj',
        'layers.{}.attention.o': 'model.layers.{}.self_attn.o_proj',
        'layers.{}.feed_forward_norm': 'model.layers.{}.post_attention_layernorm',
        'layers.{}.feed_forward.router': 'model.layers.{}.block_sparse_moe.gate',
        'layers.{}.feed_forward.experts.up_weight': (f'{_EXPERT}.w1.weight', f'{_EXPERT}.w3.weight'),
        'layers.{}.feed_forward.experts.down_weight': f'{_EXPERT}.w2.weight',
    }

    def arguments(self, config: Config) -> dict[str, Any]:
        config = {'rms_norm_eps': 1e-5, **config, 'rope_theta': _rope_theta(config)}
        window = config.get('sliding_window')
        positions = config.get('max_position_embeddings')
        require_supported('hidden_act', config.get('hidden_act', 'silu'), 'silu')
        require_supported('tie_word_embeddings', config.get('tie_word_embeddings', False), False)
        if not (window and positions and window >= positions):
            require_supported('sliding_window', window, None)
        for key in self.config_keys.values():  # The heads are checked before the head size is made from them.
            if key == 'head_dim' and config.get(key) is None:
                config[key] = config['hidden_size'] // config['num_attention_heads']
            wanted = PositiveFloat if key in ('rope_theta', 'rms_norm_eps') else PositiveInt
            check_value(config.get(key), wanted, key)
        arguments = super().arguments(config)
        arguments['moe'] |= {'aux_loss': 'pooled', 'aux_loss_coef': config.get('router_aux_loss_coef', 0.001)}
        return arguments | {'max_positions': positions, 'init_std': config.get('initializer_range', 0.02)}

    def build(self, config: Config, model_class: type[nn.Module]) -> nn.Module:
        for key in NOT_APPLIED:
            if config.get(key):
                warnings.warn(f'config.json: imoe trains without {key} ({config[key]}).', stacklevel=4)
        return super().build(config, model_class)

    def settings(self, model: MoELM) -> dict[str, Any]:
        if model.moe is None or not all(isinstance(block.feed_forward, MoE) for block in model.blocks()):
            key, found = ('moe', None) if model.moe is None else ('moe.layers', model.moe.get('layers'))
            problem = f"found {found!r}, but Mixtral's format has experts in all layers."
            raise ConfigError(f'model.{key}', problem)
        expert_size = model.moe.get('ffn_hidden_size') or model.ffn_hidden_size
        return super().settings(model) | {'ffn_hidden_size': expert_size}

    def config(self, model: MoELM) -> dict[str, Any]:
        config = super().config(model)
        defaults = {name: parameter.default for name, parameter in inspect.signature(MoE).parameters.items()}
        moe = defaults | (model.moe or {})
        capacity = 'capacity_factor' if moe['eval_capacity_factor'] is None else 'eval_capacity_factor'
        fixed = {name: defaults[name] for name in _FIXED} | {'bias_update_rate': 0, capacity: 0}
        for name, value in fixed.items():
            if moe[name] != value:
                advice = ' Set eval_capacity_factor=0 to drop in training only.' if name == capacity else ''
                problem = f"found {moe[name]!r}, but Mixtral's format has only {value!r}.{advice}"
                raise ConfigError(f'model.moe.{name}', problem)
        if model.max_positions is not None:
            config['max_position_embeddings'] = model.max_positions
        return config | {
            'hidden_act': 'silu',
            'sliding_window': None,
            'tie_word_embeddings': False,
            'initializer_range': model.init_std,
            'router_aux_loss_coef': moe['aux_loss_coef'],
        }

    def from_stored(self, tensors: Tensors, model: MoELM) -> Tensors:
        used = {name: tensor for name, tensor in tensors.items() if not name.endswith('rotary_emb.inv_freq')}
        return super().from_stored(used, model)


def _rope_theta(config: Config) -> Any:
    for key in 'rope_scaling', 'rope_parameters':
        if not isinstance(config.get(key) or {}, dict):
            raise UserError(f'found {key}={config[key]!r}, expected an object or null.')
    rope = config.get('rope_scaling') or config.get('rope_parameters') or {}
    require_supported('rope_type', rope.get('rope_type', rope.get('type', 'default')), 'default')
    return rope.get('rope_theta', config.get('rope_theta', 1e6))
