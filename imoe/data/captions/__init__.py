"""Images and videos with captions."""

from imoe.data.captions.classes import CaptionedClasses
from imoe.data.captions.pairs import CaptionedImages, CaptionedVideos

__all__ = ['CaptionedClasses', 'CaptionedImages', 'CaptionedVideos']
