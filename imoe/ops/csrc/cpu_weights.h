// Matmuls with a stack of weight matrices, which may be frozen in another format, and with their adapters.
#pragma once

#include "cpu_blocks.h"
#include "cpu_matmul.h"
#include "cpu_schedule.h"

namespace imoe {

// Up to so many rows, as in decoding, expanding the weights into memory would cost more than the matmul.
constexpr int64_t kFewRows = 8;
// Each thread expands so many weights at a time, for its L2 cache, and whole multiples of so many rows.
constexpr int64_t kPieceWeights = 1 << 18, kPieceRows = 256;

// Matrices [N, K], for rows of T. Those in another format are expanded into a buffer that the thread keeps.
template <class T>
class Weights {
 public:
  // `shape` is that of the weights, whose first dimension counts the matrices.
  Weights(const Tensor& given, std::vector<int64_t> shape)
      : N(c10::multiply_integers(shape.begin() + 1, shape.end() - 1)),
        K(shape.back()),
        type(given.scalar_type()),
        is_plain(type == c10::CppTypeToScalarType<T>::value),
        row_bytes(is_plain ? K * sizeof(T) : with_block(type, [&](auto b) { return b.row_bytes(K); })),
        tensor(aligned(given)),
        data(static_cast<const char*>(tensor.const_data_ptr())) {
    shape.back() = row_bytes / given.element_size();
    TORCH_CHECK_VALUE(given.sizes().equals(shape), "expected shape ", at::IntArrayRef(shape), ", not ",
                      given.sizes());
  }

  // out [rows, N] = x [rows, K] times the transpose of matrix `index`.
  void forward(T* out, Matrix<T> x, int64_t index) const {
    if constexpr (std::is_same_v<T, float>) {
      if (x.rows <= kFewRows && !is_plain) return forward_few(out, x.data, x.rows, index);
    }
    for_pieces(index, [&](int64_t first, Matrix<T> piece) {
      multiply(matrix(out + first, x.rows, piece.rows, N), x, piece.t());
    });
  }

  // out [rows, K] = grad [rows, N] times matrix `index`.
  void backward(T* out, Matrix<T> grad, int64_t index) const {
    for_pieces(index, [&](int64_t first, Matrix<T> piece) {
      multiply(matrix(out, grad.rows, K), grad.part(0, first, grad.rows, piece.rows), piece, first > 0);
    });
  }

  // Rows are counted through all matrices.
  void expand(T* to, int64_t first, int64_t rows) const {
    with_block(type, [&](auto block) {
      for_each_row(rows, K, [&](int64_t i) { expand_row<decltype(block)>(to + i * K, row(first + i), K); });
    });
  }

 private:
  // Contiguous, and starting where an fp16 scale may.
  static Tensor aligned(const Tensor& given) {
    const bool is_odd = reinterpret_cast<uintptr_t>(given.const_data_ptr()) % 2;
    return is_odd ? given.clone(at::MemoryFormat::Contiguous) : given.contiguous();
  }

  static T* own_buffer(int64_t size) {
    struct alignas(64) Line {
      T values[64 / sizeof(T)];
    };
    thread_local std::vector<Line> lines;
    lines.resize(std::max<size_t>(lines.size(), size * sizeof(T) / sizeof(Line) + 1));
    return lines[0].values;
  }

  const char* row(int64_t index) const { return data + index * row_bytes; }

  int64_t piece_rows() const {
    if (!std::is_same_v<T, float> || K == 0) return N;  // Half precision would round a sum after each piece.
    const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
    return ceil_div(threads * kPieceWeights, K * kPieceRows) * kPieceRows;
  }

  // Calls body(first row, those rows in T) to cover a matrix.
  template <class Body>
  void for_pieces(int64_t index, const Body& body) const {
    if (is_plain) return body(0, matrix(reinterpret_cast<const T*>(row(index * N)), N, K));
    const int64_t step = piece_rows();
    T* const buffer = own_buffer(std::min(step, N) * K);
    for (int64_t first = 0; first < N; first += step) {
      const int64_t rows = std::min(step, N - first);
      expand(buffer, index * N + first, rows);
      body(first, matrix(buffer, rows, K));
    }
  }

  void forward_few(float* out, const float* x, int64_t rows, int64_t index) const {
    with_block(type, [&](auto block) {
      using Block = decltype(block);
      for_each_row(N, K, [&](int64_t n) {
        const char* const weights = row(index * N + n);
        int64_t i = 0;
        for (; i + 4 <= rows; i += 4) dot_row<Block, 4>(out + i * N + n, N, x + i * K, weights, K);
        for (; i + 2 <= rows; i += 2) dot_row<Block, 2>(out + i * N + n, N, x + i * K, weights, K);
        if (i < rows) dot_row<Block, 1>(out + i * N + n, N, x + i * K, weights, K);
      });
    });
  }

