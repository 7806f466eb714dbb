"""From text and images to tokens of one width."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from imoe.errors import UserError
from imoe.layers import PatchEmbedding
from imoe.layers.conversion import Conversion, Shapes
from imoe.layers.patches import resize_positions, sincos_positions
from imoe.protocols import ignores_weights
from imoe.tensors import upload


def pad(rows: Sequence[Sequence[int]], device: torch.device | str) -> tuple[Tensor, Tensor]:
    """``[rows, longest]`` ids, and a mask that is False for the zeros that fill them up."""
    longest = max(map(len, rows))
    ids = torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], device='cpu')
    lengths = torch.tensor([len(row) for row in rows], device='cpu')
    real = torch.arange(longest, device='cpu') < lengths[:, None]
    return upload(ids, torch.device(device)), upload(real, torch.device(device))


class Embedding(nn.Module):
    """Words with their positions, and patches with one position in space and one in time.

    ``UniPerceiver`` describes the arguments. The last word of the vocabulary leads every sequence.
    """

    def __init__(
        self,
        vocab_size: int,
        max_text_length: int,
        patches: PatchEmbedding,
        max_frames: int,
        *,
        position_scale: float,
        learn_spatial_positions: bool,
        interpolate_positions: bool | None,
        random_time_offset: bool,
        visual_type: bool,
        share_norm: bool,
        token_bias: bool = False,
    ) -> None:
        super().__init__()
        width = patches.out_channels
        self.position_scale = position_scale
        self.random_time_offset = random_time_offset
        if interpolate_positions is None:
            # A fixed table that position_scale has laid over the old grid is more exact than interpolation.
            interpolate_positions = position_scale == 1 or learn_spatial_positions
        self._keeps_own_table = not interpolate_positions
        self.words = nn.Embedding(vocab_size, width)
        self.text_positions = nn.Parameter(torch.empty(max_text_length, width))
        self.text_type = nn.Parameter(torch.empty(width))
        self.norm = nn.LayerNorm(width)
        self.patches = patches
        self.spatial_positions = nn.Parameter(torch.empty(patches.grid**2, width), learn_spatial_positions)
        self.temporal_positions = nn.Parameter(torch.empty(max_frames, width))
        self.visual_type = nn.Parameter(torch.empty(width)) if visual_type else None
        self.visual_norm = None if share_norm else nn.LayerNorm(width)
        self.prompt_bias = nn.Parameter(torch.empty(width)) if token_bias else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for table in (self.text_positions, self.text_type, self.temporal_positions, self.visual_type):
            if table is not None:
                table.normal_(std=0.02)
        self.spatial_positions.copy_(self._computed_table())
        if self.prompt_bias is not None:
            self.prompt_bias.zero_()

    def lead(self) -> Tensor:
        """``[hidden_size]``, the first token of every sequence. It has neither a position nor a type."""
        last = torch.full((1,), self.words.num_embeddings - 1, device=self.text_type.device)
        return self.norm(self._look_up(last))[0]

    def text(self, ids: Tensor, start: int = 0) -> Tensor:
        """From ``[batch, length]`` ids, the first at position ``start``, to their tokens."""
        positions = self.text_positions[start : start + ids.shape[1]]
        return self.norm(self._look_up(ids) + positions + self.text_type)

    def visual(self, pixels: Tensor) -> Tensor:
        """The tokens of images ``[batch, 3, H, W]``, or of clips ``[batch, frames, 3, H, W]`` by frame."""
        if pixels.ndim not in (4, 5):
            problem = 'expected a batch of images or clips, one view of each'
            raise UserError(f'pixels has shape {list(pixels.shape)}, {problem}.')
        patches = self.patches(pixels[:, None] if pixels.ndim == 4 else pixels).to(self.text_type.dtype)
        frames, room = patches.shape[1], len(self.temporal_positions)
        if frames > room:
            raise UserError(f'The data gives clips of {frames} frames, but model.max_frames is {room}.')
        shift = self.training and self.random_time_offset
        start = int(torch.randint(room - frames + 1, (), device='cpu')) if shift else 0
        x = patches + self.temporal_positions[start : start + frames, None] + self.spatial_positions
        x = x if self.visual_type is None else x + self.visual_type
        return (self.visual_norm or self.norm)(x.flatten(1, 2))

    @ignores_weights
    def conversions(self, offered: Shapes) -> dict[str, Conversion]:
        """Position tables for another number of frames or patches are interpolated."""
        frames, width = self.temporal_positions.shape
        grid = self.patches.grid
        found = {}

        def other_length(name: str, own: int) -> int:
            shape = offered(name) or ()
            return shape[0] if shape[1:] == (width,) and shape[0] != own else 0

        name = 'temporal_positions'
        if other_length(name, frames):
            found[name] = Conversion([name], lambda table: resize_positions(table, frames, 1), 'resized')
        name = 'spatial_positions'
        length = other_length(name, grid**2)
        if length and math.isqrt(length) ** 2 == length:
            found[name] = Conversion([name], lambda table: resize_positions(table, grid, 2), 'resized')
            if self._keeps_own_table:
                found[name] = Conversion([name], lambda _: self._computed_table(), 'recomputed')
        return found

    def _look_up(self, ids: Tensor) -> Tensor:
        if self.prompt_bias is None:
            return self.words(ids)
        return self.words(ids) + (ids == self.words.num_embeddings - 1)[..., None] * self.prompt_bias

    def _computed_table(self) -> Tensor:
        return sincos_positions(self.patches.grid, self.patches.out_channels, self.position_scale)
