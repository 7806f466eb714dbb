// The expert feed-forward on the CPU. Gather, activation and combine are done around each expert's matmuls,
// while its rows are in cache: of all [T * k, ...] intermediates, only the up projection is ever whole.
// staged.py has the same arithmetic in PyTorch.
#pragma once

#include <array>

#include "cpu_weights.h"

namespace imoe {

// The tensors of an ExpertLoRA, which has four, and its scale.
struct Lora {
  c10::List<MaybeTensor> tensors;
  double scale;
};

template <class T>
class Ffn {
 public:
  Ffn(const Tensor& x, const Tensor& weights, const Tensor& up_weight, const Tensor& down_weight,
      const MaybeTensor& down_bias, const Tensor& offsets, const Tensor& assignments, Activation activation,
      const Lora& lora)
      : activation(activation),
        tokens(x.size(0)),
        top_k(weights.size(1)),
        E(up_weight.size(0)),
        D(x.size(1)),
        F(up_weight.size(2)),
        G(projections(activation)),
        x(x, {tokens, D}),
        weights(weights, {tokens, top_k}),
        up_weight(up_weight, {E, G, F, D}),
        down_weight(down_weight, {E, D, F}),
        down_bias(down_bias, {E, D}),
        up_lora(lora.tensors.get(0), lora.tensors.get(1), {E, G, F}, D, lora.scale),
        down_lora(lora.tensors.get(2), lora.tensors.get(3), {E, D}, F, lora.scale),
        rank(std::max(up_lora.rank, down_lora.rank)),
        schedule(offsets, assignments, E, tokens, top_k) {}

  std::tuple<Tensor, Tensor> forward(const MaybeTensor& given_up_bias, bool save_up) const {
    const Input<T> up_bias(given_up_bias, {E, G, F});
    const Tensor saved = allocate<T>({save_up ? tokens * top_k : 0, G * F});
    T* const all_up = saved.data_ptr<T>();
    if (save_up) clear(all_up + schedule.used_rows() * G * F, saved.numel() - schedule.used_rows() * G * F);

    const Tensor out = schedule.run<T>(D, F + rank + (save_up ? 0 : G * F), [&](Chunk<T> chunk) {
      const int64_t rows = chunk.rows;
      T* const hidden = chunk.take(F);
      T* const up = save_up ? all_up + chunk.begin * G * F : chunk.take(G * F);
      T* const low = chunk.take(rank);
      // The output buffer is free until the last matmul, so it holds the input first.
      const Matrix<T> input = gather(chunk, x.data, chunk.output);
      up_weight.forward(up, input, chunk.expert);
      up_lora.forward(chunk, up, input, low);
      for_each_row(rows, G * F, [&](int64_t i) {
        if (up_bias.data) add_scaled(up + i * G * F, up_bias.data + chunk.expert * G * F, 1.f, G * F);
        activate(up + i * G * F, weight(chunk.begin + i), hidden + i * F);
      });
      down_weight.forward(chunk.output, matrix(hidden, rows, F), chunk.expert);
      down_lora.forward(chunk, chunk.output, matrix(hidden, rows, F), low);
      if (!down_bias.data) return;
      for_each_row(rows, D, [&](int64_t i) {
        add_scaled(chunk.output + i * D, down_bias.data + chunk.expert * D, weight(chunk.begin + i), D);
      });
    });
    return {out, saved};
  }

