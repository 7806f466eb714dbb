"""Hugging Face's ViTMAE folder, and those of the two classifiers there that compute ``ViTClassifier``."""

from typing import Any, ClassVar

import torch
from torch import nn

from imoe.errors import ConfigError, UserError
from imoe.logs import logger
from imoe.models.mae.autoencoder import MAE
from imoe.models.mae.classifier import ViTClassifier
from imoe.models.mae.transformer import Stack
from imoe.pretrained.adapter import Config, WeightAdapter, class_labels, require_supported
from imoe.pretrained.lazy import Tensors
from imoe.registry import ADAPTERS

# By the argument in imoe: the key in config.json, and what transformers takes where that is absent.
_ENCODER_SETTINGS: dict[str, tuple[str, Any]] = {
    'image_size': ('image_size', 224),
    'patch_size': ('patch_size', 16),
    'channels': ('num_channels', 3),
    'hidden_size': ('hidden_size', 768),
    'num_layers': ('num_hidden_layers', 12),
    'num_heads': ('num_attention_heads', 12),
    'ffn_hidden_size': ('intermediate_size', 3072),
    'activation': ('hidden_act', 'gelu'),
    'norm_eps': ('layer_norm_eps', 1e-12),
    'qkv_bias': ('qkv_bias', True),
    'dropout': ('hidden_dropout_prob', 0.0),
    'attention_dropout': ('attention_probs_dropout_prob', 0.0),
}
_SETTINGS = _ENCODER_SETTINGS | {
    'init_std': ('initializer_range', 0.02),
    'decoder_hidden_size': ('decoder_hidden_size', 512),
    'decoder_num_layers': ('decoder_num_hidden_layers', 8),
    'decoder_num_heads': ('decoder_num_attention_heads', 16),
    'decoder_ffn_hidden_size': ('decoder_intermediate_size', 2048),
    'mask_ratio': ('mask_ratio', 0.75),
    'norm_pix_loss': ('norm_pix_loss', False),
}
_ACTIVATIONS = {'gelu': 'gelu', 'gelu_pytorch_tanh': 'gelu_tanh', 'gelu_new': 'gelu_tanh'}
# Weights of another model would load with these changed, and compute something else or train nothing.
_MUST_AGREE = ('patch_size', 'hidden_size', 'num_heads', 'decoder_num_heads', 'activation', 'qkv_bias')
_SHOULD_AGREE = ('norm_eps', 'norm_pix_loss')
# BEiT's switches: what transformers takes where one is absent, and what makes it a ViT that averages.
_PLAIN_BEIT = {
    'use_mean_pooling': (True, True),
    'use_absolute_position_embeddings': (False, True),
    'use_relative_position_bias': (False, False),
    'use_shared_relative_position_bias': (False, False),
    'layer_scale_init_value': (0.1, 0.0),
}
_IN_BLOCK = {
    'attention_norm': 'layernorm_before',
    'attention.q': 'attention.attention.query',
    'attention.k': 'attention.attention.key',
    'attention.v': 'attention.attention.value',
    'attention.o': 'attention.output.dense',
    'feed_forward_norm': 'layernorm_after',
    'feed_forward.up': 'intermediate.dense',
    'feed_forward.down': 'output.dense',
}


def _names(root: str) -> dict[str, str]:
    """``root`` is what the format calls the encoder."""
    names = {
        'encoder.class_token': f'{root}.embeddings.cls_token',
        'encoder.positions': f'{root}.embeddings.position_embeddings',
        'encoder.patches': f'{root}.embeddings.patch_embeddings.projection',
        'encoder.norm': f'{root}.layernorm',
        'decoder.positions': 'decoder.decoder_pos_embed',
        'decoder.embedding': 'decoder.decoder_embed',
        'decoder.norm': 'decoder.decoder_norm',
        'decoder.head': 'decoder.decoder_pred',
        'norm': f'{root}.pooler.layernorm',
        'head': 'classifier',
    }
    for own, stored in _IN_BLOCK.items():
        names['encoder.layers.{}.' + own] = root + '.encoder.layer.{}.' + stored
        names['decoder.layers.{}.' + own] = 'decoder.decoder_layers.{}.' + stored
    return names


class _VisionAdapter(WeightAdapter):
    config_keys: ClassVar = {name: key for name, (key, _) in _SETTINGS.items()}
    names = _names('vit')
    _root = 'vit'
    _read_settings = _SETTINGS

    def arguments(self, config: Config) -> dict[str, Any]:
        arguments = {name: config.get(key, default) for name, (key, default) in self._read_settings.items()}
        require_supported('hidden_act', arguments['activation'], *_ACTIVATIONS)
        return arguments | {'activation': _ACTIVATIONS[arguments['activation']]}

    def settings(self, model: MAE | ViTClassifier) -> dict[str, Any]:
        encoder = model.encoder
        settings = {name: value for name, value in vars(encoder.style).items() if name in _SETTINGS}
        settings |= _sizes(encoder) | {'image_size': encoder.patches.image_size}
        settings |= {'patch_size': encoder.patch_size, 'channels': encoder.patches.in_channels}
        if isinstance(model, MAE):
            settings |= {f'decoder_{name}': value for name, value in _sizes(model.decoder).items()}
            settings |= {'mask_ratio': model.mask_ratio, 'norm_pix_loss': model.norm_pix_loss}
        return settings

    def config(self, model: Any) -> dict[str, Any]:
        style = model.encoder.style
        if style.skip_from_norm:
            problem = 'found True, which transformers lacks. Export to a .safetensors file.'
            raise ConfigError('model.skip_from_norm', problem)
        activation = next(stored for stored, own in _ACTIVATIONS.items() if own == style.activation)
        return super().config(model) | {'hidden_act': activation}

    def check(self, config: Config, model: Any) -> None:
        stored = self.arguments(config)
        for name, value in self.settings(model).items():
            if name in (*_MUST_AGREE, *_SHOULD_AGREE) and stored[name] != value:
                problem = f'calls for model.{name}={stored[name]!r}, but it is {value!r}.'
                if name in _MUST_AGREE:
                    raise UserError(f'it {problem}')
                logger.warning(f'config.json {problem} The results will differ from those of transformers.')

    def from_stored(self, tensors: Tensors, model: Any) -> Tensors:
        respelled = {}
        for name, tensor in tensors.items():
            if not name.startswith((f'{self._root}.', 'decoder.', 'classifier.')):  # The encoder alone.
                name = f'{self._root}.{name}'
            # The first spelling is how transformers 5 saves it.
            respelled[name.replace('decoder.decoder_encoder.layer.', 'decoder.decoder_layers.')] = tensor
        return super().from_stored(respelled, model)

    def dense_layer(self, model: MAE | ViTClassifier) -> tuple[str, int]:
        return model.encoder.style.activation, model.encoder.ffn_hidden_size


