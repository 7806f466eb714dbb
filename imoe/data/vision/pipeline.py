"""Preprocessing: the transforms of a config, then normalisation."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from imoe.arguments import PositiveFloat, satisfies
from imoe.errors import ConfigError
from imoe.registry import TRANSFORMS

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def _check_transforms(transforms: Sequence[Mapping], key: str) -> None:
    late = unrounded = ''
    for index, section in enumerate(transforms):
        TRANSFORMS.check(section, f'{key}[{index}]')
        target, arguments = TRANSFORMS.lookup(section, key)
        name = target.__name__
        if getattr(target, 'after_normalization', False):
            late = name
        elif late:
            raise ConfigError(f'{key}[{index}]', f'{name} must come before {late}, which ends the list.')
        if unrounded and getattr(target, 'needs_uint8', False):
            raise ConfigError(
                f'{key}[{index}]', f'{name} needs whole numbers, but {unrounded} is not rounded.'
            )
        unrounded = unrounded if arguments.get('rounded', True) else name


_per_channel = satisfies(
    lambda values: len(values) == 3 and max(values) <= 1, 'three numbers for pixels that run from 0 to 1'
)
Transforms = Annotated[Sequence[Mapping], _check_transforms]
Mean = Annotated[Sequence[float], _per_channel]
Std = Annotated[Sequence[PositiveFloat], _per_channel]


class Pipeline:
    """Turns uint8 frames ``[T, H, W, 3]`` into a float32 tensor ``[T, 3, H, W]``.

    A transform whose class sets ``after_normalization`` gets that tensor rather than the frames.
    """

    def __init__(
        self, transforms: Transforms = (), mean: Mean = IMAGENET_MEAN, std: Std = IMAGENET_STD
    ) -> None:
        _check_transforms(transforms, 'transforms')
        steps = [TRANSFORMS.build(step, f'transforms[{index}]') for index, step in enumerate(transforms)]
        self._late: list[Any] = [step for step in steps if getattr(step, 'after_normalization', False)]
        self._early: list[Any] = steps[: len(steps) - len(self._late)]
        self._statistics = mean, std
        # A resume compares a pipeline that a hook has made by this.
        self.built_from = json.dumps([transforms, mean, std], default=_name_of, skipkeys=True)
        self._mean = np.array([255 * value for value in mean], np.float32)[:, None, None]
        self._scale = np.array([1 / (255 * value) for value in std], np.float32)[:, None, None]

    def __call__(self, frames: np.ndarray) -> Tensor:
        values = np.moveaxis(self.transform(frames), -1, -3).astype(np.float32, order='C')
        values -= self._mean
        values *= self._scale
        pixels = torch.from_numpy(values)
        for step in self._late:
            pixels = step(pixels)
        return pixels

    def transform(self, frames: np.ndarray) -> np.ndarray:
        """Only the transforms that come before normalisation."""
        for step in self._early:
            frames = step(frames)
        return frames

    def with_transforms(self, transforms: Transforms) -> 'Pipeline':
        """Another pipeline with the same normalisation."""
        return Pipeline(transforms, *self._statistics)

    def denormalize(self, pixels: Tensor) -> Tensor:
        return pixels / torch.from_numpy(self._scale) + torch.from_numpy(self._mean)


def _name_of(value: Any) -> str:
    return getattr(value, '__qualname__', type(value).__qualname__)
