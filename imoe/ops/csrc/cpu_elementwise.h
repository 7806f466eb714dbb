// RMSNorm and rotary position embedding in fp32, each in one pass where PyTorch makes several.
// layers/norm.py and layers/rotary.py have the same arithmetic in PyTorch.
#pragma once

#include <ATen/ops/sum.h>

#include <cmath>

#include "cpu_rows.h"

namespace imoe {

// Over the rows of x. Returns the result, and the factor of each row.
inline std::tuple<Tensor, Tensor> rms_norm(const Tensor& given_x, const Tensor& given_weight, double eps) {
  std::vector<int64_t> shape = given_x.sizes().vec();
  const int64_t width = given_x.size(-1);
  const Input<float> x(given_x, shape), weight(given_weight, {width});
  const Tensor out = allocate<float>(shape);
  shape.back() = 1;
  const Tensor scales = allocate<float>(shape);
  float *const rows = out.data_ptr<float>(), *const scale = scales.data_ptr<float>();
  for_each_row(scales.numel(), width, [&](int64_t i) {
    const float* const row = x.data + i * width;
    scale[i] = 1 / std::sqrt(dot(row, row, width) / width + static_cast<float>(eps));
    for_lanes(width, [=, factor = Vec(scale[i]), weight = weight.data](Lanes lanes) {
      lanes.store(rows + i * width, lanes.load(row) * factor * lanes.load(weight));
    });
  });
  return {out, scales};
}

// The gradients of x and of the weight.
inline std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& given_grad, const Tensor& given_x,
                                                    const Tensor& given_weight, const Tensor& given_scales) {
  // The weight's is summed by blocks of so many rows, so it does not depend on the number of threads.
  constexpr int64_t kRows = 32;
  std::vector<int64_t> shape = given_x.sizes().vec();
  const int64_t width = given_x.size(-1), rows = given_scales.numel();
  const Input<float> grad(given_grad, shape), x(given_x, shape), weight(given_weight, {width});
  const Tensor grad_x = allocate<float>(shape), sums = at::zeros({ceil_div(rows, kRows), width}, at::kFloat);
  shape.back() = 1;
  const Input<float> scales(given_scales, shape);
  for_each_row(sums.size(0), kRows * width, [&](int64_t block) {
    float *const sum = sums.data_ptr<float>() + block * width, *const out = grad_x.data_ptr<float>();
    for (int64_t i = block * kRows; i < std::min((block + 1) * kRows, rows); ++i) {
      const float *const row = x.data + i * width, *const g = grad.data + i * width, *const w = weight.data;
      const Vec scale(scales.data[i]);
      const float radial = sum_lanes(width, [=](Lanes lanes) {
        const Vec of_weight = lanes.load(g) * (lanes.load(row) * scale);
        lanes.store(sum, lanes.load(sum) + of_weight);
        return of_weight * lanes.load(w);
      });
      for_lanes(width, [=, mean = Vec(radial / width)](Lanes lanes) {
        const Vec normed = lanes.load(row) * scale;
        lanes.store(out + i * width, scale * (lanes.load(g) * lanes.load(w) - normed * mean));
      });
    }
  });
  return {grad_x, at::sum(sums, 0)};
}

// x is [B, L, H, D]. cos and sin are [B or 1, L, 1, size], and entries beyond `size` stay as they are.
inline Tensor rotate(const Tensor& given_x, const Tensor& given_cos, const Tensor& given_sin) {
  const int64_t B = given_x.size(0), L = given_x.size(1), H = given_x.size(2), D = given_x.size(3);
  const int64_t sets = given_cos.size(0) == 1 ? 1 : B, half = std::min(given_cos.size(-1), D) / 2;
  const Input<float> x(given_x, {B, L, H, D});
  const Input<float> cosines(given_cos, {sets, L, 1, 2 * half}), sines(given_sin, {sets, L, 1, 2 * half});
  const Tensor out = allocate<float>({B, L, H, D});
  float* const heads = out.data_ptr<float>();
  for_each_row(B * L, H * D, [&](int64_t token) {
    const int64_t angles = token % (sets * L) * 2 * half;
    const float *const cos = cosines.data + angles, *const sin = sines.data + angles;
    for (int64_t head = token * H; head < (token + 1) * H; ++head) {
      const float* const from = x.data + head * D;
      float* const to = heads + head * D;
      for_lanes(half, [=](Lanes lanes) {
        const Vec first = lanes.load(from), second = lanes.load(from + half);
        lanes.store(to, first * lanes.load(cos) + second * lanes.load(sin));
        lanes.store(to + half, second * lanes.load(cos + half) + first * lanes.load(sin + half));
      });
      std::copy(from + 2 * half, from + D, to + 2 * half);
    }
  });
  return out;
}

}  // namespace imoe
