// Shares the experts out among threads, and sums their rows into tokens.
//
// Consecutive experts form a wave, whose output rows go to a buffer small enough to stay in cache:
//   1. Experts so large that one thread would hold up the wave are worked on jointly, by all threads.
//   2. The others are taken by one thread each, largest first. Small matmuls do not thread well.
//   3. Each thread adds the wave's rows to its own range of tokens.
// A token's rows are therefore always summed in the order of their experts, whichever thread made them.
#pragma once

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <utility>
#include <vector>

#include "cpu_rows.h"

namespace imoe {

constexpr int64_t kWaveBytesPerThread = 4 << 20;
// Bounds the scratch memory, yet is long enough to hide that each matmul packs the weights again.
constexpr int64_t kMaxChunkRows = 2048;
// A rough figure for the rate of threads that share one expert, beside that of threads with one each.
constexpr double kJointEfficiency = 0.8;

// A run of one expert's rows.
template <class T>
struct Chunk {
  int64_t expert, begin, rows;
  bool first;  // Whether the expert has no rows before these.
  T* output;   // [rows, D], to be summed into tokens.
  T* scratch;  // What is left of the thread's scratch memory.

  T* take(int64_t width) { return std::exchange(scratch, scratch + padded(rows * width)); }

  // Keeps buffers on cache lines: BLAS may round differently at another alignment.
  static int64_t padded(int64_t size) { return ceil_div(size, 32) * 32; }
};

class Schedule {
 public:
  Schedule(const Tensor& offsets, const Tensor& assignments, int64_t experts, int64_t tokens, int64_t top_k)
      : offsets_(offsets, {experts + 1}),
        assignments_(assignments, {tokens * top_k}),
        experts_(experts),
        tokens_(tokens),
        threads_(at::get_num_threads()) {
    const int64_t size = tokens * top_k, *ids = assignments_.data;
    TORCH_CHECK_VALUE(start(0) == 0 && std::is_sorted(offsets_.data, offsets_.data + experts + 1) &&
                          used_rows() <= size &&
                          std::all_of(ids, ids + used_rows(), [=](int64_t i) { return within(i, size); }),
                      "the grouping is not one that group_by_expert made");
    token_ids_.resize(used_rows());
    std::transform(ids, ids + used_rows(), token_ids_.begin(), [=](int64_t i) { return i / top_k; });
  }

  int64_t rows_of(int64_t expert) const { return start(expert + 1) - start(expert); }
  int64_t used_rows() const { return start(experts_); }
  int64_t assignment(int64_t row) const { return assignments_.data[row]; }
  const int64_t* token_ids() const { return token_ids_.data(); }  // Of each row.

  // Calls `work` on every chunk, which may take `scratch_width` columns of scratch in up to five parts.
  // Returns the [T, width] sums of the chunks' outputs. A width of zero asks for none.
  template <class T, class Work>
  Tensor run(int64_t width, int64_t scratch_width, const Work& work) const {
    const std::vector<int64_t> waves = cut_waves(width * sizeof(T));
    int64_t wave_rows = 0, chunk_rows = 0;
    for (size_t i = 1; i < waves.size(); ++i) {
      wave_rows = std::max(wave_rows, start(waves[i]) - start(waves[i - 1]));
    }
    for (int64_t expert = 0; expert < experts_; ++expert) {
      chunk_rows = std::max(chunk_rows, ceil_div(rows_of(expert), chunks_of(expert)));
    }
    const Tensor sums = allocate<float>({tokens_, width}), outputs = allocate<T>({wave_rows, width});
    clear(sums.data_ptr<float>(), sums.numel());
    std::vector<Tensor> scratch(threads_);

    for (size_t i = 1; i < waves.size(); ++i) {
      const int64_t wave_begin = start(waves[i - 1]);
      share_out(waves[i - 1], waves[i], [&](int64_t expert, int64_t thread) {
        const c10::InferenceMode no_autograd;  // Other threads do not inherit the caller's mode.
        Tensor& own = scratch[thread];
        if (!own.defined()) own = allocate<T>({chunk_rows * scratch_width + 5 * Chunk<T>::padded(1)});
        const int64_t step = ceil_div(rows_of(expert), chunks_of(expert)), end = start(expert + 1);
        for (int64_t begin = start(expert); begin < end; begin += step) {
          work(Chunk<T>{expert, begin, std::min(step, end - begin), begin == start(expert),
                        outputs.data_ptr<T>() + (begin - wave_begin) * width, own.data_ptr<T>()});
        }
      });
      if (width > 0)
        add_rows(sums.data_ptr<float>(), outputs.data_ptr<T>(), wave_begin, start(waves[i]), width);
    }
    return sums.to(outputs.scalar_type());
  }

 private:
  int64_t start(int64_t expert) const { return offsets_.data[expert]; }
  int64_t chunks_of(int64_t expert) const {
    return std::max<int64_t>(ceil_div(rows_of(expert), kMaxChunkRows), 1);
  }

  // The first expert of each wave, and then E. A multiple of the thread count leaves none idle at the end.
  std::vector<int64_t> cut_waves(int64_t row_bytes) const {
    std::vector<int64_t> waves{0};
    for (int64_t end = 1; end <= experts_; ++end) {
      const bool full = (start(end) - start(waves.back())) * row_bytes >= kWaveBytesPerThread * threads_;
      if (end == experts_ || (full && (end - waves.back()) % threads_ == 0)) waves.push_back(end);
    }
    return waves;
  }

  // Calls body(expert, thread) for each expert of a wave that has rows.
  template <class Body>
  void share_out(int64_t begin, int64_t end, const Body& body) const {
    std::vector<int64_t> order;
    for (int64_t expert = begin; expert < end; ++expert) {
      if (rows_of(expert) > 0) order.push_back(expert);
    }
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t a, int64_t b) { return rows_of(a) > rows_of(b); });
    const size_t done = count_joint(order, start(end) - start(begin));
    for (size_t i = 0; i < done; ++i) body(order[i], 0);
    if (done == order.size()) return;
    std::atomic<size_t> next{done};
    parallel(threads_, 1, [&](int64_t thread, int64_t) {
      for (size_t i = next++; i < order.size(); i = next++) body(order[i], thread);
    });
  }

  // How many of the largest experts to work on jointly, for the least estimated time. Time is in rows.
  size_t count_joint(const std::vector<int64_t>& order, int64_t total) const {
    size_t best = order.size();
    double least = total / (kJointEfficiency * threads_);
    for (int64_t i = 0, left = total, size = order.size(); i < size; left -= rows_of(order[i++])) {
      const double turns = ceil_div(size - i, threads_);
      const double apart = std::max<double>(rows_of(order[i]), turns * left / (size - i));
      const double time = (total - left) / (kJointEfficiency * threads_) + apart;
      if (time < least) least = time, best = i;
    }
    return best;
  }

  template <class T>
  void add_rows(float* sums, const T* rows, int64_t begin, int64_t end, int64_t width) const {
    parallel(tokens_, grain_of(width), [&](int64_t first_token, int64_t end_token) {
      for (int64_t row = begin; row < end; ++row) {
        if (within(token_ids_[row] - first_token, end_token - first_token)) {
          add_scaled(sums + token_ids_[row] * width, rows + (row - begin) * width, 1.f, width);
        }
      }
    });
  }

  const Input<int64_t> offsets_, assignments_;
  const int64_t experts_, tokens_, threads_;
  std::vector<int64_t> token_ids_;
};

}  // namespace imoe
