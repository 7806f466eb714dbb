// What the CPU and CUDA kernels share: operand checks, dtype dispatch and the counting sort.
// permute.py explains assignments, rows and slots.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>

namespace imoe {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Every index read from a tensor passes this test before use. The -1 of a dropped assignment fails it.
C10_HOST_DEVICE inline bool within(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

C10_HOST_DEVICE inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A contiguous operand of a checked shape, alive for as long as a kernel uses its pointer.
// `data` is null for an optional operand that was not given.
template <class T>
struct Input {
  Input(const MaybeTensor& given, at::IntArrayRef shape) {
    if (!given) return;
    TORCH_CHECK_VALUE(given->sizes() == shape, "expected shape ", shape, ", not ", given->sizes());
    tensor = given->contiguous();
    data = tensor.const_data_ptr<T>();
  }

  Tensor tensor;
  const T* data = nullptr;
};

// Calls `body` with a value of the tensor's element type.
template <class Body>
auto with_type(const Tensor& tensor, const Body& body) {
  if (tensor.scalar_type() == at::kBFloat16) return body(at::BFloat16{});
  if (tensor.scalar_type() == at::kHalf) return body(at::Half{});
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kFloat, "no kernel for ", tensor.scalar_type());
  return body(float{});
}

// A stable counting sort by expert. The assignments are cut into chunks, which threads take on their own:
//   1. `count` fills a [bucket, chunk] table. Bucket E is for the dropped assignments.
//   2. A running sum turns each count into the end of that chunk's rows in that bucket.
//   3. `place` walks its chunk backwards and hands out rows from those ends.
// No two threads share a cell, so the sort needs no atomics.
struct Sort {
  const int64_t* ids;
  const bool* keep;
  int64_t size, experts, chunk_size, chunks;
  int64_t *table, *offsets, *assignments, *slots;

  C10_HOST_DEVICE bool kept(int64_t i) const { return keep == nullptr || keep[i]; }
  C10_HOST_DEVICE bool stray(int64_t i) const { return kept(i) && !within(ids[i], experts); }
  C10_HOST_DEVICE int64_t bucket(int64_t i) const { return kept(i) && !stray(i) ? ids[i] : experts; }
  C10_HOST_DEVICE int64_t end(int64_t chunk) const {
    return chunk + 1 < chunks ? (chunk + 1) * chunk_size : size;
  }

  // Returns false if the chunk has an expert index out of range, which is sorted as if dropped.
  C10_HOST_DEVICE bool count(int64_t chunk) const {
    bool valid = true;
    for (int64_t i = chunk * chunk_size; i < end(chunk); ++i) {
      valid = valid && !stray(i);
      ++table[bucket(i) * chunks + chunk];
    }
    return valid;
  }

  C10_HOST_DEVICE void place(int64_t chunk) const {
    for (int64_t i = end(chunk) - 1; i >= chunk * chunk_size; --i) {
      const int64_t expert = bucket(i), row = --table[expert * chunks + chunk];
      assignments[row] = expert < experts ? i : -1;
      slots[i] = expert < experts ? row : -1;
    }
    // The cells of the first chunk have now come down to where each bucket starts.
    if (chunk == 0) {
      for (int64_t expert = 0; expert <= experts; ++expert) offsets[expert] = table[expert * chunks];
    }
  }
};

// The offsets, assignments and slots of a Grouping. `count` and `place` run that step on every chunk.
template <class Count, class Place>
std::tuple<Tensor, Tensor, Tensor> sort_by_expert(const Tensor& expert_ids, int64_t experts,
                                                  const MaybeTensor& keep, const Count& count,
                                                  const Place& place) {
  const Input<int64_t> ids(expert_ids, expert_ids.sizes());
  const Input<bool> kept(keep, expert_ids.sizes());
  // Chunks of at least E assignments keep the table about as small as the input.
  const int64_t size = expert_ids.numel(), chunk_size = std::max<int64_t>(experts, 32);
  const int64_t chunks = std::max<int64_t>(ceil_div(size, chunk_size), 1);
  const auto options = expert_ids.options();
  Tensor table = at::zeros({(experts + 1) * chunks}, options), offsets = at::empty({experts + 1}, options);
  Tensor assignments = at::empty({size}, options), slots = at::empty(expert_ids.sizes(), options);
  const Sort sort{ids.data,
                  kept.data,
                  size,
                  experts,
                  chunk_size,
                  chunks,
                  table.data_ptr<int64_t>(),
                  offsets.data_ptr<int64_t>(),
                  assignments.data_ptr<int64_t>(),
                  slots.data_ptr<int64_t>()};
  count(sort);
  table.cumsum_(0);
  place(sort);
  return {offsets, assignments, slots};
}

}  // namespace imoe
