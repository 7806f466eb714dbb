"""Other projects' weights and Hugging Face folders, read and written through one adapter for each format."""

from imoe.pretrained.adapter import FileAdapter, WeightAdapter
from imoe.pretrained.lazy import LazyTensor
from imoe.pretrained.loading import load_pretrained
from imoe.pretrained.mixin import PretrainedModule
from imoe.pretrained.saving import save_pretrained

__all__ = [
    'FileAdapter',
    'LazyTensor',
    'PretrainedModule',
    'WeightAdapter',
    'load_pretrained',
    'save_pretrained',
]
