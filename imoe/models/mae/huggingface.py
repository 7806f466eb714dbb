"""Hugging Face's ViTMAE folder, and those of the two classifiers there that compute ``ViTClassifier``."""

import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from imoe.arguments import construct
from imoe.errors import ConfigError, UserError
from imoe.models.huggingface import CONFIG, StoredTensors, dense_tensors, model_type, read_json, write_folder
from imoe.models.mae.transformer import Encoder, Stack

if TYPE_CHECKING:
    from imoe.models.mae import MAE, ViTClassifier

logger = logging.getLogger('imoe')

# By the argument in imoe: the key in config.json, and what transformers takes where that is absent.
_SETTINGS: dict[str, tuple[str, Any]] = {
    'image_size': ('image_size', 224),
    'patch_size': ('patch_size', 16),
    'channels': ('num_channels', 3),
    'hidden_size': ('hidden_size', 768),
    'num_layers': ('num_hidden_layers', 12),
    'num_heads': ('num_attention_heads', 12),
    'ffn_hidden_size': ('intermediate_size', 3072),
    'decoder_hidden_size': ('decoder_hidden_size', 512),
    'decoder_num_layers': ('decoder_num_hidden_layers', 8),
    'decoder_num_heads': ('decoder_num_attention_heads', 16),
    'decoder_ffn_hidden_size': ('decoder_intermediate_size', 2048),
    'mask_ratio': ('mask_ratio', 0.75),
    'norm_pix_loss': ('norm_pix_loss', False),
    'activation': ('hidden_act', 'gelu'),
    'norm_eps': ('layer_norm_eps', 1e-12),
    'qkv_bias': ('qkv_bias', True),
    'dropout': ('hidden_dropout_prob', 0.0),
    'attention_dropout': ('attention_probs_dropout_prob', 0.0),
    'init_std': ('initializer_range', 0.02),
}
_ACTIVATIONS = {'gelu': 'gelu', 'gelu_pytorch_tanh': 'gelu_tanh', 'gelu_new': 'gelu_tanh'}
# Weights of another model would load with these changed, and compute something else or train nothing.
_MUST_AGREE = (
    'patch_size',
    'hidden_size',
    'num_heads',
    'decoder_num_heads',
    'activation',
    'qkv_bias',
    'pool',
    'batch_norm',
)
_SHOULD_AGREE = ('norm_eps', 'norm_pix_loss')
# BEiT's switches: what transformers takes where one is absent, and what makes it a ViT that averages.
_PLAIN_BEIT = {
    'use_mean_pooling': (True, True),
    'use_absolute_position_embeddings': (False, True),
    'use_relative_position_bias': (False, False),
    'use_shared_relative_position_bias': (False, False),
    'layer_scale_init_value': (0.1, 0.0),
}

