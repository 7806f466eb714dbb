"""A dataset of video files."""

import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from imoe import storage
from imoe.arguments import PositiveInt, Repeats, Side, arguments_of, at_most, construct, satisfies, under_key
from imoe.data.video.annotation import read_annotation
from imoe.data.video.player import Player
from imoe.data.video.reader import Backend, read_frames
from imoe.data.video.sampling import evaluation_clips, training_clip
from imoe.data.vision import LabelledMedia, Media
from imoe.data.vision.display import Colour
from imoe.data.vision.files import LabelledFiles
from imoe.data.vision.media import naming_file
from imoe.data.vision.pipeline import Mean, Std
from imoe.data.vision.sizes import check_size
from imoe.errors import ConfigError
from imoe.registry import DATASETS

MAX_SAMPLE_FRAMES = 2**13


@dataclass(frozen=True)
class Views:
    """The ``starts * crops * clips`` views of a video in evaluation, nested in that order.

    Args:
        starts: How many places, spread evenly over the video, the clips start from.
        crops: How many squares are cut along the long side of the transformed frames. With 1, none is cut.
        clips: How many clips share the frames from each start.
        interleave: Whether those clips take the frames in turn, rather than follow one another.
    """

    starts: Repeats = 1
    crops: Repeats = 1
    clips: Repeats = 1
    interleave: bool = True

    def cut(self, pixels: Tensor) -> list[Tensor]:
        if self.crops == 1:
            return [pixels]
        short, long = sorted(pixels.shape[-2:])
        axis = -2 if pixels.shape[-2] == long else -1
        offsets = (-(-crop * (long - short) // (self.crops - 1)) for crop in range(self.crops))
        return [pixels.narrow(axis, offset, short) for offset in offsets]


class Videos(Media):
    """The decoding of video files: ``pixels`` are ``[T, 3, H, W]``, or ``[V, T, 3, H, W]`` with ``views``.

    A training clip starts at a random frame, and any other at the first.

    Args:
        frames: The frames in a clip.
        stride: The distance between them, in thirtieths of a second.
        views: The arguments of ``Views``, for evaluation on several clips and crops of each video.
        shuffle_frames: Put the frames of each clip in a random order, to see what a model learns from motion.
        backend: The library that decodes. decord leaves to PyAV the files that it would misread.
        timeout: The seconds allowed for opening a file, and again for decoding it. Then it is unreadable.
        background: The RGB colour behind transparent pixels. By default alpha is dropped.
        square_pixels: Stretch frames whose pixels are not square, which the original recipes do not.
    """

    extensions = (
        '.3gp', '.avi', '.flv', '.gif', '.m4v', '.mkv', '.mov', '.mp4', '.mpeg', '.mpg', '.mts', '.ogv',
        '.ts', '.webm', '.wmv',
    )  # fmt: skip

    def __init__(
        self,
        *,
        frames: Annotated[PositiveInt, at_most(MAX_SAMPLE_FRAMES)] = 8,
        stride: Side = 32,
        views: Annotated[Mapping, arguments_of(Views)] | None = None,
        shuffle_frames: bool = False,
        backend: Backend = 'pyav',
        timeout: Annotated[float, satisfies(lambda t: 0 < t <= 86400, 'seconds above 0, up to a day')] = 60,
        background: Colour | None = None,
        square_pixels: bool = False,
        mean: Mean = (0.5, 0.5, 0.5),
        std: Std = (0.5, 0.5, 0.5),
        training: bool = False,
        **options: Any,
    ) -> None:
        if backend == 'decord' and not importlib.util.find_spec('decord'):
            raise ConfigError('backend', "decord is not installed. 'pyav' gives the same frames.")
        self._frames, self._stride, self._shuffle_frames = frames, stride, shuffle_frames
        self._backend, self._timeout = backend, timeout
        self._background, self._square_pixels = background, square_pixels
        self._views = None if views is None else construct(Views, views, 'views')
        super().__init__(mean=mean, std=std, training=training, **options)
        if self._views:
            self._check_views(self._views)

    def prepare(self, path: str | os.PathLike) -> Tensor:
        player = Player(functools.partial(self._warn_once, path), self._background, self._square_pixels)
        with naming_file(path):
            return self._make_clips(*read_frames(path, self._choose, self._backend, self._timeout, player))

    def _blank(self) -> Tensor:
        places = np.zeros_like(self._choose(1, 30))
        with under_key('frames'):
            return self._make_clips(np.zeros((1, 1024, 1024, 3), np.uint8), places).zero_()

    def _choose(self, length: int, rate: float) -> np.ndarray:
        """The frame numbers of each clip, ``[clips, T]``."""
        settings, views = (length, rate, self._frames, self._stride), self._views or Views()
        if self.training:
            clips = training_clip(*settings)[None]
        else:
            clips = evaluation_clips(*settings, views.starts, views.clips, views.interleave)
        if self._shuffle_frames:
            clips = np.stack([clip[torch.randperm(len(clip)).numpy()] for clip in clips])
        return clips

    def _make_clips(self, frames: np.ndarray, places: np.ndarray) -> Tensor:
        if not self._views:
            check_size('its clip would have', frames.shape[1], frames.shape[2], self._frames)
            in_order = np.array_equal(places[0], np.arange(len(frames)))
            return self.pipeline(frames if in_order else frames[places[0]])
        # Each distinct frame is transformed once, however many views show it.
        crops, starts = self._views.cut(self.pipeline(frames)), places.reshape(self._views.starts, -1)
        height, width = crops[0].shape[-2:]
        check_size('its views would have', height, width, len(crops) * places.size)
        pixels = torch.stack([crop[place] for start in starts.tolist() for crop in crops for place in start])
        return pixels.unflatten(0, (-1, self._frames))

    def _check_views(self, views: Views) -> None:
        if self.training:
            raise ConfigError('views', 'is for evaluation only. Set it to None.')
        count = views.starts * views.crops * views.clips
        if count * self._frames > MAX_SAMPLE_FRAMES:
            raise ConfigError(
                'views',
                f'{count:,} views of {self._frames} frames pass the limit of {MAX_SAMPLE_FRAMES:,} in all.',
            )
        if views.clips > self._stride:
            raise ConfigError('views.clips', f'found {views.clips}, expected at most stride={self._stride}.')
        if views.clips == 1 and not views.interleave:
            raise ConfigError('views.interleave', 'has no effect with clips=1.')
        if views.crops > 1:
            height, width = self.pipeline.transform(np.zeros((1, 1024, 2048, 3), np.uint8)).shape[1:3]
            if height == width:
                raise ConfigError(
                    'views.crops',
                    'would all be the same, since the transforms give squares. End them with a Resize of the '
                    'short side.',
                )


@DATASETS.register_module()
class LabelledVideos(Videos, LabelledMedia):
    """Video files with classes. ``Videos`` and ``LabelledMedia`` describe the remaining arguments.

    Args:
        files: A folder per class, a list or a CSV, or an ``annotation.json`` as Uni-Perceiver has it.
        subset: For an ``annotation.json``, the subset to read, such as ``'training'`` or ``'validation'``.
        extension: For an ``annotation.json``, what to append to its names, such as ``'.mp4'``.
    """

    def __init__(
        self, files: str | Path | None, *, subset: str | None = None, extension: str = '', **options: Any
    ) -> None:
        is_annotation = files is not None and Path(files).suffix.lower() == '.json'
        if is_annotation and subset is None:
            raise ConfigError('subset', f"is required with {files}; usually 'training' or 'validation'.")
        if files is not None and not is_annotation and (subset is not None or extension):
            key = 'extension' if subset is None else 'subset'
            raise ConfigError(key, f'has no effect, since {files} is not an annotation.json.')
        self._subset, self._extension = subset, extension
        super().__init__(files=files, **options)

    def _find_files(
        self, files: str | Path, root: str | Path | None, class_names: Sequence[str] | None, labelled: bool
    ) -> LabelledFiles:
        if self._subset is None:
            return super()._find_files(files, root, class_names, labelled)
        path = storage.expand(files)
        folder = storage.parent(path) if root is None else storage.expand(root)
        return read_annotation(path, self._subset, self._extension, folder, class_names, labelled)
