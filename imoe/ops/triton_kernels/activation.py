"""The experts' activations and their derivatives, as in ``csrc/activation.h``."""

import triton
import triton.language as tl


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For SwiGLU this is the gate's SiLU. The compiler drops a slope that is not used."""
    if ACTIVATION == 'swiglu':
        factor = tl.sigmoid(x)
        slope = factor * (1 + x * (1 - factor))
    elif ACTIVATION == 'gelu':
        factor = 0.5 * (1 + tl.erf(x * 0.70710678))
        slope = factor + x * 0.39894228 * tl.exp(-0.5 * x * x)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        cubic = 0.044715 * x * x
        factor = tl.sigmoid(1.59576912 * x * (1 + cubic))
        slope = factor + x * factor * (1 - factor) * 1.59576912 * (1 + 3 * cubic)
    return x * factor, slope