@ADAPTERS.register_module('vit_mae')
class ViTMAEAdapter(_VisionAdapter):
    """A classifier takes the encoder alone."""

    model_class = MAE
    architecture = 'ViTMAEForPreTraining'

    def imports(self, model: Any) -> bool:
        return isinstance(model, MAE | ViTClassifier)

    def from_stored(self, tensors: Tensors, model: Any) -> Tensors:
        own = super().from_stored(tensors, model)
        parts = ('encoder.', 'decoder.') if isinstance(model, MAE) else ('encoder.',)
        return {name: tensor for name, tensor in own.items() if name.startswith(parts)}


@ADAPTERS.register_module('vit')
class ViTAdapter(_VisionAdapter):
    """ViT's classifier reads the class token."""

    model_class = ViTClassifier
    architecture = 'ViTForImageClassification'
    _read_settings = _ENCODER_SETTINGS
    _pool = 'class'

    def exports(self, model: Any) -> bool:
        return isinstance(model, ViTClassifier) and model.pool == self._pool

    def arguments(self, config: Config) -> dict[str, Any]:
        return super().arguments(config) | {'num_classes': len(class_labels(config)), 'pool': self._pool}

    def build(self, config: Config, model_class: type[nn.Module]) -> nn.Module:
        model: Any = super().build(config, model_class)
        model.class_names = class_labels(config)
        return model

    def config(self, model: ViTClassifier) -> dict[str, Any]:
        names = model.class_names or [str(index) for index in range(model.num_classes)]
        return super().config(model) | {'id2label': dict(enumerate(names))}

    def check(self, config: Config, model: ViTClassifier) -> None:
        super().check(config, model)
        if model.pool != self._pool:
            raise UserError(f'it calls for model.pool={self._pool!r}, but it is {model.pool!r}.')
        if model.batch_norm is not None:
            raise UserError('it calls for model.batch_norm=False, but it is True.')

    def to_stored(self, tensors: Tensors, model: ViTClassifier) -> Tensors:
        if model.batch_norm is not None:  # In evaluation it is a linear map, which the head absorbs.
            statistics = {key: tensors.pop(f'batch_norm.{key}')[...] for key in model.batch_norm.state_dict()}
            weight = tensors['head.weight'][...] / (statistics['running_var'] + model.batch_norm.eps).sqrt()
            bias = tensors['head.bias'][...] - weight @ statistics['running_mean']
            tensors |= {'head.weight': weight, 'head.bias': bias}
        return super().to_stored(tensors, model)


@ADAPTERS.register_module('beit')
class BeitAdapter(ViTAdapter):
    """BEiT's classifier, with its additions switched off, averages the patches.

    It has no bias on its keys. One would add the same to all scores of a query, and change nothing.
    """

    architecture = 'BeitForImageClassification'
    names = _names('beit')
    _root = 'beit'
    _pool = 'mean'

    def arguments(self, config: Config) -> dict[str, Any]:
        for key, (default, needed) in _PLAIN_BEIT.items():
            require_supported(key, config.get(key, default), needed)
        return super().arguments(config)

    def config(self, model: ViTClassifier) -> dict[str, Any]:
        config = super().config(model) | {key: needed for key, (_, needed) in _PLAIN_BEIT.items()}
        del config['qkv_bias']
        return config | {'drop_path_rate': 0.0}

    def from_stored(self, tensors: Tensors, model: ViTClassifier) -> Tensors:
        own = super().from_stored(tensors, model)
        return own | _zero_biases(own, '.attention.k.weight')

    def to_stored(self, tensors: Tensors, model: ViTClassifier) -> Tensors:
        tensors = _zero_biases(tensors, '.attention.q.weight', '.attention.v.weight') | tensors
        kept = {name: tensor for name, tensor in tensors.items() if not name.endswith('.attention.k.bias')}
        return super().to_stored(kept, model)


def _zero_biases(tensors: Tensors, *weight_suffixes: str) -> Tensors:
    return {
        name.removesuffix('weight') + 'bias': torch.zeros(weight.shape[:1], dtype=weight.dtype)
        for name, weight in tensors.items()
        if name.endswith(weight_suffixes)
    }


def _sizes(stack: Stack) -> dict[str, Any]:
    sizes = {key: getattr(stack, key) for key in ('hidden_size', 'num_heads', 'ffn_hidden_size')}
    return sizes | {'num_layers': len(stack.layers)}
