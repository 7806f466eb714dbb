"""What data sets of images and of videos share: the files, damaged ones, and mixing."""

import contextlib
import functools
import logging
import os
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from imoe import storage
from imoe.arguments import NonNegativeInt, arguments_of, construct, under_key
from imoe.data.classes import plain_name
from imoe.data.digests import fingerprint_of
from imoe.data.fraction import Share, choose_fraction
from imoe.data.vision.class_names import read_class_names
from imoe.data.vision.labelled import LabelledFiles, read_labelled
from imoe.data.vision.mixing import Mixup
from imoe.data.vision.pipeline import IMAGENET_MEAN, IMAGENET_STD, Mean, Pipeline, Std, Transforms
from imoe.errors import ConfigError, UserError

logger = logging.getLogger('imoe')

NamesSection = Annotated[Mapping, arguments_of(read_class_names)]
MixupSection = Annotated[Mapping, arguments_of(Mixup)]
M = TypeVar('M', bound='Media')


class Unreadable(UserError):
    """A file that is missing or cannot be decoded. The message names it."""


class Media(ABC):
    """A data set whose samples are the ``pixels`` of a file, and something said about them.

    One subclass says how a file is decoded (``extensions``, ``prepare``, ``_blank``), and another what goes
    with it (``_read``, ``_sample``). An unreadable file is named in the log. In training, another sample
    takes its place, drawn from the generators that the loader seeds, so a resumed run draws the same one. In
    evaluation it gets zero pixels, and is marked.

    Args:
        mean: With ``std``, normalises pixels that run from 0 to 1.
        max_unreadable: How many different unreadable files a rank skips before it ends the training.
        training: Set by the builder: True under ``train_data``.

    Attributes:
        fingerprint: Changes when the list of samples does.
    """

    extensions: ClassVar[Collection[str]]
    _data_keys: ClassVar[Mapping[str, Any]] = {'files': None}

    def __init__(
        self,
        *,
        transforms: Transforms = (),
        mean: Mean = IMAGENET_MEAN,
        std: Std = IMAGENET_STD,
        max_unreadable: NonNegativeInt = 100,
        training: bool = False,
    ) -> None:
        self.training, self.pipeline = training, Pipeline(transforms, mean, std)
        self._max_unreadable = max_unreadable

    @classmethod
    def without_data(cls: type[M], section: Mapping[str, Any]) -> M:
        """The data set of a config section, for its ``prepare`` alone. None of its files need exist."""
        arguments = {key: value for key, value in section.items() if key not in ('type', 'mixup')}
        return cls(**arguments | dict(cls._data_keys))

    @abstractmethod
    def prepare(self, path: str | os.PathLike) -> Tensor:
        """The pixels of any file, as a sample holds them. Raises ``Unreadable``."""

    @abstractmethod
    def _blank(self) -> Tensor:
        """Zeros in the shape of a sample's pixels, as far as that is known without any file."""

    @abstractmethod
    def _read(self, index: int) -> Tensor:
        """The pixels of the file of that number."""

    @abstractmethod
    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        """The sample of that number."""

    def _prepare_any(self, path: str) -> Tensor:
        """``prepare`` for a path or a URL. An outage of the store is not ``Unreadable``, and ends the run."""
        if not storage.is_url(path):
            return self.prepare(path)
        try:
            data = storage.read_bytes(path)
        except OSError as error:
            raise Unreadable(f'Cannot read {path}: {error.strerror}.') from None
        return self._prepare_bytes(data, path)

    def _prepare_bytes(self, data: bytes, name: str) -> Tensor:
        """``prepare`` for a file inside an archive, or from a store."""
        with tempfile.NamedTemporaryFile(suffix=Path(name).suffix) as file:
            file.write(data)
            file.flush()
            try:
                return self.prepare(file.name)
            except Unreadable as error:
                raise Unreadable(str(error).replace(file.name, name)) from None

    def _set_samples(self, files: int, fingerprint: str, shown: np.ndarray | None) -> None:
        """There are that many ``files``. ``shown`` gives each sample's, unless each file is one sample."""
        self._shown, self.fingerprint, self._files_in_use = shown, fingerprint, files
        if shown is not None:
            self._files_in_use = int(np.count_nonzero(np.bincount(shown)))
            self.fingerprint = fingerprint_of(fingerprint.encode(), shown.astype('<i8'))
        # Shared, so that the workers count together and name each file once.
        self._unreadable = torch.zeros(files, dtype=torch.bool, device='cpu').share_memory_()

    def _file_of(self, index: int) -> int:
        return index if self._shown is None else int(self._shown[index])

    def __len__(self) -> int:
        return len(self._unreadable if self._shown is None else self._shown)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        while True:
            try:
                return self._sample(index, self._read(self._file_of(index)), True)
            except Unreadable as error:
                self._count(self._file_of(index), error)
            if not self.training:
                return self._sample(index, torch.zeros(self._shape, device='cpu'), False)
            index = random.randrange(len(self))

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Stack samples into a batch. Captions stay lists."""
        batch: dict[str, Any] = {key: [sample[key] for sample in samples] for key in samples[0]}
        if len(shapes := {item.shape for item in batch['pixels']}) > 1:
            found = ' and '.join(str(list(shape)) for shape in sorted(shapes)[:2])
            raise UserError(
                f'{type(self).__name__} gives samples of the shapes {found}. End its transforms with a crop, '
                'or a Resize to [height, width].'
            )
        numbers = {key: torch.tensor(batch[key]) for key in batch if key not in ('pixels', 'captions')}
        return batch | numbers | {'pixels': torch.stack(batch['pixels'])}

    @functools.cached_property
    def _shape(self) -> torch.Size:
        """That of a sample's pixels. Where no transform fixes it, only a readable file can tell."""
        for file in map(self._file_of, range(0, len(self), len(self) // 8 + 1)):
            with contextlib.suppress(Unreadable):
                if not self._unreadable[file]:
                    return self._read(file).shape
        return self._blank().shape

    def _count(self, index: int, error: Unreadable) -> None:
        known, self._unreadable[index] = bool(self._unreadable[index]), True
        count = int(self._unreadable.count_nonzero())
        if self.training and count == self._files_in_use:
            raise UserError(f'{error} None of the {count} training files can be read.') from None
        if self.training and count > self._max_unreadable:
            raise UserError(
                f'{error} That makes {count} unreadable, and max_unreadable is {self._max_unreadable}. '
                'Repair or remove them, or raise the limit, and resume.'
            ) from None
        if not known:
            logger.warning(f'{error} It is {"skipped" if self.training else "not scored"} ({count} so far).')


class LabelledMedia(Media):
    """A data set of files that gives ``dict(pixels=..., labels=...)``.

    A subclass sets ``extensions``, and writes ``prepare`` and ``_blank``. In evaluation, an unreadable file
    gets the label -1. ``Media`` describes the remaining arguments.

    Args:
        files: A folder with a sub-folder per class, a ``path label`` list or a CSV; a path or a URL. With
            None there are no samples, and only ``prepare`` is of use.
        root: Where the paths of a list start. By default, the list's own folder.
        class_names: The classes in order, as a list, a file or the arguments of ``read_class_names``. By
            default, the names found, sorted.
        labelled: With False, the files need no labels. In their place a sample has ``readable``, and a
            ``seed`` for whatever the model draws for it, such as a mask.
        mixup: The arguments of ``Mixup``. A batch's labels are then shares, ``[batch, classes]``.
        fraction: The share of each class to keep.
        fraction_seed: Decides which samples those are. The run's seed does not.

    Attributes:
        class_names: The name of each class.
    """

    def __init__(
        self,
        files: str | Path | None,
        *,
        root: str | Path | None = None,
        class_names: Sequence[str] | str | Path | NamesSection | None = None,
        labelled: bool = True,
        mixup: MixupSection | None = None,
        fraction: Share = 1,
        fraction_seed: NonNegativeInt = 0,
        training: bool = False,
        **options: Any,
    ) -> None:
        for key, value in (('class_names', class_names), ('mixup', mixup)):
            if value is not None and not labelled:
                raise ConfigError(key, 'has no effect with labelled=False. Set it to None.')
        if mixup is not None and not training:
            raise ConfigError('mixup', 'is for training data only. Set it to None.')
        super().__init__(training=training, **options)
        self._mixup = None if mixup is None else construct(Mixup, mixup, 'mixup')
        self.files = LabelledFiles((), labelled=False)
        if files is not None:
            with under_key('class_names'):
                names = _names_of(class_names)
            with under_key('files'):
                self.files = self._find_files(files, root, names, labelled)
        self.class_names = self.files.class_names
        kept = choose_fraction(len(self.files), fraction, fraction_seed, self.files.labels)
        self._set_samples(len(self.files), self.files.fingerprint, kept)

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        return read_labelled(files, self.extensions, root, class_names, labelled)

    def _read(self, index: int) -> Tensor:
        return self._prepare_any(self.files.path(index))

    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        if self.files.labels is None:
            return dict(pixels=pixels, seed=int(torch.randint(2**32, (), device='cpu')), readable=readable)
        return dict(pixels=pixels, labels=int(self.files.labels[self._file_of(index)]) if readable else -1)

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Stack samples into a batch, and mix it."""
        batch = super().collate(samples)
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


def _names_of(given: Sequence[str] | str | Path | Mapping | None) -> Sequence[str] | None:
    if isinstance(given, Mapping):
        return read_class_names(**given)
    return read_class_names(given) if isinstance(given, str | Path) else given
