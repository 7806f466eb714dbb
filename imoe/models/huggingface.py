"""Hugging Face's folders, whatever the model: ``config.json`` beside one or several safetensors files."""

import functools
import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from imoe import storage
from imoe.errors import ConfigError, RunError, UserError
from imoe.layers import MoE
from imoe.storage.reading import read_text
from imoe.tensors import LazyTensors

CONFIG, _SINGLE, _INDEX = 'config.json', 'model.safetensors', 'model.safetensors.index.json'
_WEIGHT_FILES = r'model(-[0-9]{5,}-of-[0-9]{5,})?\.safetensors|model\.safetensors\.index\.json'


def model_type(path: Path) -> str | None:
    """What the ``config.json`` in ``path`` calls its model, or None if ``path`` is no such folder."""
    return read_json(path / CONFIG).get('model_type') if (path / CONFIG).is_file() else None


def require_supported(file: str | Path, key: str, found: Any, supported: Any) -> None:
    """Refuse a ``config.json`` that asks for what imoe does not compute."""
    if found != supported:
        raise UserError(f'{file} has {key}={found!r}, and only {supported!r} is supported.')


def require_settings(
    file: Path, config: Mapping[str, Any], own: Mapping[str, Any], keys: Mapping[str, str]
) -> None:
    """Refuse a ``config.json`` that contradicts the model's ``own`` settings. It calls them by ``keys``."""
    for name, value in own.items():
        if (found := config.get(keys[name])) != value:
            raise UserError(f'{file} has {keys[name]}={found!r}, but model.{name} is {value!r}.')


class StoredTensors(LazyTensors):
    """The tensors of a folder. One is read when asked for, and not kept.

    Args:
        folder: Holds ``model.safetensors``, or shards and their index.
        rename: From a stored name to the name to offer it under, or to None to leave it out.
    """

    def __init__(self, folder: Path, rename: Callable[[str], str | None] = str) -> None:
        super().__init__()
        for file in _weight_files(folder):
            with _open(file) as reader:
                for stored in reader.keys():  # noqa: SIM118
                    if (name := rename(stored)) is not None:
                        shape = reader.get_slice(stored).get_shape()
                        self.offer(name, shape, functools.partial(_read, file, stored))


def write_folder(
    folder: Path,
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    extra: Mapping[str, Any],
    max_shard_size: int | str,
) -> None:
    """Write or replace an export, copying one shard at a time.

    Args:
        folder: Made if need be.
        tensors: By their stored names.
        config: The entries of ``config.json`` that the model sets.
        extra: Further entries, from the user.
        max_shard_size: The most bytes of weights in one file, as a number or like ``'500MB'``.
    """
    from huggingface_hub import split_state_dict_into_shards_factory  # Slow to import, and seldom needed.

    if taken := sorted(config.keys() & extra.keys()):
        raise ConfigError(taken[0], 'is set by the model, and cannot be given.')
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern='model{suffix}.safetensors',
        max_shard_size=max_shard_size,
    )
    documents = {CONFIG: {**config, **extra}}
    if split.is_sharded:
        documents[_INDEX] = {'metadata': split.metadata, 'weight_map': split.tensor_to_filename}
    with replacing_export(folder) as new:
        for file, document in documents.items():
            (new / file).write_text(json.dumps(document, indent=2) + '\n', encoding='utf-8')
        for file, names in split.filename_to_tensors.items():
            shard = {name: tensors[name].to('cpu', copy=True).contiguous() for name in names}
            try:
                save_file(shard, new / file, metadata={'format': 'pt'})
            except SafetensorError as error:
                raise RunError(f'Could not write {folder}: {error}') from error
            shutil.copymode(new / CONFIG, new / file)  # safetensors lets only the owner read its files.


def replacing_export(folder: Path) -> AbstractContextManager[Path]:
    """An empty folder to export to. Its files then take the place of an earlier export's, all at once."""
    return storage.replacing_files(folder, stale=_WEIGHT_FILES, marker=CONFIG)


def dense_tensors(
    model: nn.Module, average_experts: bool, activation: str, ffn_hidden_size: int
) -> dict[str, Tensor]:
    """The tensors of ``model`` for a format with dense feed-forward layers of that kind and width."""
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    if bool(layers) != average_experts:
        advice = "Export to a .safetensors file, or store the mean of each layer's with --average-experts."
        raise UserError(
            f"Hugging Face's format has no experts. {advice}"
            if layers
            else 'The model has no experts to average.'
        )
    for prefix, layer in layers.items():
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(f'{prefix}.')}
        tensors |= {
            f'{prefix}.{name}': tensor
            for name, tensor in _mean_expert(layer, activation, ffn_hidden_size).items()
        }
    return tensors


def _mean_expert(layer: MoE, activation: str, ffn_hidden_size: int) -> dict[str, Tensor]:
    """The tensors of one dense layer. It equals ``layer`` for as long as all experts are the same."""
    experts, router = layer.experts, layer.router
    for key, found, needed in [
        ('activation', experts.activation, activation),
        ('ffn_hidden_size', experts.down_weight.shape[-1], ffn_hidden_size),
        ('bias', experts.up_bias is not None, True),
        ('num_shared_experts', 0 if layer.shared is None else 'some', 0),
        ('normalize', router.normalize, True),
        ('scale', router.scale, 1),
    ]:
        if found != needed:
            raise ConfigError(
                f'model.moe.{key}', f'found {found!r}, but only {needed!r} averages to a dense layer.'
            )
    means = {name.replace('_', '.'): tensor.detach().mean(0) for name, tensor in experts.named_parameters()}
    return {name: mean[0] if name.startswith('up') else mean for name, mean in means.items()}


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise UserError(f'{folder} has neither {_SINGLE} nor {_INDEX}. Pickled .bin files are not read.')
    files = read_json(folder / _INDEX).get('weight_map')
    if not isinstance(files, dict):
        raise UserError(f'{folder / _INDEX} has no weight_map.')
    return sorted({folder / str(file) for file in files.values()})


def _read(file: Path, name: str) -> Tensor:
    with _open(file) as reader:
        return reader.get_tensor(name)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework='pt')
    except (OSError, SafetensorError) as error:
        raise UserError(f'Could not read {file}: {error}') from None


def read_json(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f'Could not read {file}: {error}') from None
    if not isinstance(document, dict):
        raise UserError(f'{file} holds no JSON object.')
    return document
