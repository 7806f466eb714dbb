// Causal self-attention in fp32, a head per thread. torch's CPU kernel skips future keys only 512 at a time,
// so on short rows it does twice the work. Here a block of queries sees just the keys up to its own end.
#pragma once

#include <c10/core/InferenceMode.h>

#include <cmath>

#include "cpu_matmul.h"

namespace imoe {

// q, the output and all gradients are [B, L, H, D]. k and v may have fewer heads.
class CausalAttention {
 public:
  CausalAttention(const Tensor& q, const Tensor& k, const Tensor& v)
      : B(q.size(0)), L(q.size(1)), H(q.size(2)), D(q.size(3)), KV(k.size(2)), scale(1 / std::sqrt(D)),
        q(q, {B, L, H, D}), k(k, {B, L, KV, D}), v(v, {B, L, KV, D}) {
    TORCH_CHECK_VALUE(KV > 0 && H % KV == 0, H, " query heads cannot share ", KV, " key heads");
  }

  // The output, and the log-sum-exp of each query's scores, [B, H, L].
  std::tuple<Tensor, Tensor> forward() const {
    const Tensor out = allocate<float>({B, L, H, D}), log_sums = allocate<float>({B, H, L});
    for_each_block(false, [&](const Block& block) {
      for (int64_t i = 0; i < block.rows; ++i) {
        float* const row = block.scores + i * block.keys;
        const int64_t seen = block.first + i + 1;
        const float shift = largest(row, seen), total = exponentiate(row, row, shift, seen);
        set_scaled(row, row, 1 / total, seen);
        log_sums.data_ptr<float>()[block.head * L + block.first + i] = shift + std::log(total);
      }
      multiply(of_queries(out.data_ptr<float>(), block), matrix(block.scores, block.rows, block.keys),
               of_keys(v.data, KV, block));
    });
    return {out, log_sums};
  }

  // The gradients of q, k and v. Those of k and v are still to be summed over the heads that share them.
  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& given_grad, const Tensor& given_log_sums) const {
    const Input<float> grad(given_grad, {B, L, H, D}), log_sums(given_log_sums, {B, H, L});
    const Tensor grad_q = allocate<float>({B, L, H, D});
    const Tensor grad_k = allocate<float>({B, L, H, D}), grad_v = allocate<float>({B, L, H, D});
    for_each_block(true, [&](const Block& block) {
      const Matrix<float> grad_out = of_queries(grad.data, block);
      const Matrix<float> grad_scores = matrix(block.spare, block.rows, block.keys);
      multiply(grad_scores, grad_out, block.values);
      for (int64_t i = 0; i < block.rows; ++i) {
        float *const p = block.scores + i * block.keys, *const g = block.spare + i * block.keys;
        const int64_t seen = block.first + i + 1;
        const Vec log_sum(log_sums.data[block.head * L + block.first + i]);
        const Vec mean(sum_lanes(seen, [=](Lanes lanes) {
          const Vec probability = exp_of(lanes.load(p) - log_sum);
          lanes.store(p, probability);
          return probability * lanes.load(g);
        }));
        for_lanes(block.keys, [=](Lanes lanes) { lanes.store(g, lanes.load(p) * (lanes.load(g) - mean)); });
      }
      const bool accumulate = block.keys < L;  // The last block comes first, and sees all keys.
      const Matrix<float> queries = matrix(block.queries, block.rows, D);
      multiply(of_keys(grad_v.data_ptr<float>(), H, block), matrix(block.scores, block.rows, block.keys).t(),
               grad_out, accumulate);
      multiply(of_keys(grad_k.data_ptr<float>(), H, block), grad_scores.t(), queries, accumulate);
      multiply(queries, grad_scores, of_keys(k.data, KV, block));
      for (int64_t i = 0; i < block.rows; ++i) {
        set_scaled(grad_q.data_ptr<float>() + offset(block, i), block.queries + i * D, scale, D);
      }
    });
    return {grad_q, grad_k, grad_v};
  }

 private:
  static constexpr int64_t kQueries = 64;

  struct Block {
    int64_t head;  // Counted over the batch.
    int64_t first, rows, keys;
    float* queries;        // [rows, D], scaled.
    float* scores;         // [rows, keys], with zeros for the future.
    float* spare;          // As large as `scores`.
    Matrix<float> values;  // [D, keys], if they were asked for.
  };

  template <class Body>
  void for_each_block(bool with_values, const Body& body) const {
    parallel(B * H, 1, [&](int64_t begin, int64_t end) {
      const c10::InferenceMode no_autograd;  // Other threads do not inherit the caller's mode.
      // An odd number of cache lines, so that the rows of a transposed head do not evict each other.
      const int64_t stride = ceil_div(L, 32) * 32 + 16;
      const Tensor scratch = at::empty({2 * D * stride + kQueries * (D + 2 * L)}, at::kFloat);
      float *const head_keys = scratch.data_ptr<float>(), *const head_values = head_keys + D * stride;
      float *const queries = head_values + D * stride, *const scores = queries + kQueries * D;
      for (int64_t head = begin; head < end; ++head) {
        if (head == begin || head % (H / KV) == 0) {  // Transposed once, and not by each block's matmul.
          const Block whole{.head = head, .keys = L};
          transpose(head_keys, stride, of_keys(k.data, KV, whole));
          if (with_values) transpose(head_values, stride, of_keys(v.data, KV, whole));
        }
        for (int64_t first = (ceil_div(L, kQueries) - 1) * kQueries; first >= 0; first -= kQueries) {
          const int64_t rows = std::min(kQueries, L - first), keys = first + rows;
          const Matrix<float> values = matrix(head_values, D, keys, stride);
          const Block block{head, first, rows, keys, queries, scores, scores + kQueries * L, values};
          for (int64_t i = 0; i < rows; ++i) set_scaled(queries + i * D, q.data + offset(block, i), scale, D);
          multiply(matrix(scores, rows, keys), matrix(queries, rows, D), matrix(head_keys, D, keys, stride));
          for (int64_t i = 0; i < rows; ++i) {
            std::fill(scores + i * keys + first + i + 1, scores + (i + 1) * keys, 0.f);
          }
          body(block);
        }
      }
    });
  }

  // Where the block's query `i` lies in a [B, L, H, D] tensor.
  int64_t offset(const Block& block, int64_t i) const {
    return ((block.head / H * L + block.first + i) * H + block.head % H) * D;
  }
  Matrix<float> of_queries(const float* data, const Block& block) const {
    return matrix(data + offset(block, 0), block.rows, D, H * D);
  }
  Matrix<float> of_keys(const float* data, int64_t heads, const Block& block) const {
    const int64_t head = block.head % H / (H / heads);
    return matrix(data + (block.head / H * L * heads + head) * D, block.keys, D, heads * D);
  }

  const int64_t B, L, H, D, KV;
  const float scale;
  const Input<float> q, k, v;
};

}  // namespace imoe