  // Those that `needs` marks of the gradients of x, weights, up_weight, down_weight, up_bias, down_bias and
  // the four tensors of the adapters.
  std::vector<Tensor> backward(const Tensor& given_grad, const Tensor& saved,
                               std::array<bool, 10> needs) const {
    const Input<T> grad(given_grad, {tokens, D}), up(saved, {tokens * top_k, G * F});
    const bool needs_x = needs[0], reads_x = needs[2] || needs[6] || needs[7];
    const Tensor grad_weights = at::zeros({tokens, top_k}, at::kFloat);
    const WeightGradient<T> grad_up_weight(needs[2], {E, G, F, D}, schedule);
    const WeightGradient<T> grad_down_weight(needs[3], {E, D, F}, schedule);
    const Tensor grad_up_bias = at::zeros({needs[4] ? E : 0, G, F}, at::kFloat);
    const Tensor grad_down_bias = at::zeros({needs[5] ? E : 0, D}, at::kFloat);
    const WeightGradient<T> grad_up_a(needs[6], up_lora.a_shape, schedule);
    const WeightGradient<T> grad_up_b(needs[7], up_lora.b_shape, schedule);
    const WeightGradient<T> grad_down_a(needs[8], down_lora.a_shape, schedule);
    const WeightGradient<T> grad_down_b(needs[9], down_lora.b_shape, schedule);

    const int64_t scratch_width = F + G * F + 2 * rank + (needs_x ? 0 : D);
    const Tensor grad_x = schedule.run<T>(needs_x ? D : 0, scratch_width, [&](Chunk<T> chunk) {
      const int64_t rows = chunk.rows, expert = chunk.expert;
      // `hidden` holds its own gradient first. `gathered` holds the output's gradient, then the input.
      T *const hidden = chunk.take(F), *const grad_up = chunk.take(G * F);
      T* const gathered = needs_x ? chunk.output : chunk.take(D);
      T *const low = chunk.take(rank), *const low_grad = chunk.take(rank);
      float* const grad_weight = grad_weights.data_ptr<float>();

      const Matrix<T> grad_out = gather(chunk, grad.data, gathered);
      down_lora.start_backward(chunk, low_grad, grad_out);
      down_weight.backward(hidden, grad_out, expert);
      down_lora.add_input_gradient(chunk, hidden, low_grad);
      for_each_row(rows, G * F, [&](int64_t i) {
        const int64_t row = chunk.begin + i;
        float sum =
            activate_backward(up.data + row * G * F, weight(row), hidden + i * F, grad_up + i * G * F);
        if (down_bias.data) sum += dot(&grad_out.at(i, 0), down_bias.data + expert * D, D);
        grad_weight[schedule.assignment(row)] = sum;
      });
      const Matrix<T> activated = matrix(hidden, rows, F), grad_projected = matrix(grad_up, rows, G * F);
      if (needs[4]) sum_rows(chunk, grad_projected, false, grad_up_bias);
      if (needs[5]) sum_rows(chunk, grad_out, true, grad_down_bias);
      grad_down_weight.add(chunk, grad_out, activated);
      down_lora.add_own_gradients(chunk, grad_down_a, grad_down_b, grad_out, activated, low_grad, low);

      const Matrix<T> input = reads_x ? gather(chunk, x.data, gathered) : Matrix<T>{};
      grad_up_weight.add(chunk, grad_projected, input);
      up_lora.start_backward(chunk, low_grad, grad_projected);
      up_lora.add_own_gradients(chunk, grad_up_a, grad_up_b, grad_projected, input, low_grad, low);
      if (!needs_x) return;
      up_weight.backward(chunk.output, grad_projected, expert);
      up_lora.add_input_gradient(chunk, chunk.output, low_grad);
    });

    const auto dtype = grad_x.scalar_type();
    const Tensor all[] = {grad_x,
                          grad_weights,
                          grad_up_weight.tensor,
                          grad_down_weight.tensor,
                          grad_up_bias.to(dtype),
                          grad_down_bias.to(dtype),
                          grad_up_a.tensor,
                          grad_up_b.tensor,
                          grad_down_a.tensor,
                          grad_down_b.tensor};
    std::vector<Tensor> needed;
    for (size_t i = 0; i < needs.size(); ++i) {
      if (needs[i]) needed.push_back(all[i]);
    }
    return needed;
  }

 private:
  float weight(int64_t row) const { return weights.data[schedule.assignment(row)]; }

  // The chunk's tokens. They are copied to `buffer`, unless all its matmuls can read them where they are.
  Matrix<T> gather(const Chunk<T>& chunk, const T* from, T* buffer) const {
    Matrix<T> rows = matrix(from, chunk.rows, D);
    rows.row_ids = schedule.token_ids() + chunk.begin;
    if (rank == 0 && multiplies_by_ids(rows, F)) return rows;
    for_each_row(chunk.rows, D, [&](int64_t i) { std::copy_n(&rows.at(i, 0), D, buffer + i * D); });
    return matrix(buffer, chunk.rows, D);
  }

  void activate(const T* up, float weight, T* hidden) const {
    for_lanes(F, [&](Lanes lanes) {
      const Vec linear = G == 2 ? lanes.load(up + F) : Vec(1.f);
      lanes.store(hidden, hidden_of(activation, lanes.load(up), linear, Vec(weight)));
    });
  }

  // Replaces the gradient in `hidden` by the activation, and returns the gradient of the row's weight.
  float activate_backward(const T* up, float weight, T* hidden, T* grad_up) const {
    return sum_lanes(F, [&](Lanes lanes) {
      const Vec linear = G == 2 ? lanes.load(up + F) : Vec(1.f);
      const auto found = differentiate(activation, lanes.load(up), linear, Vec(weight), lanes.load(hidden));
      lanes.store(hidden, found.hidden);
      lanes.store(grad_up, found.grad_gate);
      if (G == 2) lanes.store(grad_up + F, found.grad_linear);
      return found.grad_weight;
    });
  }

  // Adds the chunk's rows to its expert's row of `sums`.
  void sum_rows(const Chunk<T>& chunk, Matrix<T> rows, bool weighted, const Tensor& sums) const {
    float* const sum = sums.data_ptr<float>() + chunk.expert * rows.columns;
    parallel(rows.columns, std::max<int64_t>(grain_of(chunk.rows), 64), [&](int64_t begin, int64_t end) {
      for (int64_t i = 0; i < chunk.rows; ++i) {
        add_scaled(sum + begin, &rows.at(i, begin), weighted ? weight(chunk.begin + i) : 1.f, end - begin);
      }
    });
  }

  const Activation activation;
  const int64_t tokens, top_k, E, D, F, G;
  const Input<T> x;
  const Input<float> weights;
  const Weights<T> up_weight, down_weight;
  const Input<T> down_bias;
  const Adapter<T> up_lora, down_lora;
  const int64_t rank;
  const Schedule schedule;
};

}  // namespace imoe
