// Matmuls for the CPU kernels. They go to torch's BLAS, except where the blocked fp32 loop below (Goto and
// van de Geijn, 2008) is faster: on AMD's processors, for which MKL is not tuned, and on Intel's with AVX-512
// when one thread has a matmul to itself, as for a narrow expert.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "cpu_rows.h"

namespace imoe {

// A view that, unlike a Tensor, costs nothing to make.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, down, across;
  // If given, which of the rows or columns at `data` these are. The other side is then contiguous.
  const int64_t *row_ids = nullptr, *column_ids = nullptr;

  T& at(int64_t row, int64_t column) const {
    return data[(row_ids ? row_ids[row] : row) * down + (column_ids ? column_ids[column] : column) * across];
  }
  Matrix t() const { return {data, columns, rows, across, down, column_ids, row_ids}; }

  // As much as exists of the part of this size that starts at `row` and `column`.
  Matrix part(int64_t row, int64_t column, int64_t height, int64_t width) const {
    if (row >= rows || column >= columns) return {data, 0, 0, down, across};
    return {data + (row_ids ? 0 : row * down) + (column_ids ? 0 : column * across),
            std::min(height, rows - row),
            std::min(width, columns - column),
            down,
            across,
            row_ids ? row_ids + row : nullptr,
            column_ids ? column_ids + column : nullptr};
  }

  Tensor tensor() const {
    TORCH_INTERNAL_ASSERT(!row_ids && !column_ids);
    return at::from_blob(data, {rows, columns}, {down, across}, c10::CppTypeToScalarType<T>::value);
  }
};

// Rows that lie `stride` apart, or next to each other.
template <class T>
Matrix<T> matrix(const T* data, int64_t rows, int64_t columns, int64_t stride = 0) {
  return {const_cast<T*>(data), rows, columns, stride ? stride : columns, 1};
}

// Copies the columns of a matrix with contiguous rows into rows that lie `stride` apart.
__attribute__((flatten)) inline void transpose(float* to, int64_t stride, Matrix<float> from) {
  for (int64_t row = 0; row < from.rows; row += 8) {
    const float* const first = &from.at(row, 0);
    const int64_t rows = std::min<int64_t>(8, from.rows - row);
    int64_t column = 0;
    for (; rows == 8 && column + 8 <= from.columns; column += 8) {
      at::vec::transpose_mxn<float, 8, 8>(first + column, from.down, to + column * stride + row, stride);
    }
    for (; column < from.columns; ++column) {
      for (int64_t i = 0; i < rows; ++i) to[column * stride + row + i] = first[i * from.down + column];
    }
  }
}

#ifdef CPU_CAPABILITY_AVX2

// c [M, N] = a [M, K] times b [K, N]. A block of b is cut into panels, which stay in the L2 cache while all
// rows of a pass by. Each tile of c, a few rows by one panel, is summed in registers. Meanwhile the next rows
// of a and the next block of b are prefetched.
class BlockedMatmul {
 public:
  using View = Matrix<float>;
  static constexpr int64_t kBlock = 256, kTileRows = 6, kWidestPanel = 64;

  static bool beats_blas(int64_t M, int64_t K, int64_t N) {
    if (__builtin_cpu_is("amd")) return M >= 4 * kTileRows && K > 0;
    // The narrower b is, the fewer rows repay copying it.
    return has_avx512() && threads() == 1 && K >= 32 && M >= (std::min(K, N) > kWidestPanel ? 96 : 64);
  }

  BlockedMatmul(View c, View a, View b, bool accumulate)
      : a(a), b(b.part(0, 0, b.rows, b.columns - b.columns % kWidestPanel)), c(c), accumulate(accumulate) {}

  // Computes the columns that fill whole panels, and returns how many they are.
  int64_t run() const {
    const int64_t M = a.rows, blocks = ceil_div(b.columns, kBlock);
    // Threads that share a block each copy it, so the rows are only split to give all threads equal work.
    const int64_t parts = std::min(threads() / std::gcd(threads(), blocks), ceil_div(M, 16 * kTileRows));
    for_each_row(blocks * parts, M * a.columns / parts, [&](int64_t task) {
      const int64_t part = task / blocks, first = M * part / parts, end = M * (part + 1) / parts;
      compute(first, end, task % blocks * kBlock);
    });
    return b.columns;
  }

 private:
  // A tile prefetches a span of four cache lines for every so many terms of its sums. Any faster, and the
  // requests would hold up its own loads.
  static constexpr int64_t kSpan = 64, kTermsPerSpan = 16;
  // The next block of b is prefetched during so many last rows. Any earlier, and it would be evicted again.
  static constexpr int64_t kLastRows = 300;
  // So many tiles' rows of a transposed a fill whole cache lines, and are read together.
  static constexpr int64_t kBandTiles = 8;

