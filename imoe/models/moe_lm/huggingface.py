"""Hugging Face's Mixtral folder: ``config.json`` beside one or several safetensors files."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from imoe.arguments import PositiveFloat, PositiveInt, check_value
from imoe.errors import ConfigError, UserError
from imoe.layers import MoE
from imoe.models.huggingface import (
    CONFIG,
    StoredTensors,
    read_json,
    require_settings,
    require_supported,
    write_folder,
)
from imoe.storage import hub_reason
from imoe.tensors import LazyTensors

if TYPE_CHECKING:
    from imoe.models.moe_lm.model import MoELM

HUB_PREFIX = 'hub:'
NOT_APPLIED = ('router_jitter_noise', 'attention_dropout')

# The settings that weights depend on: the key in imoe, and the one in config.json.
_SETTINGS = {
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
# Arguments of MoE that the format fixes at their defaults. The others are stored, or act in training only.
_FIXED = ('activation', 'bias', 'num_shared_experts', 'score', 'normalize', 'scale', 'num_groups')
_NAMES = {
    'embedding.weight': 'model.embed_tokens.weight',
    'norm.weight': 'model.norm.weight',
    'head.weight': 'lm_head.weight',
}
_LAYER_NAMES = {
    'attention_norm.weight': 'input_layernorm.weight',
    **{f'attention.{letter}.weight': f'self_attn.{letter}_proj.weight' for letter in 'qkvo'},
    'feed_forward_norm.weight': 'post_attention_layernorm.weight',
    'feed_forward.router.weight': 'block_sparse_moe.gate.weight',
}
_EXPERT_NAMES = {'up_weight': ('w1', 'w3'), 'down_weight': ('w2',)}


def read_arguments(folder: Path) -> dict[str, Any]:
    """The arguments of the ``MoELM`` that a folder describes."""
    config = read_json(folder / CONFIG)
    arguments = arguments_from(config, folder / CONFIG)
    for key in NOT_APPLIED:
        if config.get(key):
            warnings.warn(f'{folder / CONFIG}: imoe trains without {key} ({config[key]}).', stacklevel=3)
    return arguments


def arguments_from(config: Mapping[str, Any], file: str | Path) -> dict[str, Any]:
    """The same for the content of a ``config.json``. ``file`` names it in messages."""
    config = _completed(dict(config), file)
    arguments = {ours: config[theirs] for ours, theirs in _SETTINGS.items()}
    moe = {name: arguments.pop(f'moe.{name}') for name in ('num_experts', 'top_k')}
    moe |= {'aux_loss': 'pooled', 'aux_loss_coef': config.get('router_aux_loss_coef', 0.001)}
    return arguments | {
        'moe': moe,
        'max_positions': config.get('max_position_embeddings'),
        'init_std': config.get('initializer_range', 0.02),
    }


def download(name: str, model: 'MoELM') -> Path:
    """The folder of a model on the hub. No weight is fetched unless its config fits ``model``."""
    import huggingface_hub  # Slow to import, and seldom needed.

    def fetch(*patterns: str) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=[CONFIG, *patterns]))
        except Exception as error:  # Each version of the client has its own kinds of network error.
            raise UserError(f'the Hugging Face hub did not give {name!r}: {hub_reason(error)}.') from None

    _matching_config(fetch(), model)
    return fetch('model*.safetensors', 'model.safetensors.index.json')


def _matching_config(folder: Path, model: 'MoELM') -> dict[str, Any]:
    config = _completed(read_json(folder / CONFIG), folder / CONFIG)
    require_settings(folder / CONFIG, config, _settings_of(model), _SETTINGS)
    return config


class MixtralWeights(LazyTensors):
    """A folder's weights under the names of ``model``. A tensor is read when asked for, and not kept.

    The config, and the name and shape of every tensor, are checked against ``model`` at once.
    """

    def __init__(self, folder: Path, model: 'MoELM') -> None:
        super().__init__()
        layout = _layout(_matching_config(folder, model))
        self._stored = StoredTensors(folder)
        shapes = {name: list(self._stored.shape(name)) for name in self._stored}
        for own, (names, shape) in layout.items():
            self.offer(own, shape, functools.partial(self._stack, names, shape))
            expected = list(shape[-2:])
            for name in names:
                if (found := shapes.pop(name, None)) != expected:
                    problem = 'is missing' if found is None else f'has shape {found}'
                    raise UserError(f'{folder}: tensor {name} {problem}; {CONFIG} calls for {expected}.')
        if stray := [name for name in shapes if not name.endswith('rotary_emb.inv_freq')]:
            raise UserError(f'{folder}: tensor {stray[0]} has no place in the model of {CONFIG}.')

    def _stack(self, names: list[str], shape: tuple[int, ...]) -> Tensor:
        for index, name in enumerate(names):
            part = self._stored[name]
            if index == 0:
                whole = part.new_empty(len(names), *part.shape)
            whole[index] = part
        return whole.view(shape)


def save(model: 'MoELM', folder: Path, max_shard_size: int | str, extra: Mapping[str, Any]) -> None:
    """Write ``model`` to ``folder``, copying one shard at a time."""
    config = _config_of(model)
    state = model.state_dict()
    tensors: dict[str, Tensor] = {}
    for ours, (names, shape) in _layout(config).items():
        tensors.update(zip(names, state[ours].reshape(-1, *shape[-2:]), strict=True))
    # Without the explicit None, transformers would take ids 1 and 2 for special tokens.
    extra = {'bos_token_id': None, 'eos_token_id': None, **extra}
    write_folder(folder, tensors, config, extra, max_shard_size)


def _settings_of(model: 'MoELM') -> dict[str, Any]:
    """The values of ``_SETTINGS``, for a model that has experts in every layer."""
    layers = [block.feed_forward for block in model.blocks()]
    if model.moe is None or not all(isinstance(layer, MoE) for layer in layers):
        key, found = ('moe', None) if model.moe is None else ('moe.layers', model.moe.get('layers'))
        raise ConfigError(f'model.{key}', f"found {found!r}, but Mixtral's format has experts in all layers.")
    settings = {
        key: model.moe[key.removeprefix('moe.')] if key.startswith('moe.') else getattr(model, key)
        for key in _SETTINGS
    }
    return settings | {'ffn_hidden_size': model.moe.get('ffn_hidden_size') or model.ffn_hidden_size}


def _config_of(model: 'MoELM') -> dict[str, Any]:
    """The ``config.json`` of ``model``. Refuses a model whose logits transformers would not repeat."""
    config = {_SETTINGS[key]: value for key, value in _settings_of(model).items()}
    defaults = {name: parameter.default for name, parameter in inspect.signature(MoE).parameters.items()}
    moe = defaults | (model.moe or {})
    capacity = 'capacity_factor' if moe['eval_capacity_factor'] is None else 'eval_capacity_factor'
    for name, fixed in {
        **{name: defaults[name] for name in _FIXED},
        'bias_update_rate': 0,
        capacity: 0,
    }.items():
        if moe[name] != fixed:
            advice = ' Set eval_capacity_factor=0 to drop in training only.' if name == capacity else ''
            raise ConfigError(
                f'model.moe.{name}', f"found {moe[name]!r}, but Mixtral's format has only {fixed!r}.{advice}"
            )
    if model.max_positions is not None:
        config['max_position_embeddings'] = model.max_positions
    return {
        'architectures': ['MixtralForCausalLM'],
        'model_type': 'mixtral',
        **config,
        'hidden_act': 'silu',
        'sliding_window': None,
        'tie_word_embeddings': False,
        'initializer_range': model.init_std,
        'router_aux_loss_coef': moe['aux_loss_coef'],
        'torch_dtype': str(model.head.weight.dtype).removeprefix('torch.'),
    }


def _layout(config: Mapping[str, Any]) -> dict[str, tuple[list[str], tuple[int, ...]]]:
    """For each of imoe's tensors, the stored tensors that are stacked into it, and its shape."""
    hidden, ffn, experts = config['hidden_size'], config['intermediate_size'], config['num_local_experts']
    q, kv = (config[key] * config['head_dim'] for key in ('num_attention_heads', 'num_key_value_heads'))
    shapes = {
        'embedding': (config['vocab_size'], hidden),
        'head': (config['vocab_size'], hidden),
        'q': (q, hidden),
        'k': (kv, hidden),
        'v': (kv, hidden),
        'o': (hidden, q),
        'router': (experts, hidden),
        'up_weight': (experts, 2, ffn, hidden),
        'down_weight': (experts, hidden, ffn),
    }
    stored = {ours: [theirs] for ours, theirs in _NAMES.items()}
    for layer in range(config['num_hidden_layers']):
        for ours, theirs in _LAYER_NAMES.items():
            stored[f'layers.{layer}.{ours}'] = [f'model.layers.{layer}.{theirs}']
        for ours, parts in _EXPERT_NAMES.items():
            stored[f'layers.{layer}.feed_forward.experts.{ours}'] = [
                f'model.layers.{layer}.block_sparse_moe.experts.{expert}.{part}.weight'
                for expert in range(experts)
                for part in parts
            ]
    return {  # What has no entry in `shapes` is a norm.
        ours: (names, shapes.get(ours.removesuffix('.weight').rpartition('.')[2], (hidden,)))
        for ours, names in stored.items()
    }


