"""What scripts and notebooks call. ``import imoe`` gives the same names."""

from imoe.api.predictor import Predictor
from imoe.api.training import build_runner, train
from imoe.builder import load_model

__all__ = ['Predictor', 'build_runner', 'load_model', 'train']
