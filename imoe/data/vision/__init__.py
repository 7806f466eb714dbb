"""Images, and what videos share with them: labelled files, transforms, mixing and damaged files."""

from imoe.data.vision import augment, transforms  # noqa: F401 (they register the transforms)
from imoe.data.vision.builtin import FashionMNIST, Stripes
from imoe.data.vision.class_names import read_class_names
from imoe.data.vision.images import LabelledImages
from imoe.data.vision.labelled import LabelledMedia
from imoe.data.vision.media import Media, Unreadable

__all__ = [
    'FashionMNIST',
    'LabelledImages',
    'LabelledMedia',
    'Media',
    'Stripes',
    'Unreadable',
    'read_class_names',
]
