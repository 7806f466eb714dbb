"""Hugging Face's Mixtral folder: ``config.json`` beside one or several safetensors files."""

import inspect
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from imoe.arguments import PositiveFloat, PositiveInt, check_value
from imoe.errors import ConfigError, RunError, UserError
from imoe.layers import MoE

if TYPE_CHECKING:
    from imoe.models.moe_lm.model import MoELM

_CONFIG, _SINGLE, _INDEX = 'config.json', 'model.safetensors', 'model.safetensors.index.json'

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


def is_mixtral(path: Path) -> bool:
    """Whether ``path`` is a folder whose ``config.json`` says so."""
    return (path / _CONFIG).is_file() and _read_json(path / _CONFIG).get('model_type') == 'mixtral'


def read_arguments(folder: Path) -> dict[str, Any]:
    """The arguments of the ``MoELM`` that a folder describes."""
    config = _read_config(folder)
    for key in ('router_jitter_noise', 'attention_dropout'):
        if config.get(key):
            warnings.warn(f'{folder / _CONFIG}: imoe trains without {key} ({config[key]}).', stacklevel=3)
    arguments = {ours: config[theirs] for ours, theirs in _SETTINGS.items()}
    moe = {name: arguments.pop(f'moe.{name}') for name in ('num_experts', 'top_k')}
    moe |= {'aux_loss': 'pooled', 'aux_loss_coef': config.get('router_aux_loss_coef', 0.001)}
    return arguments | {
        'moe': moe,
        'max_positions': config.get('max_position_embeddings'),
        'init_std': config.get('initializer_range', 0.02),
    }


class MixtralWeights(Mapping[str, Tensor]):
    """A folder's weights under the names of ``model``. A tensor is read when asked for, and not kept.

    The config, and the name and shape of every tensor, are checked against ``model`` at once.
    """

    def __init__(self, folder: Path, model: 'MoELM') -> None:
        config = _read_config(folder)
        for ours, value in _settings_of(model).items():
            if value != config[theirs := _SETTINGS[ours]]:
                raise UserError(
                    f'{folder / _CONFIG} has {theirs}={config[theirs]!r}, but model.{ours} is {value!r}.'
                )
        self._layout = _layout(config)
        self._files = {}
        shapes = {}
        for file in _weight_files(folder):
            with _open(file) as reader:
                for name in reader.keys():  # noqa: SIM118
                    self._files[name], shapes[name] = file, reader.get_slice(name).get_shape()
        for names, shape in self._layout.values():
            expected = list(shape[-2:])
            for name in names:
                if (found := shapes.pop(name, None)) != expected:
                    problem = 'is missing' if found is None else f'has shape {found}'
                    raise UserError(f'{folder}: tensor {name} {problem}; {_CONFIG} calls for {expected}.')
        if stray := [name for name in shapes if not name.endswith('rotary_emb.inv_freq')]:
            raise UserError(f'{folder}: tensor {stray[0]} has no place in the model of {_CONFIG}.')

    def __getitem__(self, key: str) -> Tensor:
        names, shape = self._layout[key]
        for index, name in enumerate(names):
            with _open(self._files[name]) as reader:
                part = reader.get_tensor(name)
            if index == 0:
                whole = part.new_empty(len(names), *part.shape)
            whole[index] = part
        return whole.view(shape)

    def shape(self, key: str) -> tuple[int, ...]:
        """The shape of a tensor, without reading it."""
        return self._layout[key][1]

    def __contains__(self, key: object) -> bool:
        return key in self._layout  # Mapping's own would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout)

    def __len__(self) -> int:
        return len(self._layout)


def save(model: 'MoELM', folder: Path, max_shard_size: int | str, extra: Mapping[str, Any]) -> None:
    """Write ``model`` to ``folder``, copying one shard at a time."""
    from huggingface_hub import split_state_dict_into_shards_factory  # Slow to import, and seldom needed.

    config = _config_of(model)
    if taken := sorted(config.keys() & extra.keys()):
        raise ConfigError(taken[0], 'is set by the model, and cannot be given.')
    state = model.state_dict()
    tensors: dict[str, Tensor] = {}
    for ours, (names, shape) in _layout(config).items():
        tensors.update(zip(names, state[ours].reshape(-1, *shape[-2:]), strict=True))
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern='model{suffix}.safetensors',
        max_shard_size=max_shard_size,
    )
    # Without the explicit None, transformers would take ids 1 and 2 for special tokens.
    documents = {_CONFIG: {**config, 'bos_token_id': None, 'eos_token_id': None, **extra}}
    if split.is_sharded:
        documents[_INDEX] = {'metadata': split.metadata, 'weight_map': split.tensor_to_filename}
    written = [*split.filename_to_tensors, *documents]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier export is touched only once all of the new one is on disk.
        with tempfile.TemporaryDirectory(prefix='.partial-', dir=folder) as partial:
            for file, names in split.filename_to_tensors.items():
                shard = {name: tensors[name].to('cpu', copy=True) for name in names}
                save_file(shard, Path(partial, file), metadata={'format': 'pt'})
            for file, document in documents.items():
                Path(partial, file).write_text(json.dumps(document, indent=2) + '\n', encoding='utf-8')
            for file in split.filename_to_tensors:  # safetensors makes files that only their owner can read.
                shutil.copymode(Path(partial, _CONFIG), Path(partial, file))
            for file in written:
                Path(partial, file).replace(folder / file)
        for stale in [folder / _SINGLE, folder / _INDEX, *folder.glob('model-*-of-*.safetensors')]:
            if stale.name not in written:
                stale.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise RunError(f'Could not write {folder}: {error}') from error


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


def _read_config(folder: Path) -> dict[str, Any]:
    """``config.json``, with every key of ``_SETTINGS`` filled in. Refuses what imoe does not compute."""
    file = folder / _CONFIG
    config = _read_json(file)
    rope = config.get('rope_scaling') or config.get('rope_parameters') or {}
    window, positions = config.get('sliding_window'), config.get('max_position_embeddings')
    for key, found, accepted in [
        ('model_type', config.get('model_type'), 'mixtral'),
        ('hidden_act', config.get('hidden_act', 'silu'), 'silu'),
        ('tie_word_embeddings', config.get('tie_word_embeddings', False), False),
        ('rope_type', rope.get('rope_type', rope.get('type', 'default')), 'default'),
        ('sliding_window', None if window and positions and window >= positions else window, None),
    ]:
        if found != accepted:
            raise UserError(f'{file} has {key}={found!r}, and only {accepted!r} is supported.')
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


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise UserError(f'{folder} has neither {_SINGLE} nor {_INDEX}. Pickled .bin files are not read.')
    files = _read_json(folder / _INDEX).get('weight_map')
    if not isinstance(files, dict):
        raise UserError(f'{folder / _INDEX} has no weight_map.')
    return sorted({folder / str(file) for file in files.values()})


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework='pt')
    except (OSError, SafetensorError) as error:
        raise UserError(f'Could not read {file}: {error}') from None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        document = json.loads(file.read_text(encoding='utf-8-sig'))
    except (OSError, ValueError) as error:
        raise UserError(f'Could not read {file}: {error}') from None
    if not isinstance(document, dict):
        raise UserError(f'{file} holds no JSON object.')
    return document
