// The router's scores, top-k and statistics in one pass over the logits, and their backward pass.
// reference.py has the same arithmetic in PyTorch.
#pragma once

#include <ATen/ops/sum.h>

#include <cmath>
#include <limits>
#include <vector>

#include "cpu_rows.h"

namespace imoe {

// Statistics are summed by blocks of this many tokens, so they do not depend on the number of threads.
constexpr int64_t kTokensPerBlock = 128;

// What `scores` are divided by to sum to 1. Sigmoids can all round to zero.
inline float total_of(const float* scores, int64_t size) {
  return sum_lanes(size, [=](Lanes lanes) { return lanes.load(scores); }) + 1e-20f;
}

// Writes one token's scores, and returns what divides them into probabilities.
inline float score_experts(const float* logits, bool use_sigmoid, float* scores, int64_t experts) {
  if (use_sigmoid) {
    for_lanes(experts, [=](Lanes lanes) { lanes.store(scores, sigmoid(lanes.load(logits))); });
    return total_of(scores, experts);
  }
  const float total = exponentiate(scores, logits, largest(logits, experts), experts);
  set_scaled(scores, scores, 1.f / total, experts);
  return 1.f;
}

// The best `top_k` by score plus bias, by insertion. Of equals the lower index wins, and NaN beats numbers.
inline void choose(const float* scores, const float* bias, int64_t experts, int64_t top_k, int64_t* ids,
                   float* merits) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    float merit = bias ? scores[expert] + bias[expert] : scores[expert];
    if (std::isnan(merit)) merit = std::numeric_limits<float>::infinity();
    if (expert >= top_k && merit <= merits[top_k - 1]) continue;
    int64_t place = std::min(expert, top_k - 1);
    for (; place > 0 && merits[place - 1] < merit; --place) {
      merits[place] = merits[place - 1];
      ids[place] = ids[place - 1];
    }
    merits[place] = merit;
    ids[place] = expert;
  }
}

inline float entropy_of(const float* probabilities, int64_t experts) {
  return -sum_lanes(experts, [=](Lanes lanes) {
    const Vec p = lanes.load(probabilities);
    return p * at::vec::clamp_min(p, Vec(1e-30f)).log();
  });
}

inline std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> route(
    const Tensor& given_logits, const MaybeTensor& given_real, const MaybeTensor& given_bias, int64_t top_k,
    bool use_sigmoid, bool normalize, double scale) {
  const int64_t B = given_logits.size(0), L = given_logits.size(1), E = given_logits.size(2);
  TORCH_CHECK_VALUE(within(top_k - 1, E), "cannot choose ", top_k, " of ", E, " experts");
  const Input<float> logits(given_logits, {B, L, E}), bias(given_bias, {E});
  const Input<bool> real(given_real, {B, L});
  const int64_t blocks = ceil_div(L, kTokensPerBlock);
  const Tensor ids = allocate<int64_t>({B, L, top_k}), probabilities = allocate<float>({B, L, E});
  const Tensor scores = allocate<float>({B, L, top_k}), weights = allocate<float>({B, L, top_k});
  const Tensor counts = at::zeros({B, blocks, E}, at::kLong), sums = at::zeros({B, blocks, E}, at::kFloat);
  const Tensor entropy = at::zeros({B, blocks}, at::kFloat);

  for_each_row(B * blocks, 8 * std::min(L, kTokensPerBlock) * E, [&](int64_t block) {
    const int64_t sequence = block / blocks, first = sequence * L + block % blocks * kTokensPerBlock;
    const int64_t end = std::min(first + kTokensPerBlock, (sequence + 1) * L);
    int64_t* const count = counts.data_ptr<int64_t>() + block * E;
    for (int64_t token = first; token < end; ++token) {
      float* const all = probabilities.data_ptr<float>() + token * E;
      float* const score = scores.data_ptr<float>() + token * top_k;
      int64_t* const id = ids.data_ptr<int64_t>() + token * top_k;
      const float total = score_experts(logits.data + token * E, use_sigmoid, all, E);
      choose(all, bias.data, E, top_k, id, score);
      for (int64_t j = 0; j < top_k; ++j) score[j] = all[id[j]];
      const float divisor = normalize ? total_of(score, top_k) : 1.f;
      float* const weight = weights.data_ptr<float>() + token * top_k;
      for (int64_t j = 0; j < top_k; ++j) weight[j] = score[j] / divisor * static_cast<float>(scale);
      if (use_sigmoid) set_scaled(all, all, 1.f / total, E);

      if (real.data && !real.data[token]) continue;
      for (int64_t j = 0; j < top_k; ++j) ++count[id[j]];
      add_scaled(sums.data_ptr<float>() + block * E, all, 1.f, E);
      entropy.data_ptr<float>()[block] += entropy_of(all, E);
    }
  });
  return {ids, scores, weights, probabilities, at::sum(counts, 1), at::sum(sums, 1), at::sum(entropy, 1)};
}

