"""MMCV's transforms, among the ``transforms`` of imoe's image and video datasets."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from imoe.compat.mmengine.adapters.building import wrapper_class
from imoe.errors import UserError


@functools.cache
def adapt(target: Callable[..., Any]) -> type:
    return wrapper_class(target, TransformAdapter)


class TransformAdapter:
    """Gives each frame to the transform as ``img``, in BGR, and with the same random draws."""

    wrapped: Any

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        images = []
        for frame in frames:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(pytorch)
            images.append(self._transform(np.ascontiguousarray(frame[..., ::-1]))[..., ::-1])
        return np.stack(images)

    def __reduce__(self) -> tuple[Any, ...]:
        return TransformAdapter, (), vars(self)  # A spawned worker could not import the subclass.

    def _transform(self, image: np.ndarray) -> np.ndarray:
        results = self.wrapped(dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2]))
        result = results.get('img') if isinstance(results, dict) else None
        if not (isinstance(result, np.ndarray) and result.ndim == 3 and result.shape[2] == 3):
            name = type(self.wrapped).__name__
            raise UserError(f"transforms: {name} must return a dict with an [H, W, 3] array as 'img'.")
        return result
