"""Datasets of images."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from imoe.arguments import satisfies
from imoe.data.files.sources import Files
from imoe.data.vision.decoding import ImageDecoder
from imoe.data.vision.display import Colour
from imoe.data.vision.labelled import LabelledMedia
from imoe.data.vision.media import Media, naming_file, read_media
from imoe.registry import DATASETS
from imoe.storage import Location

PixelRange = Annotated[
    Sequence[float],
    satisfies(lambda pair: len(pair) == 2 and 0 < pair[1] - pair[0] < math.inf, '[black, white], ascending'),
]


class Images(Media):
    """The decoding of image files, whatever goes with them.

    Args:
        background: The RGB colour behind transparent pixels. By default alpha is dropped, as in the original
            recipes, unless that would leave the image blank.
        pixel_range: The values of black and white in files of more than 8 bits. By default, each file's
            values decide.
        to_srgb: Apply embedded ICC colour profiles, which the original recipes ignore.
    """

    extensions = ('.bmp', '.gif', '.jfif', '.jpeg', '.jpg', '.pgm', '.png', '.ppm', '.tif', '.tiff', '.webp')

    def __init__(
        self,
        files: Files | None,
        *,
        background: Colour | None = None,
        pixel_range: PixelRange | None = None,
        to_srgb: bool = False,
        **options: Any,
    ) -> None:
        self._decoder = ImageDecoder(background, pixel_range, to_srgb)
        options['files'] = files  # For the other parent, which lists them.
        super().__init__(**options)

    def prepare(self, path: Location) -> Tensor:
        with naming_file(path):
            return self._prepare_bytes(read_media(path), str(path))

    def _prepare_bytes(self, data: bytes, name: str) -> Tensor:
        with naming_file(name):
            image = self._decoder(data, name, functools.partial(self._warn_once, name))
            return self._prepare_image(image)

    def _prepare_image(self, image: np.ndarray) -> Tensor:
        return self.pipeline(image[None])[0]

    def _blank(self) -> Tensor:
        return torch.zeros_like(self.pipeline(np.zeros((1, 1024, 1024, 3), np.uint8))[0])


@DATASETS.register_module()
class LabelledImages(Images, LabelledMedia):
    """Image files. A sample's ``pixels`` are ``[3, H, W]``. Both parents describe the arguments."""

    def __init__(self, files: str | Path | None, **options: Any) -> None:
        super().__init__(files, **options)
