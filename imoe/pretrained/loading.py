"""Finds the adapter for a folder, a hub name or a file, and reads the weights through it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from imoe.errors import UserError
from imoe.memory import require_memory
from imoe.pretrained.adapter import FileAdapter, WeightAdapter, adapter_for, adapters, require_supported
from imoe.pretrained.conversions import convert
from imoe.pretrained.folders import (
    CONFIG,
    HUB_PREFIX,
    is_pretrained,
    local_folder,
    naming,
    read_config,
    stored_tensors,
    with_hub_prefix,
)
from imoe.pretrained.lazy import LazyTensors, Tensors, equal
from imoe.pretrained.names import stored_templates
from imoe.pretrained.quantized import is_fp8
from imoe.pretrained.source import Source, source_of
from imoe.protocols import GeneratesText, HasWeightAdapter, offers


def load_pretrained(
    path: str | os.PathLike[str],
    dtype: torch.dtype = torch.float32,
    model_class: type[nn.Module] | None = None,
) -> Any:
    """The model of a Hugging Face folder or of a name on the hub, on the CPU and in evaluation mode.

    Args:
        dtype: Of the floating-point weights.
        model_class: To build in place of the adapter's ``model_class``, which it must derive from.
    """
    path = Path(with_hub_prefix(path))
    file = local_folder(path) / CONFIG
    config = read_config(file)
    known = {
        model_type: adapter
        for model_type, adapter in adapters().items()
        if not isinstance(adapter, FileAdapter)
        and issubclass(model_class or adapter.model_class, adapter.model_class)
    }
    with naming(file), torch.device('meta'):
        advice = '' if model_class else 'Import an adapter of your own first (--import MODULE).'
        require_supported('model_type', config.get('model_type'), *known, advice=advice)
        adapter = known[config['model_type']]
        model = adapter.build(config, model_class or adapter.model_class)
    _require_memory(model, dtype, str(file))
    tensors = _exact_weights(adapter, path, stored_tensors(path), model)
    if any(name not in tensors for name, _ in model.named_buffers()):  # Only the constructor can fill those.
        model = adapter.build(config, type(model))
    _assign(model, tensors, dtype)
    if offers(type(model), GeneratesText) and 'source' not in dir(model):
        model.source = Source.read(path).with_dtypes()  # type: ignore[assignment]
    return model.eval()


def load_source(model: Any) -> None:
    """Give a model on the meta device the weights of its ``source``, in fp32 on the CPU.

    Only what the folder cannot have is initialized: buffers that are new or never saved.
    """
    path = model.source.path
    _require_memory(model, torch.float32, 'path')
    weights = read_weights(model, path)
    assert weights is not None
    tensors, _ = convert(weights.entries, model)
    state = model.state_dict(keep_vars=True)
    add_tied_names(tensors, state)
    for name, tensor in tensors.items():
        if name not in state or tuple(tensor.shape) != state[name].shape:
            raise UserError(f'The model cannot take {name}, of shape {list(tensor.shape)}, from {path}.')
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name not in tensors:
            empty = torch.empty_like(tensor, device='cpu')
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, empty)
    model.reset_parameters()
    _assign(model, tensors, torch.float32)
    model.source = model.source.with_dtypes()


def read_weights(model: nn.Module, path: str | os.PathLike[str]) -> LazyTensors | None:
    """The weights at ``path`` under the names of ``model``, or None if no adapter of its own reads that."""
    path = Path(path)
    if not is_pretrained(path):
        results = (adapter.read_file(path, model) for adapter in _file_adapters(model))
        return next((LazyTensors(tensors) for tensors in results if tensors is not None), None)
    file = local_folder(path) / CONFIG  # No weight is downloaded unless the config fits.
    config = read_config(file)
    model_type = config.get('model_type')
    adapter = adapter_for(model, model_type)
    if adapter is None:
        if str(path).startswith(HUB_PREFIX):
            raise UserError(
                f'{path} has model_type={model_type!r}, which {type(model).__name__} cannot read.'
            )
        return None
    source = source_of(model)
    is_own = source and source.backend and source.config == config  # The model was built from it.
    # A model's own adapter checks the tensors itself.
    is_strict = adapter.strict or (is_own and not offers(model, HasWeightAdapter))
    with naming(file), torch.device('meta'):
        if not is_own:
            adapter.check(config, model)
        described = adapter.build(config, adapter.model_class) if is_strict else None
    stored = stored_tensors(path)
    if described is not None:
        _require_equal_ties(_exact_weights(adapter, path, stored, described), described, path)
    return LazyTensors(_weights(adapter, path, stored, model))


def rename_weights(model: nn.Module, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A state dict under the names of ``model``, if one of its adapters recognizes it, or else as it is."""
    for name, tensor in tensors.items():
        if is_fp8(tensor) and (f'{name}_scale_inv' in tensors or f'{name}_scale' in tensors):
            raise UserError(
                f'{name} is quantized to fp8. Give the folder, whose {CONFIG} describes its scales.'
            )
    for adapter in _file_adapters(model):
        if adapter.recognizes(tensors):
            return LazyTensors(adapter.from_stored(dict(tensors), model))
    return tensors


