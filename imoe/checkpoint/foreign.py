"""Weights that are not a checkpoint: safetensors, PyTorch files, and a model's own formats."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from imoe.errors import UserError
from imoe.pickles import read_pickle

_SUFFIXES = ('.safetensors', '.pth', '.pt', '.bin', '.pkl')


def open_file(model: nn.Module | None, path: Path, own: Mapping[str, Any]) -> Mapping[str, torch.Tensor]:
    """The weights of anything but a checkpoint, under the model's names."""
    reader = getattr(model, 'foreign_weights', None)
    if reader is not None and (foreign := reader(path)) is not None:
        return foreign
    if not path.exists():
        raise UserError(f'Cannot load weights from {path}: it does not exist.')
    if path.is_dir() or path.suffix not in _SUFFIXES:
        accepted = f'a checkpoint, a work directory, or a file ending in {", ".join(_SUFFIXES)}'
        raise UserError(f'Cannot load weights from {path}. Accepted: {accepted}.')
    content = _read(path)
    for key in 'model', 'state_dict', 'module':
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else []
    tensors = {_unwrapped(str(name), own): value for name, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        raise UserError(
            f"{path} has no tensors by name, at its top or under 'model', 'state_dict' or 'module'."
        )
    for name, tensor in tensors.items():
        if name in own and (tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided):
            raise UserError(f'{name} in {path} is not an ordinary dense tensor.')
    rename = getattr(model, 'rename_weights', None)
    return rename(tensors) if rename else tensors


def _read(file: Path) -> Any:
    """Maps the file into memory, so that a tensor is read only when it is used."""
    try:
        if file.suffix == '.safetensors':
            return load_file(file)
        return torch.load(file, map_location='cpu', weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # Damaged files raise a dozen kinds.
        if file.suffix == '.pkl' or isinstance(error, pickle.UnpicklingError) or 'weights_only' in str(error):
            return read_pickle(file)  # It leaves other objects inert, but reads the whole file at once.
        reason = str(error).partition('\n')[0] or type(error).__name__
        raise UserError(f'Cannot load weights from {file}: {reason.rstrip(".")}.') from error


def _unwrapped(name: str, own: Mapping[str, Any]) -> str:
    """The name without what DDP and ``torch.compile`` add, unless the model itself has that."""
    if name not in own:
        name = name.replace('_orig_mod.', '')
    while name not in own and name.startswith('module.'):
        name = name.removeprefix('module.')
    return name
