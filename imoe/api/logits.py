"""Predictions of any model that returns logits."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imoe.arguments import under_key
from imoe.data import read_class_names
from imoe.errors import ConfigError, UserError
from imoe.evaluation.columns import class_names_of, logits_in, name_classes, prediction_columns
from imoe.protocols import ClassifiesPixels, GeneratesText, ModelOutput, offers


class LogitsClassifier:
    """Calls a ``forward`` that takes the pixels first. One that needs labels for its loss is given class 0.

    Args:
        trained: The class names of the run's training data, by task.
        classes: Other names for the logits, or the file that holds them.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: dict[str, list[str]],
        task: str | None,
        classes: Sequence[str] | None,
    ) -> None:
        self._model = model
        self._kind = type(model).__name__
        if offers(model, GeneratesText):
            raise UserError(f'The model is a {self._kind}, which labels no images or videos.')
        if task is None and len(trained) > 1:
            raise UserError(f'Several tasks suit, so one must be named with `task`: {", ".join(trained)}.')
        self.task = task or next(iter(trained), None) or None
        self._trained = trained.get(self.task or '', [])
        with under_key('classes'):
            self._given = read_class_names(classes) if isinstance(classes, str) else classes
        if not offers(model, ClassifiesPixels):
            self._read_signature()
        elif task is not None:
            raise ConfigError('task', f'has no effect, since {self._kind}.classify_pixels takes no task.')

    def __call__(self, pixels: Tensor) -> Tensor:
        model = self._model
        result = model.classify_pixels(pixels) if offers(model, ClassifiesPixels) else self._forward(pixels)
        predictions = result.predictions if isinstance(result, ModelOutput) else result
        logits = logits_in(prediction_columns(predictions, len(pixels)))
        if logits is None or logits.shape[1] < 2:
            raise UserError(
                f'The model is a {self._kind}, which labels no images or videos: its forward gave no logits '
                'of shape [batch, classes]. Return them, or dict(loss=..., logits=...).'
            )
        return logits

    def names(self, count: int) -> Sequence[str]:
        """Those of the logits, whose number only a forward pass shows."""
        if self._given is None:
            return name_classes(count, class_names_of(self._model), self._trained)
        if len(self._given) != count:
            problem = (
                f'found {len(self._given)} names, expected one for each of the {count} logits, in order.'
            )
            raise ConfigError('classes', problem)
        return self._given

    def _forward(self, pixels: Tensor) -> Any:
        options: dict[str, Any] = {} if self.task is None else {'task': self.task}
        for name in self._labels:
            options[name] = torch.zeros(len(pixels), dtype=torch.long, device=pixels.device)
        if self._takes_keyword:
            return self._model(pixels=pixels, **options)
        return self._model(pixels, **options)

    def _read_signature(self) -> None:
        parameters = inspect.signature(self._model.forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        names = [each.name for each in named]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if self.task is not None and 'task' not in names and not takes_any:
            raise ConfigError('task', f'has no effect, since {self._kind}.forward takes no task.')
        inputs = [name for name in names if name != 'task']
        self._takes_keyword = 'pixels' in inputs or (takes_any and not inputs)
        taken = ['pixels'] if self._takes_keyword else inputs[:1]
        if self.task is not None:
            taken.append('task')
        self._labels = [each.name for each in named if each.default is each.empty and each.name not in taken]
        if len(self._labels) > 1:
            raise UserError(
                f'{self._kind}.forward needs {", ".join(self._labels)} beside the pixels, and a file gives '
                'none of them. Give them defaults, or the model a method classify_pixels(pixels).'
            )
