"""Frame sampling, by the rules of Uni-Perceiver (Zhu et al., 2022).

A stride counts frames at 30 per second, so a clip spans the same time at any rate. A video that is shorter
than the clip starts again from its first frame.
"""

import numpy as np
import torch

TICKS_PER_SECOND = 30


def training_clip(length: int, rate: float, frames: int, stride: int) -> np.ndarray:
    """The frame indices ``[frames]`` of a clip that starts at a random place."""
    step = stride * rate / TICKS_PER_SECOND
    starts = max(1, length - int(step * (frames - 1) + 1))
    return (int(torch.randint(starts, ())) + (np.arange(frames) * step).astype(int)) % length


def evaluation_clips(
    length: int, rate: float, frames: int, stride: int, starts: int, clips: int, interleave: bool = True
) -> np.ndarray:
    """The frame indices ``[starts * clips, frames]`` of fixed clips.

    From each of ``starts`` evenly spread places, the first being frame 0, frames are taken ``clips`` times
    as densely as in training. They are dealt out to the clips in turn, or else cut into consecutive clips.
    """
    step = stride // clips * rate / TICKS_PER_SECOND
    room = max(1, length - int(step * frames * clips))
    first = np.linspace(0, room - 1, starts).astype(int)
    numbers = (first[:, None] + np.arange(frames * clips) * step).astype(int) % length
    if interleave:
        numbers = numbers.reshape(starts, frames, clips).swapaxes(1, 2)
    return numbers.reshape(starts * clips, frames)
