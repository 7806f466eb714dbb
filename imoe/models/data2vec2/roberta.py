"""Hugging Face's RoBERTa folders. They compute the same encoder, with the positions stored differently.

RoBERTa's first position is row ``pad_id + 1`` of its table, and it adds a token type that never varies.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from imoe.errors import ConfigError, UserError
from imoe.models.huggingface import (
    CONFIG,
    StoredTensors,
    dense_tensors,
    model_type,
    read_json,
    require_settings,
    require_supported,
    write_folder,
)

if TYPE_CHECKING:
    from imoe.models.data2vec2.encoder import TextEncoder

_POSITIONS, _TYPES = 'embedding.positions.weight', 'embeddings.token_type_embeddings.weight'
_MODULES = {  # The name in imoe, and the stored one. {} is the number of a layer.
    'embedding.tokens': 'embeddings.word_embeddings',
    'embedding.positions': 'embeddings.position_embeddings',
    'embedding.norm': 'embeddings.LayerNorm',
    'layers.{}.attention.q': 'encoder.layer.{}.attention.self.query',
    'layers.{}.attention.k': 'encoder.layer.{}.attention.self.key',
    'layers.{}.attention.v': 'encoder.layer.{}.attention.self.value',
    'layers.{}.attention.o': 'encoder.layer.{}.attention.output.dense',
    'layers.{}.attention_norm': 'encoder.layer.{}.attention.output.LayerNorm',
    'layers.{}.feed_forward.up': 'encoder.layer.{}.intermediate.dense',
    'layers.{}.feed_forward.down': 'encoder.layer.{}.output.dense',
    'layers.{}.feed_forward_norm': 'encoder.layer.{}.output.LayerNorm',
    'head.hidden': 'classifier.dense',
    'head.output': 'classifier.out_proj',
}
_STORED = {stored: own for own, stored in _MODULES.items()}
_SETTINGS = {
    'vocab_size': 'vocab_size',
    'hidden_size': 'hidden_size',
    'num_layers': 'num_hidden_layers',
    'num_heads': 'num_attention_heads',
    'ffn_hidden_size': 'intermediate_size',
    'pad_id': 'pad_token_id',
    'norm_eps': 'layer_norm_eps',
}
_NORM_EPS = 1e-5  # RoBERTa has one value for all norms, and this is the embedding's here.
_FIXED = {
    'hidden_act': 'gelu',
    'position_embedding_type': 'absolute',
    'is_decoder': False,
    'layer_norm_eps': _NORM_EPS,
}


def read(folder: Path, model: 'TextEncoder') -> dict[str, Tensor] | None:
    """The weights of such a folder under the names of ``model``, or None if it is another kind of folder."""
    if model_type(folder) not in ('roberta', 'xlm-roberta'):
        return None
    config = read_json(folder / CONFIG)
    for key, accepted in _FIXED.items():
        require_supported(folder / CONFIG, key, config.get(key, accepted), accepted)
    require_settings(folder / CONFIG, config, {name: getattr(model, name) for name in _SETTINGS}, _SETTINGS)
    weights = dict(StoredTensors(folder, _own_name))
    if not {_POSITIONS, _TYPES} <= weights.keys():
        raise UserError(f'{folder} lacks the table of positions, or that of token types.')
    table = weights[_POSITIONS].float() + weights.pop(_TYPES)[0]
    if (most := len(table) - model.pad_id - 1) < model.max_positions:
        raise UserError(f'{folder} has {most} positions, but model.max_positions is {model.max_positions}.')
    weights[_POSITIONS] = torch.cat([table[:1], table[model.pad_id :][: model.max_positions + 1]])
    if hasattr(model, 'teacher'):
        blocks = {name: tensor for name, tensor in weights.items() if name.startswith('layers.')}
        weights |= {name.replace('layers', 'teacher', 1): tensor for name, tensor in blocks.items()}
    return weights


def save(
    model: 'TextEncoder',
    folder: Path,
    max_shard_size: int | str,
    average_experts: bool,
    extra: Mapping[str, Any],
) -> None:
    """Write the student, and its head if it has one."""
    advice = 'Export to a .safetensors file.'
    for key, fixed in (('linear_probe', False), ('pooling', 'first'), ('norm_eps', _NORM_EPS)):
        if (found := getattr(model, key, fixed)) != fixed:
            raise ConfigError(
                f'model.{key}', f'found {found!r}, but only {fixed!r} can be exported as RoBERTa. {advice}'
            )
    state = dense_tensors(model, average_experts, 'gelu', model.ffn_hidden_size)
    table = state[_POSITIONS]
    state[_POSITIONS] = torch.cat([table.new_zeros(model.pad_id, model.hidden_size), table[1:]])
    tensors = {stored: tensor for name, tensor in state.items() if (stored := _translate(name, _MODULES))}
    tensors[_TYPES] = table.new_zeros(1, model.hidden_size)
    config = {
        'architectures': ['RobertaModel'],
        'model_type': 'roberta',
        **{key: getattr(model, own) for own, key in _SETTINGS.items()},
        'hidden_act': 'gelu',
        'max_position_embeddings': len(state[_POSITIONS]),
        'type_vocab_size': 1,
        'hidden_dropout_prob': model.dropouts.feed_forward,
        'attention_probs_dropout_prob': model.dropouts.attention,
        'initializer_range': model.init_std,
        'torch_dtype': str(table.dtype).removeprefix('torch.'),
    }
    if classes := getattr(model, 'num_classes', None):
        tensors = {
            name if name.startswith('classifier.') else f'roberta.{name}': t for name, t in tensors.items()
        }
        config |= {'architectures': ['RobertaForSequenceClassification'], 'num_labels': classes}
    if names := getattr(model, 'class_names', None):
        config['id2label'] = dict(enumerate(names))
    write_folder(folder, tensors, config, extra, max_shard_size)


def _own_name(stored: str) -> str | None:
    """None for what has no use here: the pooler and the heads of other tasks."""
    stored = stored.removeprefix('roberta.')
    return stored if stored == _TYPES else _translate(stored, _STORED)


def _translate(name: str, modules: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition('.')
    other = modules.get(re.sub(r'\d+', '{}', module))
    return other and f'{other.format(*re.findall(r"[0-9]+", module))}.{kind}'
