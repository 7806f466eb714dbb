"""What datasets of images and of videos share: samples made from files, some of which are damaged."""

import contextlib
import enum
import functools
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from imoe import storage
from imoe.arguments import NonNegativeInt, parameters_of
from imoe.data.digests import fingerprint_of
from imoe.data.vision.pipeline import IMAGENET_MEAN, IMAGENET_STD, Mean, Pipeline, Std, Transforms
from imoe.data.vision.sizes import TooLarge
from imoe.data.vision.transforms import CropError
from imoe.errors import UserError, reading_file
from imoe.logs import logger
from imoe.protocols import keeps_all_data
from imoe.storage import Location

M = TypeVar('M', bound='Media')


class Unreadable(UserError):
    """A file that is missing or cannot be decoded. The message names it."""


class Notice(enum.Enum):
    """A way in which pixels may differ from what a viewer shows, with the key that decides it, and advice."""

    ALPHA = 'background', 'To choose the colour behind it, set background, as in [255, 255, 255].'
    RANGE = 'pixel_range', 'To read all alike, set pixel_range=[black, white].'
    PROFILE = 'to_srgb', 'To apply it, set to_srgb=True.'
    PIXEL_SHAPE = 'square_pixels', 'To stretch them as a player does, set square_pixels=True.'
    ANIMATION = 'files', 'To use the others, save them as images, or read the file as a video.'
    HDR = 'files', 'Convert such files to SDR first.'


Warn = Callable[[Notice, str], None]


@contextlib.contextmanager
def naming_file(name: Location) -> Iterator[None]:
    """Put a file's name on the errors of decoding and transforming it."""
    try:
        yield
    except TooLarge as error:
        raise Unreadable(f'Cannot read {name}: {error}.') from None
    except CropError as error:
        raise UserError(f'{name}: {error}') from None
    except MemoryError:  # It depends on the machine, so skipping the file would make runs differ.
        raise UserError(
            f'There is not enough memory for {name}. Shrink it, or the sizes asked for.'
        ) from None


def read_media(path: Location) -> bytes:
    """The bytes of a local file or a URL. An outage of the store is not ``Unreadable``, and ends the run."""
    with reading_file(path, Unreadable):
        return storage.read_bytes(path)


class Media(ABC):
    """A dataset whose samples are the ``pixels`` of a file, with a label or captions.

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
    skips_unreadable = True
    _source_key = 'files'  # The argument that names the data. With None there are no samples.

    def __init__(
        self,
        *,
        transforms: Transforms = (),
        mean: Mean = IMAGENET_MEAN,
        std: Std = IMAGENET_STD,
        max_unreadable: NonNegativeInt = 100,
        training: bool = False,
    ) -> None:
        self.training = training
        self.pipeline = Pipeline(transforms, mean, std)
        self._max_unreadable = max_unreadable
        # Shared, so that the workers give each warning once between them.
        self._warned = torch.zeros(len(Notice), dtype=torch.bool, device='cpu').share_memory_()
        self._name_of_copy: dict[str, str] = {}

    @classmethod
    def without_data(cls: type[M], section: Mapping[str, Any]) -> M:
        arguments = {key: value for key, value in section.items() if key not in ('type', 'mixup')}
        arguments[cls._source_key] = None
        return cls(**arguments)

    def build_pipeline(self, transforms: Transforms) -> Pipeline:
        """What to assign to ``pipeline`` for these transforms."""
        return self.pipeline.with_transforms(transforms)

    @abstractmethod
    def prepare(self, path: Location) -> Tensor:
        """The pixels of any file, as a sample holds them. Raises ``Unreadable``."""

    @abstractmethod
    def _blank(self) -> Tensor:
        """Zeros in the shape of a sample's pixels, as far as that is known without any file."""

    @abstractmethod
    def _read(self, index: int) -> Tensor:
        """The pixels of the file with that index."""

    @abstractmethod
    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        """The sample with that index."""

    def _prepare_any(self, path: str) -> Tensor:
        """``prepare`` for a path or a URL."""
        return self._prepare_bytes(read_media(path), path) if storage.is_url(path) else self.prepare(path)

    def _prepare_bytes(self, data: bytes, name: str) -> Tensor:
        """``prepare`` for a file inside an archive, or from an object store."""
        with tempfile.NamedTemporaryFile(suffix=Path(name).suffix) as file:
            file.write(data)
            file.flush()
            self._name_of_copy[file.name] = name
            try:
                return self.prepare(file.name)
            except UserError as error:
                if file.name not in str(error):
                    raise
                kind = Unreadable if isinstance(error, Unreadable) else UserError
                raise kind(str(error).replace(file.name, name)) from None
            finally:
                del self._name_of_copy[file.name]

    def _warn_once(self, path: Location, notice: Notice, problem: str) -> None:
        """Name the first file of each kind. A dataset may hold millions like it."""
        number = list(Notice).index(notice)
        if self._warned[number]:
            return
        self._warned[number] = True
        key, advice = notice.value
        sentences = [self._name_of_copy.get(str(path), str(path)), problem]
        if key in parameters_of(type(self))[0]:  # The built-in datasets take no such keys.
            sentences.append(advice)
        logger.warning(' '.join([*sentences, 'Further files like it are not named.']))

    def _set_samples(self, files: int, fingerprint: str, file_of_sample: np.ndarray | None) -> None:
        """``files`` is their number. ``file_of_sample`` is None if each file is one sample."""
        self._file_of_sample = file_of_sample
        self.fingerprint = fingerprint
        self._files_in_use = files
        if file_of_sample is not None:
            self._files_in_use = int(np.count_nonzero(np.bincount(file_of_sample)))
            self.fingerprint = fingerprint_of(fingerprint.encode(), file_of_sample.astype('<i8'))
        # Shared, so that the workers count together and name each file once.
        self._unreadable = torch.zeros(files, dtype=torch.bool, device='cpu').share_memory_()

    def _file_of(self, index: int) -> int:
        return index if self._file_of_sample is None else int(self._file_of_sample[index])

    def __len__(self) -> int:
        return len(self._unreadable if self._file_of_sample is None else self._file_of_sample)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        while True:
            try:
                return self._sample(index, self._read(self._file_of(index)), True)
            except Unreadable as error:
                self._report_unreadable(self._file_of(index), error)
            if not self.training:
                return self._sample(index, torch.zeros(self._shape, device='cpu'), False)
            index = random.randrange(len(self))

    @keeps_all_data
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
        """The shape of a sample's pixels. Where no transform fixes it, only a readable file can tell."""
        for file in map(self._file_of, range(0, len(self), len(self) // 8 + 1)):
            with contextlib.suppress(Unreadable):
                if not self._unreadable[file]:
                    return self._read(file).shape
        return self._blank().shape

    def _report_unreadable(self, index: int, error: Unreadable) -> None:
        known = bool(self._unreadable[index])
        self._unreadable[index] = True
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
