// The activations and their derivatives, written once: V is float on CUDA and a vector of floats on the CPU.
#pragma once

#include <cmath>
#include <string>

#include "common.h"

namespace imoe {

template <class V>
V exp_of(V x) {
  return x.exp();
}
template <class V>
V erf_of(V x) {
  return x.erf();
}
C10_HOST_DEVICE inline float exp_of(float x) { return ::expf(x); }
C10_HOST_DEVICE inline float erf_of(float x) { return ::erff(x); }

enum class Activation { swiglu, gelu, gelu_tanh };

inline Activation parse_activation(const std::string& name) {
  if (name == "swiglu") return Activation::swiglu;
  if (name == "gelu") return Activation::gelu;
  TORCH_CHECK_VALUE(name == "gelu_tanh", "unknown activation ", name);
  return Activation::gelu_tanh;
}

// G: SwiGLU has a gate and then a linear branch, which multiplies the result of `curve`.
C10_HOST_DEVICE inline int64_t projections(Activation activation) {
  return activation == Activation::swiglu ? 2 : 1;
}

template <class V>
struct Curve {
  V value, slope;
};

template <class V>
C10_HOST_DEVICE C10_ALWAYS_INLINE V sigmoid(V x) {
  return V(1.f) / (V(1.f) + exp_of(V(0.f) - x));
}

template <class V>
C10_HOST_DEVICE C10_ALWAYS_INLINE Curve<V> curve(Activation activation, V x) {
  const V one(1.f);
  if (activation == Activation::swiglu) {
    const V s = sigmoid(x);
    return {x * s, s * (one + x * (one - s))};
  }
  if (activation == Activation::gelu) {
    const V cdf = V(0.5f) * (one + erf_of(x * V(0.70710678f)));
    return {x * cdf, cdf + x * V(0.39894228f) * exp_of(V(-0.5f) * x * x)};
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  const V scale(2 * 0.79788456f), cubic = V(0.044715f) * x * x;
  const V s = sigmoid(scale * x * (one + cubic));
  return {x * s, s + x * s * (one - s) * scale * (one + V(3.f) * cubic)};
}

template <class V>
struct Derivatives {
  V hidden, grad_gate, grad_linear, grad_weight;
};

// Backward of hidden = weight * curve(gate) * linear. Without a linear branch, `linear` is one.
template <class V>
C10_HOST_DEVICE C10_ALWAYS_INLINE Derivatives<V> differentiate(Activation activation, V gate, V linear,
                                                               V weight, V grad) {
  const Curve<V> at = curve(activation, gate);
  const V plain = at.value * linear, weighted = grad * weight;
  return {plain * weight, weighted * linear * at.slope, weighted * at.value, plain * grad};
}

}  // namespace imoe
