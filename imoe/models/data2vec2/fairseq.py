"""The checkpoints of fairseq's ``data2vec_multi``, read without running the code that they name."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from imoe.errors import UserError
from imoe.pickles import read_pickle

if TYPE_CHECKING:
    from imoe.models.data2vec2.encoder import TextEncoder

_TEXT = 'modality_encoders.TEXT.'
_RULES = {
    r'^local_encoder\.embed_': 'embedding.',
    r'^local_encoder\.layernorm_embedding': 'embedding.norm',
    r'^decoder\.blocks\.(\d+)\.0': r'decoder.convolutions.\1',
    r'^decoder\.proj\.(?=weight|bias)': 'decoder.proj.0.',
    r'^blocks\.': 'layers.',
    r'\.norm1\.': '.attention_norm.',
    r'\.norm2\.': '.feed_forward_norm.',
    r'\.attn\.proj\.': '.attention.o.',
    r'\.mlp\.fc1\.': '.feed_forward.up.',
    r'\.mlp\.fc2\.': '.feed_forward.down.',
}


def read(path: Path, model: 'TextEncoder') -> dict[str, Tensor] | None:
    """The weights of such a file under the names of ``model``, or None if it is another kind of file."""
    if path.suffix not in ('.pt', '.pth') or not path.is_file():
        return None
    content = read_pickle(path)
    state = content.get('model') if isinstance(content, dict) else None
    if not isinstance(state, dict) or not any(str(name).startswith('modality_encoders.') for name in state):
        return None
    if not any(str(name).startswith(_TEXT) for name in state):
        raise UserError(f'{path} holds a data2vec 2.0 model for images or audio, and none for text.')
    if any(str(name).startswith(f'{_TEXT}context_encoder.') for name in state):
        raise UserError(f'{path} was trained with a prenet_depth above 0, and only 0 is supported.')
    config = content.get('cfg')
    if isinstance(config, dict) and isinstance(config.get('model'), dict):
        _check_settings(path, config['model'], model)
    weights = rename(state)
    if not hasattr(model, 'teacher'):
        return {name: t for name, t in weights.items() if not name.startswith(('teacher.', 'decoder.'))}
    return weights


def rename(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The ``model`` entry of a checkpoint under imoe's names. Its ``_ema`` becomes the teacher."""
    weights = dict(pair for name, value in state.items() for pair in _renamed(str(name), value))
    averages = state.get('_ema')
    for name, value in averages.items() if isinstance(averages, Mapping) else ():
        name = str(name).removeprefix('blocks.')  # It has the prefix unless ema_encoder_only was set.
        if name[:1].isdigit():
            weights.update(_renamed(f'teacher.{name}', value))
    return weights


def _renamed(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(value, Tensor):
        return
    name = name.removeprefix(_TEXT)
    for pattern, replacement in _RULES.items():
        name = re.sub(pattern, replacement, name)
    # fairseq numbers the activations between the projections too.
    name = re.sub(r'^decoder\.proj\.(\d+)', lambda match: f'decoder.projections.{int(match[1]) // 2}', name)
    if '.attn.qkv.' in name and value.ndim:
        for letter, part in zip('qkv', value.tensor_split(3), strict=True):
            yield name.replace('.attn.qkv.', f'.attention.{letter}.'), part
    else:
        yield name, value


def _check_settings(path: Path, settings: Mapping[str, Any], model: 'TextEncoder') -> None:
    """Those that change the results without changing any shape."""
    if settings.get('layer_norm_first'):
        raise UserError(f'{path} was trained with layer_norm_first, and only post-norm blocks are supported.')
    for key in ('num_heads', 'norm_eps'):
        found, own = settings.get(key), getattr(model, key)
        if isinstance(found, int | float) and found != own:
            raise UserError(f'{path} was trained with {key}={found!r}, but model.{key} is {own!r}.')
