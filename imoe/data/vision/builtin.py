"""Built-in image datasets: synthetic stripes, and Fashion-MNIST."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from imoe import storage
from imoe.arguments import NonNegativeInt
from imoe.data.fraction import KeptFraction
from imoe.data.vision.files import LabelledFiles
from imoe.data.vision.images import LabelledImages
from imoe.data.vision.labelled import MixupSection
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.pipeline import Mean, Std, Transforms
from imoe.errors import ConfigError, UserError
from imoe.registry import DATASETS
from imoe.seeding import derive_seed
from imoe.storage.reading import decompressed, open_file

_SIZE = 32
_FASHION_CLASSES = (
    'T-shirt/top', 'Trouser', 'Pullover', 'Dress', 'Coat', 'Sandal', 'Shirt', 'Sneaker', 'Bag', 'Ankle boot'
)  # fmt: skip
_COUNTS = {'train': 8192, 'val': 512}
_ROWS, _COLUMNS = np.mgrid[:_SIZE, :_SIZE].astype(np.float32)

MAX_IDX_BYTES = 2**30  # The largest file of EMNIST has half of that.
_UNSIGNED_BYTES = 0x800


class _InMemoryImages(LabelledImages):
    """Images without files. A subclass sets ``_names`` and ``_labels``, and writes ``_read``."""

    _source_key = 'split'
    _names: Sequence[str]
    _labels: np.ndarray

    def _find_files(self, files: str | Path, root: Any, class_names: Any, labelled: bool) -> LabelledFiles:
        entries = (('', str(label), 0) for label in self._labels.tolist())
        return LabelledFiles(entries, class_names=self._names, source=files, labelled=labelled)

    def identify(self, index: int) -> dict[str, Any]:
        return {}


@DATASETS.register_module()
class Stripes(_InMemoryImages):
    """Soft stripes of two random colours, 32 x 32, drawn when they are read. The class is their direction.

    Their width and offset are random too, so no single pixel says anything about the class.

    Args:
        split: ``'train'`` has 8,192 pictures, and ``'val'`` 512 others.
    """

    _names = ('vertical', 'rising', 'horizontal', 'falling')

    def __init__(
        self,
        split: Literal['train', 'val'] | None,
        *,
        labelled: bool = True,
        transforms: Transforms = (),
        mixup: MixupSection | None = None,
        fraction: KeptFraction = 1,
        fraction_seed: NonNegativeInt = 0,
        training: bool = False,
    ) -> None:
        self._split = str(split)
        self._labels = np.arange(_COUNTS[split] if split else 0) % len(self._names)
        options = dict[str, Any](transforms=transforms, mixup=mixup, training=training)
        super().__init__(split, labelled=labelled, fraction=fraction, fraction_seed=fraction_seed, **options)

    def _prepare_image(self, image: np.ndarray) -> Tensor:
        """Any picture is first made 32 x 32, like those of the dataset."""
        return self.pipeline(import_mmcv().imresize(image, (_SIZE, _SIZE), interpolation='area')[None])[0]

    def _read(self, index: int) -> Tensor:
        draws = np.random.default_rng(derive_seed('stripes', self._split, index)).random(8, np.float32)
        angle, period = int(self._labels[index]) * math.pi / len(self._names), 20 + 12 * draws[0]
        across = math.cos(angle) * _COLUMNS + math.sin(angle) * _ROWS
        share = 0.5 + 0.5 * np.sin(2 * math.pi * (across / period + draws[1]))
        dark, light = 110 * draws[2:5], 255 - 110 * draws[5:]
        return self.pipeline((dark + share[None, :, :, None] * (light - dark)).astype(np.uint8))[0]


@DATASETS.register_module()
class FashionMNIST(_InMemoryImages):
    """Zalando's 70,000 grey pictures of clothes, 28 x 28 (Xiao et al., 2017), repeated in three channels.

    Args:
        root: The folder of the four idx files. The default is that of Debian's ``dataset-fashion-mnist``.
    """

    _names = _FASHION_CLASSES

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

    def _read(self, index: int) -> Tensor:
        return self._transform(self._images[index])

    def _transform(self, grey: np.ndarray) -> Tensor:
        return self.pipeline(grey[None, :, :, None].repeat(3, axis=3))[0]


def _read_idx(name: str, dimensions: int) -> np.ndarray:
    """An array of bytes in the idx format of MNIST, from ``name`` or ``name.gz``."""
    name = name if storage.is_file(name) else f'{name}.gz'
    if not storage.is_file(name):
        raise ConfigError('root', f'there is no {name}. On Debian: apt-get install dataset-fashion-mnist')
    path, layout = storage.fetch(name), struct.Struct(f'>{1 + dimensions}I')
    try:
        with open_file(path) as file, decompressed(file, path) as content:
            header = content.read(layout.size)
            if len(header) < layout.size:
                raise UserError(f'{path} ends within its header.')
            kind, *shape = layout.unpack(header)
            size = math.prod(shape)
            if size > MAX_IDX_BYTES:
                if kind != _UNSIGNED_BYTES + dimensions:
                    raise UserError(f'{path} is not an idx file of bytes in {dimensions} dimensions.')
                raise UserError(f'{path} declares {size:,} bytes, and the limit is {MAX_IDX_BYTES:,}.')
            data = content.read(size)
            if len(data) < size or content.read(1):
                raise UserError(f'{path} does not hold the {size:,} bytes that it declares.')
    except UserError as error:
        raise ConfigError('root', f'the dataset is damaged: {error}') from None
    return np.frombuffer(data, np.uint8).reshape(shape)