  struct alignas(64) Copies {
    float panels[kBlock * kBlock];
    float strips[kBandTiles][kBlock * 8 + 16];  // A cache line more, so that they fall into different sets.
  };

  struct Panels {
    View first;
    int64_t step;  // From one to the next.
  };

  struct Tile {
    View a, b, c;
    bool accumulate;
    const float** wanted;  // What to prefetch.
    int64_t spans = 0;
  };

  // What is still to be prefetched of a matrix.
  class Upcoming {
   public:
    explicit Upcoming(View view) : view(view.across == 1 ? view : view.t()) {}

    // Hands the tile as many spans as it has time for.
    void hand_to(Tile& tile) {
      while (row < view.rows && tile.spans * kTermsPerSpan < tile.a.columns) {
        tile.wanted[tile.spans++] = &view.at(row, column);
        column += kSpan;
        if (column >= view.columns) column = 0, ++row;
      }
    }

   private:
    View view;
    int64_t row = 0, column = 0;
  };

  static int64_t threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

  static bool has_avx512() {
    static const bool found = at::get_cpu_capability() == "AVX512";
    return found;
  }

  static Copies& own_copies() {
    thread_local std::vector<Copies> copies(1);
    return copies[0];
  }

  // Rows `first` to `end` of the block of c that starts at `column`.
  void compute(int64_t first, int64_t end, int64_t column) const {
    const int64_t band = a.down == 1 ? kBandTiles * kTileRows : kTileRows;
    const float* wanted[kBlock / kTermsPerSpan];
    for (int64_t k = 0; k < a.columns; k += kBlock) {
      const View block = b.part(k, column, kBlock, kBlock);
      const Panels panels = cut_panels(block);
      const int64_t next_k = k + kBlock < a.columns ? k + kBlock : 0;
      Upcoming next_block(b.part(next_k, next_k ? column : column + kBlock, kBlock, kBlock));
      for (int64_t top = first; top < end; top += band) {
        const View rows = a.part(top, k, std::min(band, end - top), kBlock);
        // Columns that lie far apart would evict each other from the L1 cache between panels.
        const bool is_copied = a.column_ids || (a.down == 1 && block.columns > panels.first.columns);
        if (is_copied) copy_band(rows);
        const bool is_last = top + band >= end;
        Upcoming next_band(a.part(is_last ? first : top + band, is_last ? next_k : k, band, kBlock));
        for (int64_t row = 0; row < rows.rows; row += kTileRows) {
          Tile tile{rows.part(row, 0, kTileRows, kBlock), panels.first, {}, accumulate || k > 0, wanted};
          if (is_copied) tile.a = {own_copies().strips[row / kTileRows], tile.a.rows, tile.a.columns, 1, 8};
          for (int64_t n = 0; n < block.columns; n += tile.b.columns, tile.b.data += panels.step) {
            tile.c = {&c.at(top + row, column + n), tile.a.rows, tile.b.columns, c.down, 1};
            tile.spans = 0;
            if (n % kSpan == 0) {
              Upcoming(tile.c).hand_to(tile);
              next_band.hand_to(tile);
              if (end - top <= kLastRows) next_block.hand_to(tile);
            }
            tile.b.columns == kWidestPanel ? sum_avx512(tile) : sum_avx2(tile);
          }
        }
      }
    }
  }

  // They are copied, unless the block is as quick to read where it is.
  static Panels cut_panels(View block) {
    const int64_t width = has_avx512() ? kWidestPanel : 16, step = block.rows * width;
    const bool is_aligned = reinterpret_cast<uintptr_t>(block.data) % 64 == 0 && block.down % 16 == 0;
    const bool is_plain = block.across == 1 && block.down > 0 && !block.row_ids;
    if (has_avx512() && is_aligned && is_plain && block.rows * block.down <= kBlock * kBlock) {
      return {block.part(0, 0, block.rows, width), width};
    }
    float* const panels = own_copies().panels;
    if (block.across == 1) {
      for (int64_t k = 0; k < block.rows; ++k) {
        const float* const from = &block.at(k, 0);
        for (int64_t n = 0, to = k * width; n < block.columns; n += width, to += step) {
          for (int64_t i = 0; i < width; i += 8) Vec::loadu(from + n + i).store(panels + to + i);
        }
      }
    } else {
      for (int64_t n = 0; n < block.columns; n += width) {
        transpose(panels + n * block.rows, width, block.part(0, n, block.rows, width).t());
      }
    }
    return {matrix(panels, block.rows, width), step};
  }

