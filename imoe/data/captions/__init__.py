"""Images and videos with captions."""

from imoe.data.captions.pairs import CaptionedClasses, CaptionedImages, CaptionedVideos

__all__ = ['CaptionedClasses', 'CaptionedImages', 'CaptionedVideos']