// Turns the gradient of scores / total into that of the scores.
inline void sum_to_one_backward(float* grad, const float* scores, float total, int64_t size) {
  const Vec mean(dot(grad, scores, size) / total);
  for_lanes(size, [=](Lanes lanes) { lanes.store(grad, (lanes.load(grad) - mean) / Vec(total)); });
}

inline Tensor route_backward(const Tensor& given_logits, const MaybeTensor& given_real,
                             const Tensor& given_ids, const MaybeTensor& given_scores,
                             const MaybeTensor& given_weights, const MaybeTensor& given_probabilities,
                             const MaybeTensor& given_sums, bool use_sigmoid, bool normalize, double scale) {
  const int64_t B = given_logits.size(0), L = given_logits.size(1), E = given_logits.size(2);
  const int64_t top_k = given_ids.size(2);
  const Input<float> logits(given_logits, {B, L, E}), grad_probabilities(given_probabilities, {B, L, E});
  const Input<float> grad_scores(given_scores, {B, L, top_k}), grad_weights(given_weights, {B, L, top_k});
  const Input<float> grad_sums(given_sums, {B, E});
  const Input<bool> real(given_real, {B, L});
  const Input<int64_t> ids(given_ids, {B, L, top_k});
  TORCH_CHECK_INDEX(std::all_of(ids.data, ids.data + B * L * top_k, [=](int64_t i) { return within(i, E); }),
                    "an expert index is out of range for ", E, " experts");
  const Tensor grad_logits = allocate<float>({B, L, E});

  parallel(B * L, grain_of(8 * E), [&](int64_t begin, int64_t end) {
    std::vector<float> scores(E), chosen(top_k), grad_chosen(top_k);
    for (int64_t token = begin; token < end; ++token) {
      const float total = score_experts(logits.data + token * E, use_sigmoid, scores.data(), E);
      const int64_t* const id = ids.data + token * top_k;
      // `grad` is that of the probabilities, then that of all scores, and last that of the logits.
      float* const grad = grad_logits.data_ptr<float>() + token * E;
      std::fill_n(grad, E, 0.f);
      if (grad_probabilities.data) add_scaled(grad, grad_probabilities.data + token * E, 1.f, E);
      if (grad_sums.data && (!real.data || real.data[token])) {
        add_scaled(grad, grad_sums.data + token / L * E, 1.f, E);
      }
      if (use_sigmoid) sum_to_one_backward(grad, scores.data(), total, E);

      if (grad_scores.data) {
        for (int64_t j = 0; j < top_k; ++j) grad[id[j]] += grad_scores.data[token * top_k + j];
      }
      if (grad_weights.data) {
        set_scaled(grad_chosen.data(), grad_weights.data + token * top_k, scale, top_k);
        if (normalize) {
          for (int64_t j = 0; j < top_k; ++j) chosen[j] = scores[id[j]];
          sum_to_one_backward(grad_chosen.data(), chosen.data(), total_of(chosen.data(), top_k), top_k);
        }
        for (int64_t j = 0; j < top_k; ++j) grad[id[j]] += grad_chosen[j];
      }

      const Vec mean(use_sigmoid ? 0.f : dot(grad, scores.data(), E));
      for_lanes(E, [&](Lanes lanes) {
        const Vec s = lanes.load(scores.data()), g = lanes.load(grad);
        lanes.store(grad, use_sigmoid ? g * s * (Vec(1.f) - s) : s * (g - mean));
      });
    }
  });
  return grad_logits;
}

}  // namespace imoe
