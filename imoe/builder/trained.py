"""What a finished run has left: its model, its average, its config and its tokenizer."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from imoe.arguments import check_value, parameters_of
from imoe.builder.model import build_model, place_for_loading
from imoe.builder.ready import recorded_class
from imoe.builder.settings import RunSettings
from imoe.builder.world import choose_device
from imoe.checkpoint import Checkpoint, tree
from imoe.checkpoint.part import Part
from imoe.checkpoint.standalone import read_header
from imoe.config.settings import PathLike
from imoe.errors import ConfigError, UserError
from imoe.logs import logger
from imoe.parallel import World
from imoe.registry import DATASETS, MODEL_TRANSFORMS, MODELS, TASKS, TRANSFORMS


def load_model(
    path: str | os.PathLike, *, ema: bool = False, device: str = 'cpu', model: nn.Module | None = None
) -> nn.Module:
    """The model of a checkpoint, a work directory or a folded export, whole and in evaluation mode.

    A checkpoint runs no code, so import the module that registers a model class of your own first.

    Args:
        ema: Take the average that ``EMAHook`` kept instead of the weights.
        device: As ``model_device``.
        model: Fill this one instead of building one. A run that was given its model as an object needs it.
    """
    check_value(path, PathLike, 'path')
    if not isinstance(model, nn.Module | None):
        raise ConfigError('model', f'found {model!r:.80}, expected an object: a torch.nn.Module.')
    checkpoint = None if Path(path).is_file() else Checkpoint(path, optimizer=False)
    if ema and checkpoint is None:
        raise UserError(f'{path} is an export, and holds no average beside its weights.')
    if model is None:
        config = checkpoint.state(at='config') if checkpoint else read_header(path)['config']
        model = _rebuild(config, path, choose_device(device))
    else:
        model.to(choose_device(device))
    if checkpoint is None:
        model.load_state_dict(load_file(path) | read_header(path)['extra_state'])
        return model.eval()
    checkpoint.load_model(model)
    if ema:
        load_average(model, checkpoint.path)
    return model.eval()


def _rebuild(config: dict[str, Any], path: str | os.PathLike, device: torch.device) -> nn.Module:
    section = config['model']
    if name := recorded_class(section):
        raise UserError(
            f'{path} holds a {name} that was built in Python, so its arguments are unknown. '
            'Build one again, and call imoe.load_model(path, model=...).'
        )
    if (settings := _settings_of(config)) is None:
        raise UserError(
            f'{path} holds a {section["type"]}, which is not built in, and a checkpoint runs no code. '
            'Import the module that registers it, or name it with --import MODULE.'
        )
    return place_for_loading(build_model(settings, 0), settings, World(device=device)).model


def model_for_base(path: str | os.PathLike) -> nn.Module | None:
    """An empty model that can read the names in a checkpoint's base, if there is such a base and model."""
    checkpoint = Checkpoint(path, optimizer=False)
    settings = _settings_of(checkpoint.state(at='config')) if checkpoint.base() else None
    return build_model(settings, 0, meta=True) if settings else None


def _settings_of(config: dict[str, Any]) -> RunSettings | None:
    """A config may have given a class in place of its name, which was then saved with its module."""
    saved = config['model']['type']
    for name in saved, saved.rpartition('.')[2]:
        if MODELS.get(name):
            section = _with_names(config['model']) | {'type': name}
            return RunSettings(model=section, model_transforms=_with_names(config.get('model_transforms')))
    return None


def _with_names(value: Any) -> Any:
    """Part of a saved config, with the registered name of each part that was given as a class."""
    if isinstance(value, list):
        return [_with_names(item) for item in value]
    if not isinstance(value, dict):
        return value
    section = {key: _with_names(item) for key, item in value.items()}
    if isinstance(saved := section.get('type'), str) and '.' in saved:
        name = saved.rpartition('.')[2]
        for registry in MODELS, MODEL_TRANSFORMS, TASKS, DATASETS, TRANSFORMS:
            # Its module may have moved since, but a built-in class does not stand in for the user's.
            cls = registry.get(name)
            if cls and cls.__module__.startswith('imoe.') == saved.startswith('imoe.'):
                return section | {'type': name}
    return section


def saved_config(path: str | os.PathLike) -> dict[str, Any]:
    """The config in whatever ``load_model`` takes."""
    if Path(path).is_file():
        return _with_names(read_header(path)['config'])
    return _with_names(Checkpoint(path, optimizer=False).state(at='config'))


def saved_tokenizer(path: str | os.PathLike) -> str | None:
    """The tokenizer that a checkpoint's training data names, or else the default of its dataset class."""
    section = Checkpoint(path, optimizer=False).state(at=('config', 'train_data')).get('dataset')
    # Tasks may each have their own, and a dictionary renumbers the tokens.
    if section is None or section.get('dictionary'):
        return None
    cls = DATASETS.get(_with_names(section)['type'])
    parameter = parameters_of(cls)[0].get('tokenizer') if cls else None
    name = section.get('tokenizer', parameter and parameter.default)
    return name if isinstance(name, str) else None


def averaged_weights(path: str | os.PathLike, like: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The average that ``EMAHook`` kept, by the name in the model: whole, or sharded as ``like`` is."""
    checkpoint = Checkpoint(path, optimizer=False)
    name = checkpoint.state(at='run')['average']
    if name is None:
        raise UserError(f'{checkpoint.path} holds no average of the weights: its run had no EMAHook.')
    logger.info(f'Using the average of the weights that {name} kept.')
    averages = checkpoint.state(like, at=('hooks', name, 'averages'))
    saved = tree.entries(Part(checkpoint.path, 'model').tree)
    if any(key.endswith('running_mean') and key not in averages for key in saved):
        logger.warning(
            f"{checkpoint.path} holds no average of BatchNorm's statistics, so the latest ones are used. "
            'They may not fit the averaged weights. A run that resumes from it averages them too.'
        )
    return averages


@torch.no_grad()
def load_average(model: nn.Module, path: str | os.PathLike) -> None:
    """Put the average that ``EMAHook`` kept in the place of the weights and buffers."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    for name, average in averaged_weights(path, tensors).items():
        tensors[name].copy_(average)
