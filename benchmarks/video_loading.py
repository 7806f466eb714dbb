"""Loading clips with each backend, beside plain decord with the same frames and the same transforms.

python -m benchmarks.video_loading [VIDEO ...] [--rounds N]

Everything runs on one core, the decoder process included, since a loader has a worker for each core. Without
a video, it writes ten seconds of H.264 at 340 x 256, as Kinetics is usually stored.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import decord
import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import time_interleaved
from benchmarks.report import Row, duration, figure, options, show
from imoe.data import LabelledVideos
from imoe.seeding import seed_all

BILINEAR = {'interpolation': 'bilinear', 'antialias': False}
CASES: dict[str, dict[str, Any]] = {
    'training clip': {
        'training': True,
        'transforms': [
            {'type': 'RandomResize', 'sizes': (256, 320), **BILINEAR},
            {'type': 'RandomFlip'},
            {'type': 'RandomCrop', 'size': 224},
        ],
    },
    '12 views': {
        'views': {'crops': 3, 'clips': 4},
        'transforms': [{'type': 'Resize', 'size': 224, **BILINEAR}],
    },
}


def write_video(path: Path) -> Path:
    """A pan over a smooth texture, with some noise, at x264's default settings."""
    random = np.random.default_rng(0)
    coarse = av.VideoFrame.from_ndarray(random.integers(20, 230, (40, 80, 3), np.uint8), format='rgb24')
    scene = coarse.to_ndarray(width=640, height=320)
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('libx264', 30)
        stream.width, stream.height = 340, 256
        for number in range(300):
            pixels = scene[number // 5 :, number:][:256, :340] + random.integers(12, size=(256, 340, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8), format='rgb24')))
        container.mux(stream.encode())
    return path


def with_plain_decord(dataset: LabelledVideos, path: Path) -> Tensor:
    reader = decord.VideoReader(str(path), num_threads=1)
    chosen = dataset._choose(len(reader), reader.get_avg_fps())
    numbers = np.unique(chosen)
    return dataset._make_clips(reader.get_batch(numbers).asnumpy(), np.searchsorted(numbers, chosen))


def load_all(load: Callable[[Path], Tensor], paths: list[Path]) -> list[Tensor]:
    seed_all(0)
    return [load(path) for path in paths]


def measure(case: str, paths: list[Path], rounds: int) -> Iterator[Row]:
    pyav, through_decord = (LabelledVideos(None, backend=name, **CASES[case]) for name in ('pyav', 'decord'))
    loads: dict[str, Callable[[Path], Tensor]] = {
        'plain': functools.partial(with_plain_decord, pyav),
        'pyav': pyav.prepare,
        'decord': through_decord.prepare,
    }
    runs = {name: functools.partial(load_all, load, paths) for name, load in loads.items()}
    same = all(
        torch.equal(a, b) and torch.equal(a, c)
        for a, b, c in zip(*(run() for run in runs.values()), strict=True)
    )
    seconds = time_interleaved(runs, rounds)
    plain = f'plain decord {duration(seconds["plain"] / len(paths))}'
    for name in ('pyav', 'decord'):
        title = f'{case}, {name}, speed{"" if same else " (the pixels differ)"}'
        ours = duration(seconds[name] / len(paths))
        yield figure(title, ours, plain, ratio=seconds['plain'] / seconds[name], at_least=1)


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=15, cuda=False)
    parser.add_argument('videos', type=Path, nargs='*')
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    torch.set_num_threads(1)
    if hasattr(os, 'sched_setaffinity'):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        paths = args.videos or [write_video(Path(folder, 'pan.mp4'))]
        for case in CASES:
            yield from measure(case, paths, args.rounds)


if __name__ == '__main__':
    show(parser(), figures)
