"""A small set of real video files that needs no download."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from imoe import storage
from imoe.arguments import NonNegativeInt
from imoe.data.fraction import KeptFraction
from imoe.data.video.reader import Backend
from imoe.data.video.videos import LabelledVideos
from imoe.data.vision.labelled import MixupSection
from imoe.data.vision.pipeline import Transforms
from imoe.registry import DATASETS

FORMAT_VERSION = 1
FRAMES, SIZE = 8, 32
_PAIRS = {'train': 128, 'val': 32}
_CLASSES = {'circle': ('growing', 'shrinking'), 'square': ('falling', 'rising')}


@DATASETS.register_module()
class MovingShapes(LabelledVideos):
    """Growing and shrinking circles, and falling and rising squares: 8 frames of 32 x 32 pixels.

    Each clip is in the set both forwards and backwards, so only the order of the frames tells the two classes
    of a shape apart. The files are written to the cache folder on first use. ``LabelledVideos`` describes the
    other arguments.

    Args:
        split: ``'train'`` has 128 clips of each class, and ``'val'`` 32 others.
    """

    _source_key = 'split'

    def __init__(
        self,
        split: Literal['train', 'val'] | None,
        *,
        shuffle_frames: bool = False,
        backend: Backend = 'pyav',
        labelled: bool = True,
        transforms: Transforms = ({'type': 'Resize', 'size': (SIZE, SIZE)},),
        mixup: MixupSection | None = None,
        fraction: KeptFraction = 1,
        fraction_seed: NonNegativeInt = 0,
        training: bool = False,
    ) -> None:
        folder = None
        if split is not None:
            folder = storage.cache_dir('video') / f'moving-shapes-v{FORMAT_VERSION}' / split
            storage.make_once(folder, lambda partial: _write(partial, split))
        clips = dict[str, Any](frames=FRAMES, stride=1, shuffle_frames=shuffle_frames, backend=backend)
        options = dict[str, Any](transforms=transforms, mixup=mixup, training=training, **clips)
        super().__init__(folder, labelled=labelled, fraction=fraction, fraction_seed=fraction_seed, **options)


def _draw(shape: str, random: np.random.Generator) -> np.ndarray:
    """A growing circle or a falling square, uint8 ``[FRAMES, SIZE, SIZE, 3]``."""
    time = np.linspace(0, 1, FRAMES)[:, None, None]
    y, x = np.mgrid[:SIZE, :SIZE] + 0.5
    if shape == 'circle':
        radius = np.interp(time, (0, 1), random.uniform((2, 10), (4, 13)))
        depth = radius - np.hypot(x - random.uniform(12, 20), y - random.uniform(12, 20))
    else:
        height = np.interp(time, (0, 1), random.uniform((4, 23), (9, 28)))
        depth = random.uniform(4, 6) - np.maximum(abs(x - random.uniform(6, 26)), abs(y - height))
    cover = np.clip(depth + 0.5, 0, 1)[..., None]
    return (cover * random.uniform(150, 255, 3) + (1 - cover) * random.uniform(0, 50, 3)).astype(np.uint8)


def _encode(path: Path, frames: np.ndarray) -> None:
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('libx264', 30, options={'qp': '12', 'preset': 'ultrafast'})
        stream.width = stream.height = SIZE
        # Each frame is compressed alone, or the artefacts would give away the direction of time.
        stream.codec_context.gop_size = stream.codec_context.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format='rgb24')))
        container.mux(stream.encode())


def _write(folder: Path, split: str) -> None:
    random = np.random.default_rng(list(_PAIRS).index(split))
    for shape, (forwards, backwards) in _CLASSES.items():
        for number in range(_PAIRS[split]):
            frames = _draw(shape, random)
            _encode(folder / f'{forwards} {shape}' / f'{number:03}.mp4', frames)
            _encode(folder / f'{backwards} {shape}' / f'{number:03}.mp4', frames[::-1])