def _file_adapters(model: nn.Module) -> list[FileAdapter]:
    return [each for each in adapters().values() if isinstance(each, FileAdapter) and each.imports(model)]


def _require_memory(model: nn.Module, dtype: torch.dtype, key: str) -> None:
    size = dtype.itemsize * sum(parameter.numel() for parameter in model.parameters())
    require_memory(size, torch.device('cpu'), key, f'its weights in {dtype}', 'Check its sizes.')


def add_tied_names(tensors: Tensors, state: Mapping[str, Any]) -> None:
    """A tied weight is often stored under one of its names only."""
    by_identity = {id(own): tensors[name] for name, own in state.items() if name in tensors}
    for name, own in state.items():
        if isinstance(own, Tensor) and id(own) in by_identity:
            tensors.setdefault(name, by_identity[id(own)])


def _require_equal_ties(tensors: Tensors, model: nn.Module, path: Path) -> None:
    """A model that has been built tied could take only one of two stored weights."""
    first_names: dict[int, str] = {}
    for name, own in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(own), name)
        if tensors[first] is not tensors[name] and not equal(tensors[first], tensors[name]):
            raise UserError(
                f'{path}: the tensors for {first} and {name} differ, but {CONFIG} ties them. '
                'Set tie_word_embeddings to false there.'
            )


def _assign(model: nn.Module, tensors: Tensors, dtype: torch.dtype) -> None:
    """Replace the model's tensors. Tied weights stay tied, unless the stored ones differ."""
    state = model.state_dict(keep_vars=True)
    replacements: dict[int, Tensor] = {}
    for name, own in list(state.items()):
        if name in tensors:
            is_cast = own.is_floating_point() and not name.endswith('selection_bias')  # That stays in fp32.
            values = tensors[name][...].to(dtype if is_cast else own.dtype)
            if id(own) not in replacements or not replacements[id(own)].equal(values):
                is_parameter = isinstance(own, nn.Parameter)
                replacements[id(own)] = nn.Parameter(values, own.requires_grad) if is_parameter else values
            state[name] = replacements[id(own)]
    model.load_state_dict(state, assign=True)


def _weights(adapter: WeightAdapter, path: Path, stored: Tensors, model: nn.Module) -> Tensors:
    with naming(path):
        return adapter.from_stored(dict(stored), model)


def _exact_weights(adapter: WeightAdapter, path: Path, stored: Tensors, model: nn.Module) -> Tensors:
    """The tensors of a folder, whose names and shapes must be those of the model that it describes."""
    tensors = _weights(adapter, path, stored, model)
    state = model.state_dict(keep_vars=True)
    shapes = {name: list(own.shape) for name, own in state.items() if isinstance(own, Tensor)}
    add_tied_names(tensors, state)
    for name in (*shapes, *tensors):
        found = list(tensors[name].shape) if name in tensors else None
        if found == shapes.get(name):
            continue
        title = ' with '.join(stored_templates(adapter.names, name)).replace('{}', '*')
        if name not in shapes:
            raise UserError(f'{path}: tensor {title} has no place in the model of {CONFIG}.')
        problem = 'is missing' if found is None else f'has shape {found}'
        raise UserError(f'{path}: tensor {title} {problem}; {CONFIG} calls for {shapes[name]}.')
    return tensors
