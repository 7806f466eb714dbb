"""Rotary position embedding (Su et al., 2021), and the ways to stretch it to a longer context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from imoe.arguments import PositiveFactor, PositiveInt, check_value, construct, join_keys
from imoe.errors import ConfigError
from imoe.ops.backends import fits_cpu_kernels


@dataclass(frozen=True)
class RopeScaling:
    """Position interpolation (Chen et al., 2023): every frequency is divided by ``factor``."""

    factor: PositiveFactor

    @property
    def amplitude(self) -> float:
        """A factor on the cosines and sines."""
        return 1.0

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        return frequencies / self.factor


@dataclass(frozen=True)
class Llama3Scaling(RopeScaling):
    """Llama 3.1's form: only the pairs that turn few times over the original context are slowed."""

    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFactor = 1.0
    high_freq_factor: PositiveFactor = 4.0

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            problem = f'found {self.high_freq_factor}, expected more than {self.low_freq_factor}.'
            raise ConfigError('high_freq_factor', problem)

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / math.tau)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))


@dataclass(frozen=True)
class YarnScaling(RopeScaling):
    """YaRN (Peng et al., 2023): a ramp between the pairs that turn ``beta_fast`` and ``beta_slow`` times."""

    original_max_position_embeddings: PositiveInt
    beta_fast: PositiveFactor = 32
    beta_slow: PositiveFactor = 1
    truncate: bool = True
    attention_factor: PositiveFactor | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (math.tau * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = (torch.arange(pairs, device=frequencies.device) - first) / (last - first or 0.001)
        return torch.lerp(frequencies, frequencies / self.factor, slowed.clamp(0, 1).to(frequencies.dtype))


SCALINGS: dict[str, type[RopeScaling]] = {'linear': RopeScaling, 'llama3': Llama3Scaling, 'yarn': YarnScaling}


def build_rope_scaling(settings: Mapping[str, Any], key: str = 'rope_scaling') -> RopeScaling:
    """From a dict as in transformers' configs: a ``rope_type``, and the fields of that type's class."""
    fields = dict(settings)
    rope_type = fields.pop('rope_type', None)
    check_value(rope_type, Literal[tuple(SCALINGS)], join_keys(key, 'rope_type'))
    return construct(SCALINGS[rope_type], fields, key)


RopeScalingSettings = Annotated[dict[str, Any], build_rope_scaling]


def rotary_angles(
    positions: Tensor, head_size: int, theta: float, scaling: RopeScaling | None = None
) -> tuple[Tensor, Tensor]:
    """The factors of rotary position embedding, to be shared by all layers of a pass.

    Entry ``j`` of a head turns together with entry ``j + head_size / 2``.

    Args:
        positions: ``[length]`` or ``[batch, length]``.
        head_size: An even number. Of a larger head, only the first ``head_size`` entries turn.
        theta: The base of the wavelengths.
        scaling: How the frequencies are stretched.

    Returns:
        Cosines and signed sines in fp32, each ``[..., length, 1, head_size]``.
    """
    exponents = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size
    frequencies = 1 / theta**exponents
    if scaling is not None:
        frequencies = scaling.stretch(frequencies, theta)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    if scaling is not None:
        cos, sin = cos * scaling.amplitude, sin * scaling.amplitude
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn ``[batch, length, heads, head_size]`` by what ``rotary_angles`` gave."""
    size = cos.shape[-1]
    if fits_cpu_kernels(x, cos, sin) and _has_usual_shapes(x, cos, sin):
        cos, sin = (factors if factors.ndim == 4 else factors[None] for factors in (cos, sin))
        # In decoding, an autograd function costs more than its arithmetic.
        return (_Rotate.apply if torch.is_grad_enabled() else torch.ops.imoe_cpu.rotate)(x, cos, sin)
    if size < x.shape[-1]:
        return torch.cat([rotate(x[..., :size], cos, sin), x[..., size:]], -1)
    return torch.addcmul(x * cos, x.roll(size // 2, -1), sin).to(x.dtype)


def _has_usual_shapes(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the factors are constants for each position of ``x``, as ``rotary_angles`` makes them."""
    if x.ndim != 4 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad:
        return False
    batch, length, _, head_size = x.shape
    size = min(cos.shape[-1], head_size) // 2 * 2
    return cos.shape in ((length, 1, size), (1, length, 1, size), (batch, length, 1, size))


class _Rotate(torch.autograd.Function):
    """One pass in C++, where PyTorch makes three forward and four backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return torch.ops.imoe_cpu.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(grad, cos, sin.roll(sin.shape[-1] // 2, -1)), None, None
