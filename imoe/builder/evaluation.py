"""Evaluate saved weights on the data of a config."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imoe.builder import data
from imoe.builder.checking import check_config
from imoe.builder.kernels import keeping_backend
from imoe.builder.model import build_model, place_for_loading
from imoe.builder.precision import warn_without_tf32
from imoe.builder.remote import with_local_weights
from imoe.builder.trained import load_average
from imoe.builder.world import joining_world
from imoe.checkpoint import Checkpoint, load_weights, tree
from imoe.checkpoint.folder import find
from imoe.checkpoint.part import Part
from imoe.checkpoint.remote import fetch_weights
from imoe.config import Config
from imoe.config.settings import Settings
from imoe.errors import ConfigError
from imoe.logs import log_to_console
from imoe.memory import explaining_memory
from imoe.parallel.joining import finish_start
from imoe.protocols import AveragesWeights, ComparesDatasets, offers
from imoe.registry import HOOKS
from imoe.storage import is_url


@explaining_memory(
    'model', 'while its weights were read', 'Shard it over more ranks with parallel.fsdp=True.'
)
def evaluate_checkpoint(config: Config | Mapping[str, Any], path: str | os.PathLike) -> dict[str, float]:
    """Evaluate on ``test_data``, or else ``val_data``. Nothing is written.

    Args:
        path: A checkpoint, a work directory, or any weights that ``load_from`` reads. They must fit exactly.
            It may be a URL. Where the config evaluates an average of the weights, the checkpoint's average
            is used.
    """
    settings = check_config(config, training=False)
    section = settings.test or settings.val
    if section is None:
        raise ConfigError('val_data', 'is required for evaluation, unless there is test_data.')
    with joining_world(settings, training=False) as world:
        log_to_console(settings.log_level if world.rank == 0 else 'ERROR')
        if settings.tf32:
            warn_without_tf32(world.device)
        # The model need not suit the data or the layout of training.
        val = None if settings.test else settings.val
        settings = dataclasses.replace(settings, layout=world.layout, train=None, val=val)
        model = build_model(settings, 0, world.size)
        executor = place_for_loading(model, settings, world)
        if is_url(url := path):
            path = world.each(lambda: fetch_weights(str(url)))
        if settings.tuned_only:
            settings = with_local_weights(settings)
        checkpoint = Checkpoint(path, optimizer=False, base=settings.base_path) if find(Path(path)) else None
        # With its own class names, the model notices data that has others than it was taught.
        if checkpoint and (hasattr(model, 'class_names') or checkpoint.base()):
            checkpoint.load_model(executor.model)
        else:
            load_weights(executor.model, path, strict=True)
        if checkpoint and _evaluates_average(settings):
            load_average(executor.model, checkpoint)
        evaluator = data.build_evaluator(section, world)
        data.check_vocabulary(executor.model, evaluator, section)
        data.bind_datasets(executor.model, None, evaluator)
        if checkpoint and offers(model, ComparesDatasets):
            model.compare_datasets(_extra_state(checkpoint), evaluator.datasets)
        with keeping_backend(world.device):
            finish_start(world)
            return evaluator(executor)


def _extra_state(checkpoint: Checkpoint) -> dict[str, Any]:
    part = Part(checkpoint.path, 'model')
    node = tree.entries(part.tree).get('_extra_state')
    return part.decode(node) if node else {}


def _evaluates_average(settings: Settings) -> bool:
    entries = [HOOKS.lookup(entry, 'custom_hooks') for entry in settings.custom_hooks or ()]
    return any(offers(cls, AveragesWeights) and arguments.get('evaluate', True) for cls, arguments in entries)
