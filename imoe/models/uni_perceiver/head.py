"""Logits as scaled cosines between an input and its candidates."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_LOG_SCALE = math.log(100)


class SimilarityHead(nn.Module):
    """One norm and one projection for inputs and candidates alike, and a learned temperature per name."""

    def __init__(self, hidden_size: int, names: Iterable[str], temperature: float, learn: bool) -> None:
        super().__init__()
        self.temperature = temperature
        self.norm = nn.LayerNorm(hidden_size)
        self.projection = nn.Linear(hidden_size, hidden_size)
        self.log_scales = nn.ParameterDict([(name, nn.Parameter(torch.empty(()), learn)) for name in names])

    def reset_parameters(self) -> None:
        for log_scale in self.log_scales.values():
            nn.init.constant_(log_scale, -math.log(self.temperature))

    def forward(self, hidden: Tensor) -> Tensor:
        """The features of ``[..., hidden_size]`` states, not yet of unit length."""
        return self.projection(self.norm(hidden))

    def logits(self, inputs: Tensor, targets: Tensor, temperature: str) -> Tensor:
        """``[inputs, targets]`` in fp32, from the features of both."""
        scale = self.log_scales[temperature].clamp(max=MAX_LOG_SCALE).exp()
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        with torch.autocast(inputs.device.type, enabled=False):  # The scale would magnify rounding.
            return scale * F.normalize(inputs.to(dtype), dim=-1) @ F.normalize(targets.to(dtype), dim=-1).T

    @torch.no_grad()
    def cap_scales(self) -> None:
        """Move each learned scale that has passed the cap back onto it, where it has a gradient again."""
        for log_scale in self.log_scales.values():
            if log_scale.requires_grad:
                log_scale.clamp_(max=MAX_LOG_SCALE)
