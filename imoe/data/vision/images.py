"""Datasets of images."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor

from imoe import storage
from imoe.arguments import NonNegativeInt, satisfies
from imoe.data.files.sources import Files
from imoe.data.fraction import KeptFraction
from imoe.data.vision.decoding import ImageDecoder
from imoe.data.vision.display import Colour
from imoe.data.vision.files import LabelledFiles
from imoe.data.vision.idx import read_idx
from imoe.data.vision.labelled import LabelledMedia, MixupSection
from imoe.data.vision.media import Media, naming_file, read_media
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.pipeline import Mean, Std, Transforms
from imoe.errors import ConfigError, UserError
from imoe.registry import DATASETS

_FASHION_CLASSES = (
    'T-shirt/top', 'Trouser', 'Pullover', 'Dress', 'Coat', 'Sandal', 'Shirt', 'Sneaker', 'Bag', 'Ankle boot'
)  # fmt: skip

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

    def prepare(self, path: str | os.PathLike) -> Tensor:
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


@DATASETS.register_module()
class FashionMNIST(LabelledImages):
    """Zalando's 70,000 grey pictures of clothes, 28 x 28 (Xiao et al., 2017), repeated in three channels.

    Args:
        root: The folder of the four idx files. The default is that of Debian's ``dataset-fashion-mnist``.
    """

    _source_key = 'split'

    def __init__(
        self,
        split: Literal['train', 'test'] | None,
        *,
        root: str | Path = '/usr/share/datasets/fashion-mnist',
        labelled: bool = True,
        transforms: Transforms = (),
        mean: Mean = (0.286, 0.286, 0.286),
        std: Std = (0.353, 0.353, 0.353),
        mixup: MixupSection | None = None,
        fraction: KeptFraction = 1,
        fraction_seed: NonNegativeInt = 0,
        training: bool = False,
    ) -> None:
        if split is not None:
            stem = storage.join(storage.expand(root), 'train' if split == 'train' else 't10k')
            self._images = _read_idx(f'{stem}-images-idx3-ubyte', 3)
            self._labels = _read_idx(f'{stem}-labels-idx1-ubyte', 1)
            if len(self._images) != len(self._labels):
                raise ConfigError('root', f'has {len(self._images)} images for {len(self._labels)} labels.')
        options = dict[str, Any](transforms=transforms, mean=mean, std=std, mixup=mixup, training=training)
        super().__init__(split, labelled=labelled, fraction=fraction, fraction_seed=fraction_seed, **options)
        self.class_names = list(_FASHION_CLASSES) if labelled else []

    def _prepare_image(self, image: np.ndarray) -> Tensor:
        """Any picture is first made grey and 28 x 28, like those of the dataset."""
        mmcv = import_mmcv()
        return self._transform(mmcv.imresize(mmcv.rgb2gray(image), (28, 28), interpolation='area'))

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        entries = (('', str(label), 0) for label in self._labels.tolist())
        return LabelledFiles(entries, class_names=_FASHION_CLASSES, source=files, labelled=labelled)

    def _read(self, index: int) -> Tensor:
        return self._transform(self._images[index])

    def _transform(self, grey: np.ndarray) -> Tensor:
        return self.pipeline(grey[None, :, :, None].repeat(3, axis=3))[0]


def _read_idx(name: str, dimensions: int) -> np.ndarray:
    """An array of bytes in the format of MNIST, gzipped or not."""
    name = name if storage.is_file(name) else f'{name}.gz'
    if not storage.is_file(name):
        raise ConfigError('root', f'there is no {name}. On Debian: apt-get install dataset-fashion-mnist')
    path = storage.fetch(name)
    try:
        return read_idx(path, dimensions)
    except UserError as error:
        raise ConfigError('root', f'the dataset is damaged: {error}') from None
