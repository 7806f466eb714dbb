"""Datasets of videos."""

from imoe.data.video.shapes import MovingShapes
from imoe.data.video.videos import LabelledVideos

__all__ = ['LabelledVideos', 'MovingShapes']
