"""Use a trained model: evaluate a checkpoint, or load it for inference."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from imoe import ops
from imoe.arguments import parameters_of
from imoe.builder import data
from imoe.builder.checking import check_config
from imoe.builder.model import base_path, construct_model, place_model
from imoe.builder.remote import with_local_weights
from imoe.builder.tasks import check_task_names
from imoe.builder.world import choose_device, joining_world
from imoe.checkpoint import Checkpoint, load_weights
from imoe.checkpoint.folder import find
from imoe.checkpoint.ranks import Ranks
from imoe.checkpoint.remote import fetch_weights
from imoe.checkpoint.standalone import read_header
from imoe.config import Config
from imoe.config.settings import Settings
from imoe.engine.hooks import EMAHook
from imoe.errors import ConfigError, UserError
from imoe.logs import log_to_console
from imoe.parallel import World
from imoe.registry import DATASETS, HOOKS, MODELS
from imoe.storage import is_url

logger = logging.getLogger('imoe')


def evaluate_checkpoint(config: Config | Mapping[str, Any], path: str | os.PathLike) -> dict[str, float]:
    """Evaluate on ``test_data``, or else ``val_data``. Nothing is written.

    Args:
        path: A checkpoint, a work directory, or any weights that ``load_from`` reads. They must fit exactly.
            It may be a URL. Where the config evaluates an average of the weights, the checkpoint's average
            is used.
    """
    settings = check_config(config, training=False)
    key = 'test_data' if settings.test_data is not None else 'val_data'
    if getattr(settings, key) is None:
        raise ConfigError('val_data', 'is required for evaluation, unless there is test_data.')
    with joining_world(settings, training=False) as world:
        log_to_console(settings.log_level if world.rank == 0 else 'ERROR')
        model = construct_model(settings, 0)
        world.layout.check_model(model)
        check_task_names(model, settings, key, world.layout)
        executor = place_model(model, settings, 0, world)
        if is_url(url := path):
            path = Ranks().each(lambda: fetch_weights(str(url)))
        if (settings.checkpoint_config or {}).get('tuned_only'):
            settings = with_local_weights(settings)
        checkpoint = Checkpoint(path, optimizer=False, base=base_path(settings)) if find(Path(path)) else None
        # With its own class names, the model refuses data that has others than it was taught.
        if checkpoint and (hasattr(model, 'class_names') or checkpoint.base()):
            checkpoint.load_model(executor.model)
        else:
            load_weights(executor.model, path, strict=True)
        if checkpoint and _evaluates_average(settings):
            _load_average(executor.model, path)
        evaluator = data.build_evaluator(settings, key, world)
        data.check_vocabulary(executor.model, data.datasets_of(evaluator), key)
        data.bind_datasets(executor.model, {}, data.datasets_of(evaluator))
        logger.info(f'ops: {ops.backend(world.device)}')
        return evaluator(executor)


def load_model(path: str | os.PathLike, *, ema: bool = False, device: str = 'cpu') -> nn.Module:
    """The model of a checkpoint, a work directory or a folded export, whole and in evaluation mode.

    A checkpoint runs no code, so import the module that registers a model class of your own first.

    Args:
        ema: Take the average that ``EMAHook`` kept instead of the weights.
        device: As ``model_device``.
    """
    checkpoint = None if Path(path).is_file() else Checkpoint(path, optimizer=False)
    if ema and checkpoint is None:
        raise UserError(f'{path} is an export, and holds no average beside its weights.')
    section = checkpoint.state(at=('config', 'model')) if checkpoint else read_header(path)['config']['model']
    if (settings := _settings_of(section)) is None:
        raise UserError(
            f'{path} holds a {section["type"]}, which is not built in, and a checkpoint runs no code. '
            'In Python, import the module that registers it and call imoe.builder.load_model.'
        )
    model = place_model(construct_model(settings, 0), settings, 0, World(device=choose_device(device))).model
    if checkpoint is None:
        model.load_state_dict(load_file(path) | read_header(path)['extra_state'])
        return model.eval()
    checkpoint.load_model(model)
    if ema:
        _load_average(model, checkpoint.path)
    return model.eval()


def model_for_base(path: str | os.PathLike) -> nn.Module | None:
    """An empty model that can read the names in a checkpoint's base, if there is such a base and model."""
    checkpoint = Checkpoint(path, optimizer=False)
    settings = _settings_of(checkpoint.state(at=('config', 'model'))) if checkpoint.base() else None
    return construct_model(settings, 0, meta=True) if settings else None


def _settings_of(section: dict[str, Any]) -> Settings | None:
    """A config may have given a class in place of its name, which was then saved with its module."""
    names = section['type'], section['type'].rpartition('.')[2]
    return next((Settings(model=section | {'type': name}) for name in names if MODELS.get(name)), None)


def saved_config(path: str | os.PathLike) -> dict[str, Any]:
    """The config in whatever ``load_model`` takes."""
    if Path(path).is_file():
        return read_header(path)['config']
    return Checkpoint(path, optimizer=False).state(at='config')


def saved_tokenizer(path: str | os.PathLike) -> str | None:
    """The tokenizer that a checkpoint's training data names, or else the default of its data set class."""
    section = Checkpoint(path, optimizer=False).state(at=('config', 'train_data')).get('dataset')
    # Tasks may each have their own, and a dictionary renumbers the tokens.
    if section is None or section.get('dictionary'):
        return None
    cls = DATASETS.get(section['type'])
    parameter = parameters_of(cls)[0].get('tokenizer') if cls else None
    name = section.get('tokenizer', parameter and parameter.default)
    return name if isinstance(name, str) else None


def averaged_weights(path: str | os.PathLike, like: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The average that ``EMAHook`` kept, by parameter name: whole, or sharded as ``like`` is."""
    checkpoint = Checkpoint(path, optimizer=False)
    name = checkpoint.state(at='run')['average']
    if name is None:
        raise UserError(f'{checkpoint.path} holds no average of the weights: its run had no EMAHook.')
    logger.info(f'Using the average of the weights that {name} kept.')
    return checkpoint.state(like, at=('hooks', name, 'averages'))


def _evaluates_average(settings: Settings) -> bool:
    entries = [HOOKS.lookup(entry, 'custom_hooks') for entry in settings.custom_hooks or ()]
    return any(
        isinstance(cls, type) and issubclass(cls, EMAHook) and arguments.get('evaluate', True)
        for cls, arguments in entries
    )


@torch.no_grad()
def _load_average(model: nn.Module, path: str | os.PathLike) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name, average in averaged_weights(path, weights).items():
        weights[name].copy_(average)
