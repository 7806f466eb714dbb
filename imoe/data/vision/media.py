"""What data sets of images and of videos share: the files, damaged ones, and mixing."""

import contextlib
import functools
import logging
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from imoe.arguments import NonNegativeInt, arguments_of, construct, under_key
from imoe.data.classes import plain_name
from imoe.data.vision.class_names import read_class_names
from imoe.data.vision.labelled import LabelledFiles, read_labelled
from imoe.data.vision.mixing import Mixup
from imoe.data.vision.pipeline import IMAGENET_MEAN, IMAGENET_STD, Mean, Pipeline, Std, Transforms
from imoe.errors import ConfigError, UserError

logger = logging.getLogger('imoe')

NamesSection = Annotated[Mapping, arguments_of(read_class_names)]
MixupSection = Annotated[Mapping, arguments_of(Mixup)]


class Unreadable(UserError):
    """A file that is missing or cannot be decoded. The message names it."""


class LabelledMedia(ABC):
    """A data set of files that gives ``dict(pixels=..., labels=...)``.

    A subclass sets ``extensions``, and writes ``prepare`` and ``_blank``. An unreadable file is named in the
    log. In training, another sample takes its place, drawn from the generators that the loader seeds, so a
    resumed run draws the same one. In evaluation it gets zero pixels and the label -1.

    Args:
        files: A folder with a sub-folder per class, a ``path label`` list or a CSV. With None there are no
            samples, and only ``prepare`` is of use.
        root: Where the paths of a list start. By default, the list's own folder.
        class_names: The classes in order, as a list, a file or the arguments of ``read_class_names``. By
            default, the names found, sorted.
        labelled: With False, the files need no labels. In their place a sample has ``readable``, and a
            ``seed`` for whatever the model draws for it, such as a mask.
        mean: With ``std``, normalises pixels that run from 0 to 1.
        mixup: The arguments of ``Mixup``. A batch's labels are then shares, ``[batch, classes]``.
        max_unreadable: How many different unreadable files a rank skips before it ends the training.
        training: Set by the builder: True under ``train_data``.

    Attributes:
        class_names: The name of each class.
        fingerprint: Changes when the list of samples does.
    """

    extensions: ClassVar[Collection[str]]
    _data_keys: ClassVar[Mapping[str, Any]] = {'files': None}

    def __init__(
        self,
        files: str | Path | None,
        *,
        root: str | Path | None = None,
        class_names: Sequence[str] | str | Path | NamesSection | None = None,
        labelled: bool = True,
        transforms: Transforms = (),
        mean: Mean = IMAGENET_MEAN,
        std: Std = IMAGENET_STD,
        mixup: MixupSection | None = None,
        max_unreadable: NonNegativeInt = 100,
        training: bool = False,
    ) -> None:
        for key, value in (('class_names', class_names), ('mixup', mixup)):
            if value is not None and not labelled:
                raise ConfigError(key, 'has no effect with labelled=False. Set it to None.')
        if mixup is not None and not training:
            raise ConfigError('mixup', 'is for training data only. Set it to None.')
        self.training, self.pipeline = training, Pipeline(transforms, mean, std)
        self._mixup = None if mixup is None else construct(Mixup, mixup, 'mixup')
        self.files = LabelledFiles((), labelled=False)
        if files is not None:
            with under_key('class_names'):
                names = _names_of(class_names)
            with under_key('files'):
                self.files = self._find_files(files, root, names, labelled)
        self.class_names, self.fingerprint = self.files.class_names, self.files.fingerprint
        self._max_unreadable = max_unreadable
        # Shared, so that the workers count together and name each file once.
        self._unreadable = torch.zeros(len(self.files), dtype=torch.bool, device='cpu').share_memory_()

    @classmethod
    def without_data(cls, section: Mapping[str, Any]) -> 'LabelledMedia':
        """The data set of a config section, for its ``prepare`` alone. None of its files need exist."""
        arguments = {key: value for key, value in section.items() if key not in ('type', 'mixup')}
        return cls(**arguments | dict(cls._data_keys))

    @abstractmethod
    def prepare(self, path: str | os.PathLike) -> Tensor:
        """The pixels of any file, as a sample holds them. Raises ``Unreadable``."""

    @abstractmethod
    def _blank(self) -> Tensor:
        """Zeros in the shape of a sample's pixels, as far as that is known without any file."""

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        return read_labelled(files, self.extensions, root, class_names, labelled)

    def _read(self, index: int) -> Tensor:
        return self.prepare(self.files.path(index))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, labels = range(len(self))[index], self.files.labels
        while True:
            try:
                pixels, label = self._read(index), 0 if labels is None else int(labels[index])
                break
            except Unreadable as error:
                self._count(index, error)
            if not self.training:
                pixels, label = torch.zeros(self._shape, device='cpu'), -1
                break
            index = random.randrange(len(self))
        if labels is None:
            return {
                'pixels': pixels,
                'seed': int(torch.randint(2**32, (), device='cpu')),
                'readable': label >= 0,
            }
        return {'pixels': pixels, 'labels': label}

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Stack samples into a batch, and mix it."""
        pixels = [sample['pixels'] for sample in samples]
        if len(shapes := {item.shape for item in pixels}) > 1:
            found = ' and '.join(str(list(shape)) for shape in sorted(shapes)[:2])
            raise UserError(
                f'{type(self).__name__} gives samples of the shapes {found}. End its transforms with a crop, '
                'or a Resize to [height, width].'
            )
        batch = {'pixels': torch.stack(pixels)}
        batch |= {
            key: torch.tensor([sample[key] for sample in samples]) for key in samples[0] if key != 'pixels'
        }
        if self._mixup:
            mixed = self._mixup(batch['pixels'], batch['labels'], len(self.class_names))
            batch['pixels'], batch['labels'] = mixed
        return batch

    def check_classes(self, names: Sequence[str] | None, count: int | None) -> None:
        """Refuse labels that mean other classes than a model's, as when one class has no folder."""
        own, count = self.class_names, len(names) if names else count
        if not (own and count):
            return
        numbered = own == [str(index) for index in range(len(own))]
        ours, theirs = [plain_name(name) for name in own], [plain_name(name) for name in names or ()]
        advice = "Set it to the model's classes, in order."
        for index, (one, other) in enumerate(zip(ours, theirs, strict=False)):
            if one != other and one in theirs and not numbered:
                problem = f'{own[index]!r} is class {index} here, but {theirs.index(one)} in the model.'
                raise ConfigError('class_names', f'{problem} {advice}')
        aligned = (numbered or ours == theirs[: len(ours)]) and not self._mixup
        if len(own) > count or (len(own) < count and not aligned):
            raise ConfigError('class_names', f'the data has {len(own)} classes, the model {count}. {advice}')

    @functools.cached_property
    def _shape(self) -> torch.Size:
        """That of a sample's pixels. Where no transform fixes it, only a readable file can tell."""
        for index in range(0, len(self), len(self) // 8 + 1):
            with contextlib.suppress(Unreadable):
                if not self._unreadable[index]:
                    return self._read(index).shape
        return self._blank().shape

    def _count(self, index: int, error: Unreadable) -> None:
        known, self._unreadable[index] = bool(self._unreadable[index]), True
        count = int(self._unreadable.count_nonzero())
        if self.training and count == len(self):
            raise UserError(f'{error} None of the {count} training files can be read.') from None
        if self.training and count > self._max_unreadable:
            raise UserError(
                f'{error} That makes {count} unreadable, and max_unreadable is {self._max_unreadable}. '
                'Repair or remove them, or raise the limit, and resume.'
            ) from None
        if not known:
            logger.warning(f'{error} It is {"skipped" if self.training else "not scored"} ({count} so far).')


def _names_of(given: Sequence[str] | str | Path | Mapping | None) -> Sequence[str] | None:
    if isinstance(given, Mapping):
        return read_class_names(**given)
    return read_class_names(given) if isinstance(given, str | Path) else given
