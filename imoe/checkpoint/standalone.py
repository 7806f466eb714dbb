"""One safetensors file that holds a model's weights and all that it takes to use them."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from imoe.checkpoint.export import write_file
from imoe.errors import UserError
from imoe.pretrained.lazy import Tensors
from imoe.pretrained.saving import cast_floats

FORMAT_VERSION = 1


def save_standalone(
    model: nn.Module, config: dict[str, Any], file: str | os.PathLike[str], dtype: torch.dtype | None = None
) -> None:
    """Write a whole model. ``config`` and the model's extra state go into the header, as JSON."""
    state = model.state_dict()
    tensors: Tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    extra = {name: value for name, value in state.items() if name not in tensors}
    header = json.dumps({'format_version': FORMAT_VERSION, 'config': config, 'extra_state': extra})
    write_file(Path(file), cast_floats(tensors, dtype), imoe=header)


def read_header(file: str | os.PathLike[str]) -> dict[str, Any]:
    """The ``config`` and the ``extra_state`` of such a file."""
    try:
        with safe_open(file, 'pt') as opened:
            header = json.loads((opened.metadata() or {})['imoe'])
    except KeyError:
        problem = 'holds only weights. Give a checkpoint, a work directory or the result of export --fold.'
        raise UserError(f'{file} {problem}') from None
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        raise UserError(f'{file} is neither a checkpoint nor a whole safetensors file: {error}.') from None
    if header.get('format_version') != FORMAT_VERSION:
        raise UserError(
            f'{file} has format {header.get("format_version")!r}, and this imoe reads {FORMAT_VERSION}.'
        )
    return header
