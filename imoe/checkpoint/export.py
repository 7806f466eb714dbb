"""Joins a checkpoint's weights into one ordinary safetensors file."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import nn

from imoe.checkpoint import folder
from imoe.checkpoint.part import Weights
from imoe.checkpoint.reader import Checkpoint
from imoe.errors import RunError, UserError
from imoe.parallel.world import current_world
from imoe.storage import atomic_write


def export_weights(
    checkpoint_path: str | os.PathLike[str],
    file: str | os.PathLike[str],
    replace: Mapping[str, torch.Tensor] | None = None,
    model: nn.Module | None = None,
) -> None:
    """Writes the model's tensors to ``file``, holding one at a time in memory. Needs no launcher.

    Args:
        checkpoint_path: A checkpoint of any layout, or a folder whose newest whole one is taken.
        file: Replaced only once the new file is complete.
        replace: Tensors to write in place of the saved ones of the same names.
        model: As in ``Checkpoint.weights``. It may be on the meta device.
    """
    checkpoint = Checkpoint(checkpoint_path, optimizer=False)
    write_file(Path(file), lambda partial: _stream(checkpoint.weights(model), replace or {}, partial))


def write_file(target: Path, write: Callable[[Path], None]) -> None:
    """Has the first rank call ``write`` on a temporary name, which replaces ``target`` once it is whole."""

    def export() -> None:
        if target.is_dir():
            raise UserError(f'Cannot export to {target}: it is a folder. Give the name of a file.')
        if target.exists() and folder.is_checkpoint(target.resolve().parent):
            raise UserError(f'Cannot export to {target}: that would overwrite a file in a checkpoint.')
        try:
            with atomic_write(target) as partial:
                write(partial)
        except SafetensorError as error:
            raise RunError(f'Cannot write {target}: {error}') from error

    current_world().first(export)


def _stream(weights: Weights, replace: Mapping[str, torch.Tensor], file: Path) -> None:
    """Writes the header and then each tensor. The library's writer would need them all at once."""
    names = sorted(weights, key=lambda name: -weights.dtype(name).itemsize)  # Keeps every tensor aligned.
    header: dict[str, object] = {'__metadata__': {'format': 'pt'}}
    end = 0
    for name in names:
        dtype, shape = weights.dtype(name), weights.shape(name)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {'dtype': _code(name, dtype), 'shape': shape, 'data_offsets': [start, end]}
    encoded = json.dumps(header, separators=(',', ':')).encode()
    encoded += b' ' * (-len(encoded) % 8)
    with file.open('wb') as stream:
        stream.write(len(encoded).to_bytes(8, 'little') + encoded)
        for name in names:
            tensor = replace[name].to(weights.dtype(name)) if name in replace else weights[name]
            stream.write(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _code(name: str, dtype: torch.dtype) -> str:
    """What safetensors calls a dtype."""
    try:
        return json.loads(save({'probe': torch.empty(0, dtype=dtype, device='cpu')})[8:])['probe']['dtype']
    except (KeyError, ValueError):
        raise UserError(f'Cannot export {name}: safetensors has no dtype for {dtype}.') from None