def _completed(config: dict[str, Any], file: str | Path) -> dict[str, Any]:
    """``config.json``, with every key of ``_SETTINGS`` filled in. Refuses what imoe does not compute."""
    for key in 'rope_scaling', 'rope_parameters':
        if not isinstance(config.get(key) or {}, dict):
            raise UserError(f'{file} has {key}={config[key]!r}, expected an object or null.')
    rope = config.get('rope_scaling') or config.get('rope_parameters') or {}
    window, positions = config.get('sliding_window'), config.get('max_position_embeddings')
    for key, found, accepted in [
        ('model_type', config.get('model_type'), 'mixtral'),
        ('hidden_act', config.get('hidden_act', 'silu'), 'silu'),
        ('tie_word_embeddings', config.get('tie_word_embeddings', False), False),
        ('rope_type', rope.get('rope_type', rope.get('type', 'default')), 'default'),
        ('sliding_window', None if window and positions and window >= positions else window, None),
    ]:
        require_supported(file, key, found, accepted)
    config['rope_theta'] = rope.get('rope_theta', config.get('rope_theta', 1e6))
    config.setdefault('rms_norm_eps', 1e-5)
    try:
        for key in _SETTINGS.values():  # The heads are checked before the head size is worked out from them.
            if key == 'head_dim' and config.get(key) is None:
                config[key] = config['hidden_size'] // config['num_attention_heads']
            wanted = PositiveFloat if key in ('rope_theta', 'rms_norm_eps') else PositiveInt
            check_value(config.get(key), wanted, key)
    except ConfigError as error:
        raise UserError(f'{file}: {error}') from None
    return config
