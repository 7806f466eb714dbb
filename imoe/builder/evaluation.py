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
from imoe.builder.predictions import check_output, write_predictions
from imoe.builder.remote import local_weights, with_local_weights
from imoe.builder.sources import with_saved_source
from imoe.builder.trained import load_average, saved_class_names
from imoe.builder.world import joining_world
from imoe.checkpoint import Checkpoint, load_weights
from imoe.checkpoint.folder import find
from imoe.checkpoint.part import Part
from imoe.config import Config
from imoe.errors import ConfigError
from imoe.memory import explaining_memory
from imoe.parallel.joining import finish_start
from imoe.protocols import AveragesWeights, ComparesDatasets, offers


@explaining_memory(
    'model', 'while its weights were read', 'Shard it over more ranks with parallel.fsdp=True.'
)
def evaluate_checkpoint(
    config: Config | Mapping[str, Any], path: str | os.PathLike, out: str | os.PathLike | None = None
) -> dict[str, float]:
    """Evaluate on ``test_data``, or else ``val_data``.

    Args:
        path: A checkpoint, a work directory, or any weights that ``load_from`` reads. They must fit exactly.
            It may be a URL. Where the config evaluates an average of the weights, the checkpoint's average
            is used.
        out: A file for the prediction of each sample, as JSON lines. Nothing else is written.
    """
    settings = check_config(config, training=False)
    section = settings.test or settings.val
    if section is None:
        raise ConfigError('val_data', 'is required for evaluation, unless there is test_data.')
    with joining_world(settings, training=False) as world:
        if out is not None:
            world.first(lambda: check_output(out))
        # The model need not suit the data or the layout of training.
        val = None if settings.test else settings.val
        settings = dataclasses.replace(settings, layout=world.layout, train=None, val=val)
        path = local_weights(path, world)
        if settings.tuned_only:
            settings = with_local_weights(settings, world)
        checkpoint = Checkpoint(path, optimizer=False, base=settings.base_path) if find(Path(path)) else None
        settings = with_saved_source(settings, checkpoint)
        model = build_model(settings, 0, world.size)
        executor = place_for_loading(model, settings, world)
        # With its own class names, the model notices data that has others than it was taught.
        # They may be None until they are loaded, which `offers` would take for absent.
        if checkpoint and (hasattr(model, 'class_names') or checkpoint.base()):
            checkpoint.load_model(executor.model)
        else:
            load_weights(executor.model, path, strict=True)
        averaging = [hook.section for hook in settings.hooks if offers(hook.cls, AveragesWeights)]
        if checkpoint and any(hook.get('evaluate', True) for hook in averaging):
            load_average(executor.model, checkpoint)
        evaluator = data.build_evaluator(executor.model, section, world)
        data.bind_datasets(executor.model, None, evaluator)
        if checkpoint and offers(model, ComparesDatasets):
            model.compare_datasets(_extra_state(checkpoint), evaluator.datasets)
        with keeping_backend(world):
            finish_start(world)
            if out is None:
                return evaluator(executor)
            trained = saved_class_names(checkpoint.path) if checkpoint else {}
            return write_predictions(evaluator, executor, out, trained)


def _extra_state(checkpoint: Checkpoint) -> dict[str, Any]:
    return Part(checkpoint.path, 'model').entry('_extra_state') or {}
