"""Data sets and the order in which their samples are read."""

from imoe.data.loader import Loader, MicroBatch
from imoe.data.text import LabelledText, PackedText, TextBlocks, load_tokenizer
from imoe.data.video import LabelledVideos, MovingShapes
from imoe.data.vision import FashionMNIST, LabelledImages, Stripes, read_class_names

__all__ = [
    'FashionMNIST',
    'LabelledImages',
    'LabelledText',
    'LabelledVideos',
    'Loader',
    'MicroBatch',
    'MovingShapes',
    'PackedText',
    'Stripes',
    'TextBlocks',
    'load_tokenizer',
    'read_class_names',
]
