"""Pictures of what a model makes of a few samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.arguments import PositiveInt, Repeats
from imoe.data import Loader
from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import Denormalizes, DrawsPictures, ignores_weights, offers
from imoe.registry import HOOKS

_GAP = 2  # Pixels between two pictures.
_SMALLEST = 96  # The side to which a smaller picture is enlarged.


@HOOKS.register_module()
class PictureHook(Hook):
    """Draws the same few samples every ``period`` updates and at the end, and logs the picture.

    The samples come from the validation data, or else from the training data. The model runs in evaluation
    mode, and its ``pictures(predictions, batch)`` returns ``[batch, 1 or 3, H, W]`` tensors of one shape by
    name, on the scale of its input. Each makes a row of ``pictures/iter_N.png``.

    Args:
        count: How many samples are drawn.
    """

    watched = False  # It only reads samples.

    def __init__(self, period: PositiveInt | None = None, count: Repeats = 8) -> None:
        self._period = period
        self._count = count

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        if not offers(runner.model, DrawsPictures):
            name = type(runner.model).__name__
            raise ConfigError('custom_hooks', f'PictureHook needs a pictures method, and {name} has none.')
        self._model: DrawsPictures = runner.model
        training, validation = runner.single_datasets(self)
        self._dataset = training if validation is None else validation

    def after_train_iter(self, runner: Runner) -> None:
        if not runner.is_due(self._period):
            return
        with runner.evaluating():  # On all ranks, since the weights may be sharded.
            (update,) = Loader(self._dataset, min(self._count, len(self._dataset))).updates(0, 1)
            predictions, batch = runner.predict(update.micro_batches[0])
            if runner.rank == 0:
                runner.log('pictures', image=_sheet(self._model.pictures(predictions, batch), self._dataset))


def _sheet(pictures: Mapping[str, Tensor], dataset: Any) -> np.ndarray:
    """uint8 ``[H, W, 3]``, with a row for each entry and a column for each sample."""
    cells = torch.stack(list(pictures.values())).float().cpu().expand(-1, -1, 3, -1, -1)
    pipeline = getattr(dataset, 'pipeline', None)
    if offers(pipeline, Denormalizes):
        cells = pipeline.denormalize(cells)
    else:  # The first row, usually the input, then spans black to white.
        low, high = cells[0].aminmax()
        cells = 255 * (cells - low) / (high - low)
    zoom = -(-_SMALLEST // max(cells.shape[-2:]))
    cells = cells.nan_to_num().clamp(0, 255).round().byte()
    cells = cells.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2)
    cells = F.pad(cells, (0, _GAP, 0, _GAP), value=255)
    return cells.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)[:-_GAP, :-_GAP].numpy()
