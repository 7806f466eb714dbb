"""Data sets and the order in which their samples are read."""

from imoe.data.loader import Loader, MicroBatch
from imoe.data.text import PackedText, load_tokenizer

__all__ = ['Loader', 'MicroBatch', 'PackedText', 'load_tokenizer']
