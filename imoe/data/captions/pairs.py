"""Datasets of images or videos with captions, which come from annotation files, shards or class names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from imoe import storage
from imoe.arguments import NonNegativeInt, join_keys, satisfies, under_key
from imoe.data.captions.files import CaptionedFiles
from imoe.data.captions.formats import CaptionRecord, FormatSettings, read_annotations
from imoe.data.captions.shards import is_shard, read_member, read_shard, shards_in
from imoe.data.files.sources import Files, Source, entries_of, expand_braces, list_files, location_of
from imoe.data.files.tables import Column
from imoe.data.fraction import KeptFraction, choose_fraction
from imoe.data.video.videos import Videos
from imoe.data.vision import LabelledMedia, Media
from imoe.data.vision.images import Images
from imoe.errors import ConfigError
from imoe.logs import logger
from imoe.registry import DATASETS

_filled = satisfies(bool, 'at least one')
_OPEN_END = re.compile(r'(?<=[A-Za-z0-9])$')


def _draw_captions(choices: Sequence[Any], training: bool) -> Sequence[Any]:
    """One at random for training, and otherwise all."""
    return [choices[int(torch.randint(len(choices), (), device='cpu'))]] if training else choices


class CaptionedMedia(Media):
    """A dataset of files that gives ``dict(pixels=..., captions=[...], readable=...)``.

    A training sample has one of its file's captions, drawn afresh each time. Any other has all of them.
    ``Media`` describes the remaining arguments.

    Args:
        files: Annotation files or WebDataset shards: a name, a pattern, a range such as
            ``'{000..127}.tar'``, a folder of shards, or a list of these. Any may be a URL.
        root: Where the paths in annotation files start. By default, each one's own folder.
        extension: What to append to those paths, such as ``'.avi'``.
        splits: Those to read of Karpathy's ``dataset_*.json``, such as ``['train', 'restval']``.
        file_key: The field or column that holds the path: a name, or a column's number from 0.
        caption_key: The same for the captions, or a list of several.
        header: Whether a table's first row holds names. Only needed where all columns are given by number.
        join_words: A list in a field holds the words of one caption, rather than several captions.
        clean: Turn ``<PERSON>`` into ``person``, and put a full stop after a last ASCII letter or digit.
        default_caption: For records without a caption, which are otherwise left out.
        per_caption: Make a sample of each caption, rather than of each file.
        fraction: The fraction of the samples to keep.
        fraction_seed: Decides which those are. The run's seed does not.
    """

    def __init__(
        self,
        files: Files | None,
        *,
        root: str | Path | None = None,
        extension: str = '',
        splits: Annotated[Sequence[str], _filled] | None = None,
        file_key: Column = 'file',
        caption_key: Column | Annotated[Sequence[Column], _filled] = 'caption',
        header: bool = False,
        join_words: bool = False,
        clean: bool = False,
        default_caption: Annotated[str, satisfies(str.strip, 'some text')] | None = None,
        per_caption: bool = False,
        fraction: KeptFraction = 1,
        fraction_seed: NonNegativeInt = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._root, self._extension, self._clean, self._default = root, extension, clean, default_caption
        settings = FormatSettings(file_key, caption_key, header, splits, join_words)
        if file_key in settings.caption_keys:
            raise ConfigError('caption_key', f'found {caption_key!r}, which is also file_key.')
        with under_key('files'):
            self.files = CaptionedFiles(self._open(source, settings) for source in _sources(files))
        if files is not None:
            given = vars(settings) | dict(root=root, extension=extension)
            for key, default in (vars(FormatSettings()) | dict(root=None, extension='')).items():
                if key not in {'used', *settings.used} and given[key] != default:
                    raise ConfigError(key, f'has no effect on files of this format. Set it to {default!r}.')

        count = int(self.files.bounds[-1]) if per_caption else len(self.files)
        file_of_sample = choose_fraction(count, fraction, fraction_seed, None)
        self._caption_of: np.ndarray | None = None
        if per_caption and not self.training and count > len(self.files):
            logger.warning('per_caption repeats files in evaluation, which lowers Recall, Bleu and Cider.')
        if per_caption:
            self._caption_of = np.arange(count) if file_of_sample is None else file_of_sample
            file_of_sample = self.files.bounds.searchsorted(self._caption_of, 'right') - 1
        self._set_samples(len(self.files), self.files.fingerprint, file_of_sample)

    def _open(self, found: Source, settings: FormatSettings) -> tuple[str, str, Iterable[CaptionRecord]]:
        source, name = storage.fetch(found), location_of(found)
        if is_shard(source):
            return name, str(source), map(self._tidy, read_shard(source, self.extensions, settings))
        settings.used |= {'root', 'extension'}
        records = (
            CaptionRecord(file.replace('\\', '/') + self._extension, captions)
            for file, captions, _ in read_annotations(source, settings)
        )
        root = storage.parent(name) if self._root is None else storage.expand(self._root)
        return name, root, map(self._tidy, records)

    def _tidy(self, record: CaptionRecord) -> CaptionRecord:
        captions = [caption for caption in map(str.strip, record.captions) if caption]
        if self._clean:
            captions = [_OPEN_END.sub('.', caption).replace('<PERSON>', 'person') for caption in captions]
        return CaptionRecord(record.file, captions or ([self._default] if self._default else []), record.span)

    def identify(self, index: int) -> dict[str, Any]:
        """A file in a shard is named by the shard's path and its own."""
        return {'file': self.files.locate(self._file_of(index))[0]}

    def _read(self, index: int) -> Tensor:
        path, root, span = self.files.locate(index)
        if span[0]:
            return self._prepare_bytes(read_member(root, span, path), path)
        return self._prepare_any(path)

    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        if self._caption_of is None:
            file = self._file_of(index)
            numbers = _draw_captions(range(*self.files.bounds[file : file + 2]), self.training)
        else:
            numbers = [self._caption_of[index]]
        return dict(pixels=pixels, captions=[self.files.caption(n) for n in numbers], readable=readable)