  // Cuts a band of a transposed a into strips of [depth, 8], one for each tile.
  __attribute__((flatten)) static void copy_band(View band) {
    auto& strips = own_copies().strips;
    for (int64_t k = 0; k < band.columns; ++k) {
      const float* const from = &band.at(0, k);
      int64_t row = 0, strip = 0;
      for (; row + 8 <= band.rows; row += kTileRows) Vec::loadu(from + row).store(strips[strip++] + k * 8);
      for (; row + kTileRows <= band.rows; row += kTileRows) {
        std::memcpy(strips[strip++] + k * 8, from + row, kTileRows * sizeof(float));
      }
      if (row < band.rows) std::copy(from + row, from + band.rows, strips[strip] + k * 8);
    }
  }

  // Not inlined, since the sums need nearly all registers.
  __attribute__((noinline, target("avx512f"))) static void sum_avx512(const Tile& tile) { sum<16, 4>(tile); }
  __attribute__((noinline)) static void sum_avx2(const Tile& tile) { sum<8, 2>(tile); }

  // The loops are unrolled so that `sums` lives in registers. Rows beyond the tile's repeat its last one.
  template <int lanes, int vectors>
  C10_ALWAYS_INLINE static void sum(const Tile& tile) {
    typedef float Vector __attribute__((vector_size(lanes * sizeof(float)), aligned(4), may_alias));
    const View a = tile.a, b = tile.b;
    Vector sums[kTileRows][vectors] = {};
    const float* starts[kTileRows];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) starts[i] = &a.at(std::min(i, a.rows - 1), 0);
    const float *terms = b.data, *const *span = tile.wanted, *const *const end = span + tile.spans;
    int64_t offset = 0;
    for (int64_t left = a.columns; left > 0; left -= kTermsPerSpan) {
      if (span < end) {
#pragma GCC unroll 4
        for (int j = 0; j < kSpan; j += 16) __builtin_prefetch(*span + j, 0, 2);
        ++span;
      }
      const float* const stop = terms + std::min(left, kTermsPerSpan) * b.down;
      do {
        asm("" : "+r"(offset));  // Or the compiler would advance six pointers in its place.
        const Vector* const right = reinterpret_cast<const Vector*>(terms);
#pragma GCC unroll 6
        for (int64_t i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
          for (int j = 0; j < vectors; ++j) sums[i][j] += starts[i][offset] * right[j];
        }
        offset += a.across;
        terms += b.down;
      } while (terms != stop);
    }
    const View c = tile.c;
    const bool add = tile.accumulate;
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      if (i >= c.rows) continue;
      Vector* const to = reinterpret_cast<Vector*>(&c.at(i, 0));
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) to[j] = add ? to[j] + sums[i][j] : sums[i][j];
    }
  }

  const View a, b, c;
  const bool accumulate;
};

#endif

// Whether `multiply` takes these rows by their ids, as its left operand, that transposed, or its right one.
// The other operands must be dense, with sides that are multiples of `side`.
template <class T>
bool multiplies_by_ids(Matrix<T> rows, int64_t side) {
#ifdef CPU_CAPABILITY_AVX2
  const int64_t panel = BlockedMatmul::kWidestPanel;
  const bool fills_panels = rows.columns > 0 && side > 0 && rows.columns % panel == 0 && side % panel == 0;
  return std::is_same_v<T, float> && fills_panels && BlockedMatmul::beats_blas(rows.rows, rows.columns, side);
#else
  return false;
#endif
}

// out = left right, or out += left right. It uses all threads unless it is called from one of them.
template <class T>
void multiply(Matrix<T> out, Matrix<T> left, Matrix<T> right, bool accumulate = false) {
#ifdef CPU_CAPABILITY_AVX2
  if constexpr (std::is_same_v<T, float>) {
    const bool is_dense = out.across == 1 && (right.down == 1 || right.across == 1);
    const bool has_ids = left.row_ids || left.column_ids || right.row_ids;
    if (has_ids || (is_dense && BlockedMatmul::beats_blas(left.rows, left.columns, right.columns))) {
      const int64_t done = BlockedMatmul(out, left, right, accumulate).run();
      if (done == out.columns) return;
      out = out.part(0, done, out.rows, out.columns);
      right = right.part(0, done, right.rows, right.columns);
    }
  }
#endif
  Tensor result = out.tensor();
  at::cpu::addmm_(result, left.tensor(), right.tensor(), accumulate ? 1 : 0);
}

}  // namespace imoe
