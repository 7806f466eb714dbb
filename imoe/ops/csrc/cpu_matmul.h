// Matmuls for the CPU kernels. They go to torch's BLAS, except for fp32 on AMD processors: MKL is tuned for
// Intel's, and on AMD's the blocked loop below (Goto and van de Geijn, 2008) is faster.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>

#include <numeric>
#include <vector>

#include "cpu_rows.h"

namespace imoe {

// Rows that lie `stride` apart, or next to each other.
template <class T>
Tensor matrix(const T* data, int64_t rows, int64_t columns, int64_t stride = 0) {
  const at::TensorOptions options(c10::CppTypeToScalarType<T>::value);
  return at::from_blob(const_cast<T*>(data), {rows, columns}, {stride ? stride : columns, 1}, options);
}

#ifdef CPU_CAPABILITY_AVX2

// c [M, N] = a [M, K] times b [K, N]. A block of b is copied into panels, which stay in the L2 cache while
// all rows of a pass by. Each tile of c, a few rows by one panel, is summed in registers.
class BlockedMatmul {
 public:
  static constexpr int64_t kBlock = 256, kTileRows = 6, kWidestPanel = 64;

  static bool suits(const Tensor& c, const Tensor& a, const Tensor& b) {
    const bool repays_copying = a.size(0) >= 4 * kTileRows && a.size(1) > 0;
    const bool is_dense = c.stride(1) == 1 && (b.stride(0) == 1 || b.stride(1) == 1);
    return __builtin_cpu_is("amd") && c.scalar_type() == at::kFloat && repays_copying && is_dense;
  }

  BlockedMatmul(const Tensor& c, const Tensor& a, const Tensor& b, bool accumulate)
      : a(a), b(b), c(c), M(a.size(0)), K(a.size(1)), N(b.size(1) - b.size(1) % kWidestPanel),
        accumulate(accumulate) {}

  // Computes the columns that fill whole panels, and returns how many they are.
  int64_t run() const {
    static const bool has_avx512 = at::get_cpu_capability() == "AVX512";
    const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
    const int64_t blocks = ceil_div(N, kBlock);
    // Threads that share a block each copy it, so the rows are only split to give all threads equal work.
    const int64_t parts = std::min(threads / std::gcd(threads, blocks), ceil_div(M, 16 * kTileRows));
    for_each_row(blocks * parts, M * K / parts, [&](int64_t task) {
      const int64_t part = task % parts, first = M * part / parts, end = M * (part + 1) / parts;
      const int64_t column = task / parts * kBlock;
      has_avx512 ? compute_avx512(first, end, column) : compute<8, 2>(first, end, column);
    });
    return N;
  }

 private:
  struct Strided {
    Strided(float* data, int64_t down, int64_t across) : data(data), down(down), across(across) {}
    explicit Strided(const Tensor& t) : Strided(t.data_ptr<float>(), t.stride(0), t.stride(1)) {}
    float& at(int64_t row, int64_t column) const { return data[row * down + column * across]; }
    Strided from(int64_t row, int64_t column) const { return {&at(row, column), down, across}; }

    float* data;
    int64_t down, across;
  };

  __attribute__((target("avx512f"))) void compute_avx512(int64_t first, int64_t end, int64_t column) const {
    compute<16, 4>(first, end, column);
  }

