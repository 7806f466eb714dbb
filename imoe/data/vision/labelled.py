"""What datasets of labelled images and videos share: their classes, and mixing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from imoe.arguments import NonNegativeInt, arguments_of, construct, under_key
from imoe.data.classes import log_classes, plain_name
from imoe.data.fraction import KeptFraction, choose_fraction
from imoe.data.vision.class_names import read_class_file, read_class_names
from imoe.data.vision.files import LabelledFiles, read_labelled
from imoe.data.vision.media import Media
from imoe.data.vision.mixing import Mixup
from imoe.errors import ConfigError
from imoe.protocols import keeps_all_data

NamesSection = Annotated[Mapping, arguments_of(read_class_names)]
MixupSection = Annotated[Mapping, arguments_of(Mixup)]


class LabelledMedia(Media):
    """A dataset of files that gives ``dict(pixels=..., labels=...)``.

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
        mixup: The arguments of ``Mixup``. A batch's labels are then soft labels, ``[batch, classes]``.
        fraction: The fraction of each class to keep.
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
        fraction: KeptFraction = 1,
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
                if isinstance(class_names, Mapping):
                    class_names = read_class_file(**class_names)
                elif isinstance(class_names, str | Path):
                    class_names = read_class_file(class_names)
            with under_key('files'):
                self.files = self._find_files(files, root, class_names, labelled)
            if self.files.labels is not None:
                log_classes(files, self.files.class_names, self.files.labels)
        self.class_names = self.files.class_names
        kept = choose_fraction(len(self.files), fraction, fraction_seed, self.files.labels)
        self._set_samples(len(self.files), self.files.fingerprint, kept)

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        return read_labelled(files, self.extensions, root, class_names, labelled)

    def identify(self, index: int) -> dict[str, Any]:
        return {'file': self.files.path(self._file_of(index))}

    def _read(self, index: int) -> Tensor:
        return self._prepare_any(self.files.path(index))

    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        if self.files.labels is None:
            return dict(pixels=pixels, seed=int(torch.randint(2**32, (), device='cpu')), readable=readable)
        return dict(pixels=pixels, labels=int(self.files.labels[self._file_of(index)]) if readable else -1)

    @keeps_all_data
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
