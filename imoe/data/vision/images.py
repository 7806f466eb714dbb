"""Data sets of images."""

import gzip
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from imoe import storage
from imoe.arguments import NonNegativeInt
from imoe.data.fraction import Share
from imoe.data.vision.files import LabelledFiles
from imoe.data.vision.labelled import LabelledMedia, MixupSection
from imoe.data.vision.media import Media, Unreadable
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.pipeline import Mean, Std, Transforms
from imoe.errors import ConfigError
from imoe.registry import DATASETS


def read_image(path: str | os.PathLike) -> np.ndarray:
    """An upright RGB picture, uint8 ``[H, W, 3]``. As in the original recipes, alpha is dropped."""
    try:
        with open(path, 'rb') as file:  # Path interns each name, and a worker's table of those would grow.
            data = file.read()
    except OSError as error:
        raise Unreadable(f'Cannot read {path}: {error.strerror}.') from None
    return _decode(data, path)


def _decode(data: bytes, path: str | os.PathLike) -> np.ndarray:
    mmcv = import_mmcv()
    try:
        return mmcv.imfrombytes(data, channel_order='rgb', backend='cv2')
    except Exception as error:  # Each decoder fails in ways of its own.
        raise Unreadable(f'Cannot read {path}: it is damaged, or not an image.') from error


class Images(Media):
    """The decoding of image files, whatever goes with them."""

    extensions = (
        '.bmp',
        '.gif',
        '.jfif',
        '.jpeg',
        '.jpg',
        '.pgm',
        '.png',
        '.ppm',
        '.tif',
        '.tiff',
        '.webp',
    )

    def prepare(self, path: str | os.PathLike) -> Tensor:
        return self.pipeline(read_image(path)[None])[0]

    def _prepare_bytes(self, data: bytes, name: str) -> Tensor:
        return self.pipeline(_decode(data, name)[None])[0]

    def _blank(self) -> Tensor:
        return torch.zeros_like(self.pipeline(np.zeros((1, 1024, 1024, 3), np.uint8))[0])


@DATASETS.register_module()
class LabelledImages(Images, LabelledMedia):
    """Image files. A sample's ``pixels`` are ``[3, H, W]``; ``LabelledMedia`` describes the arguments."""


@DATASETS.register_module()
class FashionMNIST(LabelledImages):
    """Zalando's 70,000 grey pictures of clothes, 28 x 28 (Xiao et al., 2017), repeated in three channels.

    Args:
        root: The folder of the four idx files. The default is that of Debian's ``dataset-fashion-mnist``.
    """

    _data_keys: ClassVar[Mapping[str, Any]] = {'split': None}
    _NAMES = (
        'T-shirt/top',
        'Trouser',
        'Pullover',
        'Dress',
        'Coat',
        'Sandal',
        'Shirt',
        'Sneaker',
        'Bag',
        'Ankle boot',
    )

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
        fraction: Share = 1,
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
        self.class_names = list(self._NAMES) if labelled else []

    def prepare(self, path: str | os.PathLike) -> Tensor:
        """Any picture is first made grey and 28 x 28, like those of the data set."""
        mmcv = import_mmcv()
        return self._transform(mmcv.imresize(mmcv.rgb2gray(read_image(path)), (28, 28), interpolation='area'))

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        entries = (('', str(label), 0) for label in self._labels.tolist())
        return LabelledFiles(entries, class_names=self._NAMES, source=files, labelled=labelled)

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
        data = gzip.decompress(path.read_bytes()) if path.suffix == '.gz' else path.read_bytes()
        _, *shape = struct.unpack_from(f'>{1 + dimensions}I', data)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise ConfigError('root', f'{path} is damaged: {error}.') from None
