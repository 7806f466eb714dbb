"""The checkpoints of fairseq's ``data2vec_multi``, read without running the code that they name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from imoe.errors import UserError
from imoe.models.data2vec2.encoder import TextEncoder
from imoe.pickles import read_pickle
from imoe.pretrained.adapter import FileAdapter
from imoe.pretrained.lazy import Tensors
from imoe.pretrained.names import apply_rules, split_qkv
from imoe.registry import ADAPTERS

_TEXT = 'modality_encoders.TEXT.'
_RULES = {
    r'^local_encoder\.embed_': 'embedding.',
    r'^local_encoder\.layernorm_embedding': 'embedding.norm',
    r'^decoder\.blocks\.(\d+)\.0': r'decoder.convolutions.\1',
    r'^decoder\.proj\.(?=weight|bias)': 'decoder.proj.0.',
    r'^blocks\.': 'layers.',
    r'\.norm1\.': '.attention_norm.',
    r'\.norm2\.': '.feed_forward_norm.',
    r'\.attn\.qkv\.': '.attention.qkv.',
    r'\.attn\.proj\.': '.attention.o.',
    r'\.mlp\.fc1\.': '.feed_forward.up.',
    r'\.mlp\.fc2\.': '.feed_forward.down.',
}


@ADAPTERS.register_module('data2vec_multi')
class FairseqAdapter(FileAdapter):
    model_class = TextEncoder

    def read_file(self, file: Path, model: TextEncoder) -> Tensors | None:
        if file.suffix not in ('.pt', '.pth') or not file.is_file():
            return None
        content = read_pickle(file)
        state = content.get('model') if isinstance(content, dict) else None
        names = [str(name) for name in state] if isinstance(state, dict) else []
        if not any(name.startswith('modality_encoders.') for name in names):
            return None
        if not any(name.startswith(_TEXT) for name in names):
            raise UserError(f'{file} holds a data2vec 2.0 model for images or audio, and none for text.')
        if any(name.startswith(f'{_TEXT}context_encoder.') for name in names):
            raise UserError(f'{file} was trained with a prenet_depth above 0, and only 0 is supported.')
        config = content.get('cfg')
        if isinstance(config, dict) and isinstance(config.get('model'), dict):
            _check_settings(file, config['model'], model)
        unused = () if hasattr(model, 'teacher') else ('teacher.', 'decoder.')
        weights = rename(content['model'])
        return {name: tensor for name, tensor in weights.items() if not name.startswith(unused)}


def rename(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The ``model`` entry of a checkpoint under imoe's names. Its ``_ema`` becomes the teacher."""
    weights = {_own_name(str(name)): value for name, value in state.items()}
    averages = state.get('_ema')
    if isinstance(averages, Mapping):
        for name, value in averages.items():
            name = str(name).removeprefix('blocks.')  # It has the prefix unless ema_encoder_only was set.
            if name[:1].isdigit():
                weights[_own_name(f'teacher.{name}')] = value
    return split_qkv({name: value for name, value in weights.items() if isinstance(value, Tensor)})


def _own_name(name: str) -> str:
    name = apply_rules(name.removeprefix(_TEXT), _RULES)
    # fairseq numbers the activations between the projections too.
    return re.sub(r'^decoder\.proj\.(\d+)', lambda match: f'decoder.projections.{int(match[1]) // 2}', name)


def _check_settings(path: Path, settings: Mapping[str, Any], model: TextEncoder) -> None:
    """Those that change the results without changing any shape."""
    if settings.get('layer_norm_first'):
        raise UserError(f'{path} was trained with layer_norm_first, and only post-norm blocks are supported.')
    for key in ('num_heads', 'norm_eps'):
        found, own = settings.get(key), getattr(model, key)
        if isinstance(found, int | float) and found != own:
            raise UserError(f'{path} was trained with {key}={found!r}, but model.{key} is {own!r}.')
