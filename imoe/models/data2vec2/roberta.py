"""Hugging Face's RoBERTa folders. They compute the same encoder, with the positions stored differently.

RoBERTa's first position is row ``pad_id + 1`` of its table, and it adds a token type that never varies.
"""

from typing import Any, ClassVar

import torch
from torch import nn

from imoe.arguments import NonNegativeInt, check_value, construct
from imoe.errors import ConfigError, UserError
from imoe.models.data2vec2.classifier import Data2VecTextClassifier
from imoe.models.data2vec2.encoder import TextEncoder
from imoe.pretrained.adapter import Config, WeightAdapter, class_labels, require_supported
from imoe.pretrained.lazy import Tensors
from imoe.registry import ADAPTERS

_POSITIONS = 'embedding.positions.weight'
_TYPES = 'embeddings.token_type_embeddings.weight'
_CLASSIFIER = 'RobertaForSequenceClassification'
_NORM_EPS = 1e-5  # RoBERTa has one value for all norms, and this is the embedding's here.
_FIXED = {
    'hidden_act': 'gelu',
    'position_embedding_type': 'absolute',
    'is_decoder': False,
    'layer_norm_eps': _NORM_EPS,
}


@ADAPTERS.register_module(['roberta', 'xlm-roberta'])
class RobertaAdapter(WeightAdapter):
    """The student, and its head if it has one. A teacher starts as a copy of the student."""

    model_class = TextEncoder
    architecture = 'RobertaModel'
    config_keys: ClassVar = {
        'vocab_size': 'vocab_size',
        'hidden_size': 'hidden_size',
        'num_layers': 'num_hidden_layers',
        'num_heads': 'num_attention_heads',
        'ffn_hidden_size': 'intermediate_size',
        'pad_id': 'pad_token_id',
        'norm_eps': 'layer_norm_eps',
    }
    names: ClassVar = {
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

    def arguments(self, config: Config) -> dict[str, Any]:
        for key, accepted in _FIXED.items():
            require_supported(key, config.get(key, accepted), accepted)
        return super().arguments(config)

    def build(self, config: Config, model_class: type[nn.Module]) -> nn.Module:
        for key in 'max_position_embeddings', 'pad_token_id':
            check_value(config.get(key), NonNegativeInt, key)
        arguments = self.arguments(config)
        arguments['max_positions'] = config['max_position_embeddings'] - config['pad_token_id'] - 1
        if _CLASSIFIER not in str(config.get('architectures')):
            return construct(model_class, arguments, '')
        labels = class_labels(config)
        classifier = construct(Data2VecTextClassifier, arguments | {'num_classes': len(labels)}, '')
        classifier.class_names = labels
        return classifier

    def config(self, model: TextEncoder) -> dict[str, Any]:
        for key, fixed in (('linear_probe', False), ('pooling', 'first'), ('norm_eps', _NORM_EPS)):
            found = getattr(model, key, fixed)
            if found != fixed:
                problem = f'found {found!r}, but only {fixed!r} can be exported as RoBERTa.'
                raise ConfigError(f'model.{key}', f'{problem} Export to a .safetensors file.')
        config = super().config(model) | {
            'hidden_act': 'gelu',
            'max_position_embeddings': model.pad_id + 1 + model.max_positions,
            'type_vocab_size': 1,
            'hidden_dropout_prob': model.dropouts.feed_forward,
            'attention_probs_dropout_prob': model.dropouts.attention,
            'initializer_range': model.init_std,
        }
        if isinstance(model, Data2VecTextClassifier):
            config |= {'architectures': [_CLASSIFIER], 'num_labels': model.num_classes}
            if model.class_names:
                config['id2label'] = dict(enumerate(model.class_names))
        return config

    def from_stored(self, tensors: Tensors, model: TextEncoder) -> Tensors:
        stored = {name.removeprefix('roberta.'): tensor for name, tensor in tensors.items()}
        # What the table leaves as it is has no use here: the pooler, and the heads of other tasks.
        renamed = super().from_stored(stored, model)
        own = {name: tensor for name, tensor in renamed.items() if name not in stored}
        if _POSITIONS not in own or _TYPES not in stored:
            raise UserError('it lacks the table of positions, or that of token types.')
        table = own[_POSITIONS][...].float() + stored[_TYPES][...][0]
        most = len(table) - model.pad_id - 1
        if most < model.max_positions:
            raise UserError(f'it has {most} positions, but model.max_positions is {model.max_positions}.')
        own[_POSITIONS] = torch.cat([table[:1], table[model.pad_id :][: model.max_positions + 1]])
        if hasattr(model, 'teacher'):
            blocks = {name: tensor for name, tensor in own.items() if name.startswith('layers.')}
            own |= {name.replace('layers', 'teacher', 1): tensor for name, tensor in blocks.items()}
        return own

    def to_stored(self, tensors: Tensors, model: TextEncoder) -> Tensors:
        table = tensors[_POSITIONS][...]
        tensors[_POSITIONS] = torch.cat([table.new_zeros(model.pad_id, model.hidden_size), table[1:]])
        renamed = super().to_stored(tensors, model)
        stored = {name: tensor for name, tensor in renamed.items() if name not in tensors}
        stored[_TYPES] = table.new_zeros(1, model.hidden_size)
        root = 'roberta.' if isinstance(model, Data2VecTextClassifier) else ''
        return {name if name.startswith('classifier.') else root + name: stored[name] for name in stored}

    def dense_layer(self, model: TextEncoder) -> tuple[str, int]:
        return 'gelu', model.ffn_hidden_size