# Each start of a name, in imoe and on disk.
_PREFIXES = {
    'encoder.class_token': 'vit.embeddings.cls_token',
    'encoder.positions': 'vit.embeddings.position_embeddings',
    'encoder.patches.': 'vit.embeddings.patch_embeddings.projection.',
    'encoder.layers.': 'vit.encoder.layer.',
    'encoder.norm.': 'vit.layernorm.',
    'decoder.positions': 'decoder.decoder_pos_embed',
    'decoder.embedding.': 'decoder.decoder_embed.',
    'decoder.layers.': 'decoder.decoder_layers.',
    'decoder.norm.': 'decoder.decoder_norm.',
    'decoder.head.': 'decoder.decoder_pred.',
    'norm.': 'vit.pooler.layernorm.',
    'head.': 'classifier.',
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
_BLOCK = re.compile(r'(?<=\d\.).+(?=\.(?:weight|bias)$)')


def encoder_settings(encoder: Encoder) -> dict[str, Any]:
    """The arguments that built ``encoder``, as far as ``config.json`` has them."""
    patches = encoder.patches
    sizes = {
        'image_size': patches.image_size,
        'patch_size': encoder.patch_size,
        'channels': patches.in_channels,
    }
    return (
        sizes
        | _sizes(encoder)
        | {key: value for key, value in vars(encoder.style).items() if key in _SETTINGS}
    )


def autoencoder_settings(model: 'MAE') -> dict[str, Any]:
    decoder = {f'decoder_{key}': value for key, value in _sizes(model.decoder).items()}
    objective = {'mask_ratio': model.mask_ratio, 'norm_pix_loss': model.norm_pix_loss}
    return encoder_settings(model.encoder) | decoder | objective


def weights_for(path: Path, settings: Mapping[str, Any]) -> StoredTensors | None:
    """The tensors of a ViTMAE folder that a model of these settings has a use for, under imoe's names."""
    if model_type(path) != 'vit_mae':
        return None
    _compare(path, _read_arguments(path), settings)
    parts = ('encoder.', 'decoder.') if 'mask_ratio' in settings else ('encoder.',)
    return StoredTensors(path, lambda name: own if (own := _own_name(name)).startswith(parts) else None)


def classifier_weights(path: Path, model: 'ViTClassifier') -> StoredTensors | None:
    """All the tensors of a folder such as ``save_classifier`` writes, under imoe's names."""
    if (kind := model_type(path)) not in ('vit', 'beit'):
        return None
    config = read_json(path / CONFIG)
    for key, (default, needed) in _PLAIN_BEIT.items() if kind == 'beit' else ():
        if (found := config.get(key, default)) != needed:
            raise UserError(f'{path / CONFIG} has {key}={found!r}, and ViTClassifier computes only {needed}.')
    _compare(
        path,
        _read_arguments(path, kind) | {'pool': 'class' if kind == 'vit' else 'mean', 'batch_norm': False},
        encoder_settings(model.encoder) | {'pool': model.pool, 'batch_norm': model.batch_norm is not None},
    )
    tensors = StoredTensors(path, lambda name: _own_name(name.removeprefix('beit.')))
    for name in [name for name in tensors if name.endswith('.q.bias') and kind == 'beit']:
        shape = tensors.shape(name)
        tensors.offer(name.replace('.q.', '.k.'), shape, functools.partial(torch.zeros, shape))
    return tensors


def load(cls: type['MAE'], folder: Path) -> 'MAE':
    """The model that a folder describes, with its weights."""
    arguments = _read_arguments(folder)
    try:
        with torch.device('meta'):
            model = construct(cls, arguments, '')
    except ConfigError as error:
        raise UserError(f'{folder / CONFIG}: {error}') from None
    weights = StoredTensors(folder, _own_name)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in (*shapes, *weights):
        if (found := weights.shape(name) if name in weights else 'none') != shapes.get(name):
            expected = shapes.get(name, 'none')
            raise UserError(
                f'{folder}: for {_stored_name(name)} it has {found}, but {CONFIG} calls for {expected}.'
            )
    model.load_state_dict({name: tensor.float() for name, tensor in weights.items()}, assign=True)
    return model


def save_autoencoder(model: 'MAE', folder: Path, max_shard_size: int | str, average_experts: bool) -> None:
    config = {'architectures': ['ViTMAEForPreTraining'], 'model_type': 'vit_mae'}
    config |= _config_of(autoencoder_settings(model), model.encoder)
    write_folder(folder, _stored_tensors(model, average_experts), config, {}, max_shard_size)


def save_classifier(
    model: 'ViTClassifier', folder: Path, max_shard_size: int | str, average_experts: bool
) -> None:
    """ViT's format reads the class token. BEiT's, with its additions switched off, averages the patches."""
    names = model.class_names or [str(index) for index in range(model.num_classes)]
    config = _config_of(encoder_settings(model.encoder), model.encoder) | {'id2label': dict(enumerate(names))}
    tensors = _stored_tensors(model, average_experts)
    if model.batch_norm is not None:  # In evaluation it is a linear map, which the head absorbs.
        statistics = {key: tensors.pop(f'batch_norm.{key}') for key in model.batch_norm.state_dict()}
        weight = tensors['classifier.weight'] / (statistics['running_var'] + model.batch_norm.eps).sqrt()
        bias = tensors['classifier.bias'] - weight @ statistics['running_mean']
        tensors |= {'classifier.weight': weight, 'classifier.bias': bias}
    if model.pool == 'class':
        config |= {'architectures': ['ViTForImageClassification'], 'model_type': 'vit'}
    else:
        config |= {
            'architectures': ['BeitForImageClassification'],
            'model_type': 'beit',
            'use_mean_pooling': True,
        }
        config |= {
            'use_absolute_position_embeddings': True,
            'layer_scale_init_value': 0.0,
            'drop_path_rate': 0.0,
        }
        del config['qkv_bias']
        for name in [name for name in tensors if name.endswith(('query.weight', 'value.weight'))]:
            tensors.setdefault(name.replace('.weight', '.bias'), tensors[name].new_zeros(len(tensors[name])))
        # BEiT has no bias on its keys. One would add the same to all scores of a query, and change nothing.
        tensors = {
            re.sub(r'^vit\.', 'beit.', name): tensor
            for name, tensor in tensors.items()
            if not name.endswith('key.bias')
        }
    write_folder(folder, tensors, config, {}, max_shard_size)


def _sizes(stack: Stack) -> dict[str, Any]:
    sizes = {key: getattr(stack, key) for key in ('hidden_size', 'num_heads', 'ffn_hidden_size')}
    return sizes | {'num_layers': len(stack.layers)}


def _config_of(settings: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
    if encoder.style.skip_from_norm:
        raise ConfigError(
            'model.skip_from_norm', 'found True, which transformers lacks. Export to a .safetensors file.'
        )
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == settings['activation'])
    return {_SETTINGS[key][0]: value for key, value in settings.items()} | {'hidden_act': activation}


def _compare(path: Path, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for key in (*_MUST_AGREE, *_SHOULD_AGREE):
        if key in settings and settings[key] != stored[key]:
            problem = f'{path / CONFIG} calls for model.{key}={stored[key]!r}, but it is {settings[key]!r}.'
            if key in _MUST_AGREE:
                raise UserError(problem)
            logger.warning(f'{problem} The results will differ from those of transformers.')


def _read_arguments(folder: Path, kind: str = 'vit_mae') -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    arguments = {ours: config.get(*theirs) for ours, theirs in _SETTINGS.items()}
    for key, found, accepted in [
        ('model_type', config.get('model_type'), [kind]),
        ('hidden_act', arguments['activation'], list(_ACTIVATIONS)),
    ]:
        if found not in accepted:
            raise UserError(f'{folder / CONFIG} has {key}={found!r}. Accepted: {", ".join(accepted)}.')
    return arguments | {'activation': _ACTIVATIONS[arguments['activation']]}


def _stored_tensors(model: 'MAE | ViTClassifier', average_experts: bool) -> dict[str, Tensor]:
    tensors = dense_tensors(
        model, average_experts, model.encoder.style.activation, model.encoder.ffn_hidden_size
    )
    return {_stored_name(name): tensor for name, tensor in tensors.items()}


def _stored_name(name: str) -> str:
    return _translate(name, _PREFIXES, _IN_BLOCK)


def _own_name(name: str) -> str:
    # The first spelling is how transformers 5 saves it.
    name = name.replace('decoder.decoder_encoder.layer.', 'decoder.decoder_layers.')
    if not name.startswith(('vit.', 'decoder.', 'classifier.')):  # ViTMAEModel, the encoder alone.
        name = f'vit.{name}'
    return _translate(
        name, *({theirs: ours for ours, theirs in table.items()} for table in (_PREFIXES, _IN_BLOCK))
    )


def _translate(name: str, prefixes: Mapping[str, str], in_block: Mapping[str, str]) -> str:
    name = next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)
    return _BLOCK.sub(lambda match: in_block.get(match[0], match[0]), name)