  const int64_t N, K;
  const at::ScalarType type;
  const bool is_plain;
  const int64_t row_bytes;
  const Tensor tensor;
  const char* const data;
};

// The gradient of a stack of matrices, or no matrices if it is not needed.
template <class T>
struct WeightGradient {
  WeightGradient(bool needed, std::vector<int64_t> shape, const Schedule& schedule) : needed(needed) {
    if (!needed) return;
    tensor = allocate<T>(shape);
    size = tensor.numel() / shape[0];
    for (int64_t expert = 0; expert < shape[0]; ++expert) {  // The matmuls overwrite the others.
      if (schedule.rows_of(expert) == 0) clear(tensor.data_ptr<T>() + expert * size, size);
    }
  }

  // Takes in a chunk: the gradient of the matmul's output [rows, N], and its input [rows, K].
  void add(const Chunk<T>& chunk, Matrix<T> grad, Matrix<T> x) const {
    if (!needed) return;
    multiply(matrix(tensor.data_ptr<T>() + chunk.expert * size, grad.columns, x.columns), grad.t(), x,
             !chunk.first);
  }

  const bool needed;
  Tensor tensor;
  int64_t size = 0;
};

// LoRA on a stack of matrices [N, K]: x goes through a [E, rank, K] and then b [E, ..., rank].
// Without them the rank is 0, and it does nothing. `low` and `low_grad` are scratch of [rows, rank].
template <class T>
class Adapter {
 public:
  // `outputs` is the shape of b without the rank.
  Adapter(const MaybeTensor& given_a, const MaybeTensor& given_b, const std::vector<int64_t>& outputs,
          int64_t K, double scale)
      : rank(given_a ? given_a->size(1) : 0),
        a_shape{outputs[0], rank, K},
        b_shape(appended(outputs, rank)),
        N(c10::multiply_integers(outputs.begin() + 1, outputs.end())),
        K(K),
        scale(scale),
        a(given_a, a_shape),
        b(given_b, b_shape) {
    TORCH_CHECK_VALUE(given_a.has_value() == given_b.has_value(), "an adapter needs both of its matrices");
  }

  // out += scale x a^T b^T
  void forward(const Chunk<T>& chunk, T* out, Matrix<T> x, T* low) const {
    if (!rank) return;
    multiply(matrix(out, chunk.rows, N), reduce(chunk, low, x, a_of(chunk).t()), b_of(chunk).t(), true);
  }

  // low_grad = scale grad b, which the next two read.
  void start_backward(const Chunk<T>& chunk, T* low_grad, Matrix<T> grad) const {
    if (rank) reduce(chunk, low_grad, grad, b_of(chunk));
  }

  void add_input_gradient(const Chunk<T>& chunk, T* grad_x, const T* low_grad) const {
    if (rank) multiply(matrix(grad_x, chunk.rows, K), matrix(low_grad, chunk.rows, rank), a_of(chunk), true);
  }

  void add_own_gradients(const Chunk<T>& chunk, const WeightGradient<T>& grad_a,
                         const WeightGradient<T>& grad_b, Matrix<T> grad, Matrix<T> x, const T* low_grad,
                         T* low) const {
    if (!rank) return;
    grad_a.add(chunk, matrix(low_grad, chunk.rows, rank), x);
    if (grad_b.needed) grad_b.add(chunk, grad, reduce(chunk, low, x, a_of(chunk).t()));
  }

  const int64_t rank;
  const std::vector<int64_t> a_shape, b_shape;

 private:
  static std::vector<int64_t> appended(std::vector<int64_t> shape, int64_t size) {
    shape.push_back(size);
    return shape;
  }

  Matrix<T> a_of(const Chunk<T>& chunk) const { return matrix(a.data + chunk.expert * rank * K, rank, K); }
  Matrix<T> b_of(const Chunk<T>& chunk) const { return matrix(b.data + chunk.expert * N * rank, N, rank); }

  // low = scale rows factor
  Matrix<T> reduce(const Chunk<T>& chunk, T* low, Matrix<T> rows, Matrix<T> factor) const {
    const Matrix<T> result = matrix(low, chunk.rows, rank);
    multiply(result, rows, factor);
    set_scaled(low, low, scale, chunk.rows * rank);
    return result;
  }

  const int64_t N, K;
  const float scale;
  const Input<T> a, b;
};

}  // namespace imoe