  // Rows `first` to `end` of the block of c that starts at `column`.
  template <int lanes, int vectors>
  C10_ALWAYS_INLINE void compute(int64_t first, int64_t end, int64_t column) const {
    constexpr int64_t panel = lanes * vectors;
    const int64_t width = std::min(kBlock, N - column);
    float* const panels = own_panels();
    for (int64_t k = 0; k < K; k += kBlock) {
      const int64_t depth = std::min(kBlock, K - k);
      copy_panels<panel>(b.from(k, column), depth, width, panels);
      for (int64_t row = first; row < end; row += kTileRows) {
        const int64_t rows = std::min(kTileRows, end - row);
        float copy[kBlock * 8];
        Strided strip = a.from(row, k);
        if (a.down == 1 && row + 8 <= M && width > panel) {
          // Columns that lie far apart would evict each other from the L1 cache between panels.
          for (int64_t i = 0; i < depth; ++i) Vec::loadu(&strip.at(0, i)).store(copy + i * 8);
          strip = {copy, 1, 8};
        }
        for (int64_t n = 0; n < width; n += panel) {
          tile<lanes, vectors>(strip, rows, depth, panels + n * depth, c.from(row, column + n),
                               accumulate || k > 0);
        }
      }
    }
  }

  static float* own_panels() {
    struct alignas(64) Block {
      float data[kBlock * kBlock];
    };
    thread_local std::vector<Block> block(1);
    return block[0].data;
  }

  // [depth, width] to [width / panel, depth, panel].
  template <int64_t panel>
  static void copy_panels(Strided from, int64_t depth, int64_t width, float* to) {
    const auto place = [=](int64_t k, int64_t n) { return to + (n / panel * depth + k) * panel + n % panel; };
    if (from.across == 1) {
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t n = 0; n < width; n += 8) Vec::loadu(&from.at(k, n)).store(place(k, n));
      }
      return;
    }
    for (int64_t n = 0; n < width; n += 8) {
      int64_t k = 0;
      for (; k + 8 <= depth; k += 8) {
        at::vec::transpose_mxn<float, 8, 8>(&from.at(k, n), from.across, place(k, n), panel);
      }
      for (; k < depth; ++k) {
        for (int64_t i = n; i < n + 8; ++i) *place(k, i) = from.at(k, i);
      }
    }
  }

  // The loops are unrolled so that `sums` lives in registers. Rows beyond `rows` repeat the last one.
  template <int lanes, int vectors>
  C10_ALWAYS_INLINE static void tile(Strided strip, int64_t rows, int64_t depth, const float* panel,
                                     Strided out, bool add) {
    typedef float Vector __attribute__((vector_size(lanes * sizeof(float)), aligned(4), may_alias));
    Vector sums[kTileRows][vectors] = {};
    const float* starts[kTileRows];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      const int64_t row = std::min(i, rows - 1);
      starts[i] = &strip.at(row, 0);
      for (int j = 0; j < lanes * vectors; j += 16) __builtin_prefetch(&out.at(row, 0) + j, 1);
    }
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      const Vector* const right = reinterpret_cast<const Vector*>(panel) + k * vectors;
#pragma GCC unroll 6
      for (int64_t i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < vectors; ++j) sums[i][j] += starts[i][k * strip.across] * right[j];
      }
    }
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      if (i >= rows) continue;
      Vector* const to = reinterpret_cast<Vector*>(&out.at(i, 0));
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) to[j] = add ? to[j] + sums[i][j] : sums[i][j];
    }
  }

  const Strided a, b, c;
  const int64_t M, K, N;
  const bool accumulate;
};

#endif

// out = left right, or out += left right. It uses all threads unless it is called from one of them.
inline void multiply(Tensor out, const Tensor& left, Tensor right, bool accumulate = false) {
  TORCH_CHECK_VALUE(left.size(1) == right.size(0) && out.sizes().equals({left.size(0), right.size(1)}),
                    "cannot multiply ", left.sizes(), " by ", right.sizes(), " into ", out.sizes());
#ifdef CPU_CAPABILITY_AVX2
  if (BlockedMatmul::suits(out, left, right)) {
    const int64_t done = BlockedMatmul(out, left, right, accumulate).run();
    if (done == out.size(1)) return;
    out = out.slice(1, done);
    right = right.slice(1, done);
  }
#endif
  at::cpu::addmm_(out, left, right, accumulate ? 1 : 0);
}

}  // namespace imoe