@DATASETS.register_module()
class CaptionedImages(Images, CaptionedMedia):
    """Images with captions. ``pixels`` are ``[3, H, W]``; ``CaptionedMedia`` describes the arguments."""


@DATASETS.register_module()
class CaptionedVideos(Videos, CaptionedMedia):
    """Videos with captions. ``Videos`` and ``CaptionedMedia`` describe the arguments."""

    def __init__(self, files: Files | None, **options: Any) -> None:
        super().__init__(files=files, **options)


def _sources(files: Files | None) -> Sequence[Source]:
    if files is None:
        return []
    names = (name for entry in entries_of(files) for name in expand_braces(entry))
    # One name at a time, so that a range fails at its first missing file.
    return [source for name in names for source in list_files(shards_in(name) or name)]


def _check_dataset(section: Mapping[str, Any], key: str) -> None:
    target, arguments = DATASETS.lookup(section, key)
    if not (isinstance(target, type) and issubclass(target, LabelledMedia)):
        problem = f'found {section["type"]!r}, expected labelled images or videos.'
        raise ConfigError(join_keys(key, 'type'), problem)
    DATASETS.check(section, key, ['training'])
    if not arguments.get('labelled', True):
        raise ConfigError(join_keys(key, 'labelled'), 'found False, but the captions are made from labels.')
    if arguments.get('mixup') is not None:
        raise ConfigError(join_keys(key, 'mixup'), 'cannot mix captions. Set it to None.')


Template = Annotated[str, satisfies(lambda text: '{}' in text, 'a text with {} where the name goes')]


@DATASETS.register_module()
class CaptionedClasses(Media):
    """Labelled images or videos as pairs, like those of ``CaptionedImages``.

    A sample also has its class in ``classes``, so that ``Recall`` accepts any match within the class.

    Args:
        dataset: The config of the labelled dataset.
        templates: Each makes a caption, with the name of the class in place of ``{}``.
        training: Set by the builder, and passed on.
    """

    def __init__(
        self,
        dataset: Annotated[Mapping, _check_dataset],
        templates: Annotated[Sequence[Template], _filled] = ('a photo of a {}',),
        training: bool = False,
    ) -> None:
        _check_dataset(dataset, 'dataset')
        self.dataset: LabelledMedia = DATASETS.build(dataset, 'dataset', training=training)
        self.templates = templates
        self.training = training
        self.extensions = self.dataset.extensions  # type: ignore[misc]
        self._max_unreadable = self.dataset._max_unreadable
        self._set_samples(
            len(self.dataset.files), self.dataset.files.fingerprint, self.dataset._file_of_sample
        )
        if (names := self.dataset.class_names) and all(map(str.isdigit, names)):
            logger.warning('The classes are bare numbers, and so are their captions. Set class_names.')

    @property
    def pipeline(self) -> Any:
        return self.dataset.pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Any) -> None:
        self.dataset.pipeline = pipeline

    @classmethod
    def without_data(cls, section: Mapping[str, Any]) -> 'CaptionedClasses':
        target: Any = DATASETS.lookup(section['dataset'], 'dataset')[0]
        empty = {**section, 'dataset': {**section['dataset'], target._source_key: None}}
        return cls(**{key: value for key, value in empty.items() if key != 'type'})

    def prepare(self, path: str | os.PathLike) -> Tensor:
        return self.dataset.prepare(path)

    def identify(self, index: int) -> dict[str, Any]:
        return self.dataset.identify(index)

    def _blank(self) -> Tensor:
        return self.dataset._blank()

    def _read(self, index: int) -> Tensor:
        return self.dataset._read(index)

    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        label = self.dataset._sample(index, pixels, True)['labels']
        name = self.dataset.class_names[label]
        captions = [
            template.replace('{}', name) for template in _draw_captions(self.templates, self.training)
        ]
        return dict(pixels=pixels, captions=captions, classes=label, readable=readable)
