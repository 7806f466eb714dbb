"""Pictures of what a model makes of a few samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imoe.arguments import PositiveInt, Repeats
from imoe.data import Loader
from imoe.engine.evaluator import evaluating
from imoe.engine.hook import Hook
from imoe.engine.hooks.evaluation import single_loaders
from imoe.engine.hooks.tensorboard_logger import TensorboardLoggerHook
from imoe.engine.metrics import MetricAccumulator
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.registry import HOOKS

_GAP, _SMALLEST = 2, 96  # Pixels between two pictures, and the side to which a smaller one is enlarged.


@HOOKS.register_module()
class PictureHook(Hook):
    """Draws the same few samples every ``period`` updates and at the end, as PNG files and to TensorBoard.

    The samples come from the validation data, or else from the training data. The model runs in evaluation
    mode, and its ``pictures(predictions, batch)`` returns ``[batch, 1 or 3, H, W]`` tensors of one shape by
    name, on the scale of its input. Each makes a row of ``pictures/iter_N.png``.

    Args:
        count: How many samples are drawn.
    """

    def __init__(self, period: PositiveInt | None = None, count: Repeats = 8) -> None:
        self._period, self._count = period, count

    def prepare(self, runner: Runner) -> None:
        if not hasattr(runner.model, 'pictures'):
            name = type(runner.model).__name__
            raise ConfigError('custom_hooks', f'PictureHook needs a pictures method, and {name} has none.')
        training, validation = single_loaders(runner, self)
        self._dataset = (validation or training).dataset

    def after_train_iter(self, runner: Runner) -> None:
        if not runner._is_due(self._period):
            return
        dataset = self._dataset
        with evaluating(runner.executor):  # On all ranks, since the weights may be sharded.
            (((batch,), _, _),) = Loader(dataset, min(self._count, len(dataset))).updates(0, 1)
            predictions = runner.executor.evaluate(batch, MetricAccumulator())
            if runner.rank == 0:
                model: Any = runner.model
                self._write(
                    runner,
                    _sheet(model.pictures(predictions, runner.executor.to_device(batch.data)), dataset),
                )

    def _write(self, runner: Runner, sheet: np.ndarray) -> None:
        from PIL import Image

        file = runner.work_dir / 'pictures' / f'iter_{runner.iter}.png'
        try:
            file.parent.mkdir(exist_ok=True)
            Image.fromarray(sheet).save(file)
            for hook in runner.hooks:
                if isinstance(hook, TensorboardLoggerHook) and hook.writer:
                    hook.writer.add_image('pictures', sheet, runner.iter, dataformats='HWC')
        except OSError as error:
            runner.logger.warning(f'Cannot write {file}: {error.strerror}. The run goes on without it.')


def _sheet(pictures: Mapping[str, Tensor], dataset: Any) -> np.ndarray:
    """uint8 ``[H, W, 3]``, with a row for each entry and a column for each sample."""
    cells = torch.stack(list(pictures.values())).float().cpu().expand(-1, -1, 3, -1, -1)
    if hasattr(pipeline := getattr(dataset, 'pipeline', None), 'denormalize'):
        cells = pipeline.denormalize(cells)  # type: ignore[union-attr]
    else:  # The first row, usually the input, then spans black to white.
        low, high = cells[0].aminmax()
        cells = 255 * (cells - low) / (high - low)
    zoom = -(-_SMALLEST // max(cells.shape[-2:]))
    cells = cells.nan_to_num().clamp(0, 255).round().byte()
    cells = F.pad(
        cells.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2), (0, _GAP, 0, _GAP), value=255
    )
    return cells.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)[:-_GAP, :-_GAP].numpy()
