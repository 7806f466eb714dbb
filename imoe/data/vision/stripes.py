"""A small set of pictures that needs no download."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from imoe.arguments import NonNegativeInt
from imoe.data.fraction import KeptFraction
from imoe.data.vision.files import LabelledFiles
from imoe.data.vision.images import LabelledImages
from imoe.data.vision.labelled import MixupSection
from imoe.data.vision.opencv import import_mmcv
from imoe.data.vision.pipeline import Transforms
from imoe.registry import DATASETS
from imoe.seeding import derive_seed

SIZE = 32
_COUNTS = {'train': 8192, 'val': 512}
_NAMES = ('vertical', 'rising', 'horizontal', 'falling')
_ROWS, _COLUMNS = np.mgrid[:SIZE, :SIZE].astype(np.float32)


@DATASETS.register_module()
class Stripes(LabelledImages):
    """Soft stripes of two random colours, 32 x 32, drawn when they are read. The class is their direction.

    Their width and offset are random too, so no single pixel says anything about the class.

    Args:
        split: ``'train'`` has 8,192 pictures, and ``'val'`` 512 others.
    """

    _source_key = 'split'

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
        super().__init__(
            split,
            labelled=labelled,
            transforms=transforms,
            mixup=mixup,
            fraction=fraction,
            fraction_seed=fraction_seed,
            training=training,
        )

    def _prepare_image(self, image: np.ndarray) -> Tensor:
        """Any picture is first made 32 x 32, like those of the dataset."""
        return self.pipeline(import_mmcv().imresize(image, (SIZE, SIZE), interpolation='area')[None])[0]

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        entries = (('', _NAMES[index % len(_NAMES)], 0) for index in range(_COUNTS[self._split]))
        return LabelledFiles(entries, class_names=_NAMES, source=files, labelled=labelled)

    def _read(self, index: int) -> Tensor:
        draws = np.random.default_rng(derive_seed('stripes', self._split, index)).random(8, np.float32)
        angle, period = index % len(_NAMES) * math.pi / len(_NAMES), 20 + 12 * draws[0]
        across = math.cos(angle) * _COLUMNS + math.sin(angle) * _ROWS
        share = 0.5 + 0.5 * np.sin(2 * math.pi * (across / period + draws[1]))
        dark, light = 110 * draws[2:5], 255 - 110 * draws[5:]
        return self.pipeline((dark + share[None, :, :, None] * (light - dark)).astype(np.uint8))[0]
