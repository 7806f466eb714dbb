"""Captions made from the names of classes."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from torch import Tensor

from imoe.arguments import join_keys, satisfies
from imoe.data.captions.pairs import draw_captions
from imoe.data.vision import LabelledMedia, Media
from imoe.errors import ConfigError
from imoe.logs import logger
from imoe.registry import DATASETS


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
        templates: Annotated[Sequence[Template], satisfies(bool, 'at least one')] = ('a photo of a {}',),
        training: bool = False,
    ) -> None:
        _check_dataset(dataset, 'dataset')
        self.dataset: LabelledMedia = DATASETS.build(dataset, 'dataset', training=training)
        self.templates, self.training, self.pipeline = templates, training, self.dataset.pipeline
        self._max_unreadable = self.dataset._max_unreadable
        self._set_samples(
            len(self.dataset.files), self.dataset.files.fingerprint, self.dataset._file_of_sample
        )
        if (names := self.dataset.class_names) and all(map(str.isdigit, names)):
            logger.warning('The classes are bare numbers, and so are their captions. Set class_names.')

    @classmethod
    def without_data(cls, section: Mapping[str, Any]) -> 'CaptionedClasses':
        target: Any = DATASETS.lookup(section['dataset'], 'dataset')[0]
        empty = {**section, 'dataset': {**section['dataset'], target._source_key: None}}
        return cls(**{key: value for key, value in empty.items() if key != 'type'})

    def prepare(self, path: str | os.PathLike) -> Tensor:
        return self.dataset.prepare(path)

    def _blank(self) -> Tensor:
        return self.dataset._blank()

    def _read(self, index: int) -> Tensor:
        return self.dataset._read(index)

    def _sample(self, index: int, pixels: Tensor, readable: bool) -> dict[str, Any]:
        label = self.dataset._sample(index, pixels, True)['labels']
        name = self.dataset.class_names[label]
        captions = [template.replace('{}', name) for template in draw_captions(self.templates, self.training)]
        return dict(pixels=pixels, captions=captions, classes=label, readable=readable)
