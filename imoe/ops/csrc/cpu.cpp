// The CPU kernels, as torch.ops.imoe_cpu. reference.py and staged.py say what each one computes.
#include "cpu_attention.h"
#include "cpu_elementwise.h"
#include "cpu_ffn.h"
#include "cpu_route.h"

namespace imoe {
namespace {

std::tuple<Tensor, Tensor, Tensor> group(const Tensor& expert_ids, int64_t experts, const MaybeTensor& keep) {
  const auto count = [](const Sort& sort) {
    for_each_row(sort.chunks, sort.chunk_size, [&](int64_t chunk) {
      if (sort.count(chunk)) return;
      int64_t i = chunk * sort.chunk_size;
      while (!sort.stray(i)) ++i;
      TORCH_CHECK_INDEX(false, "expert index ", sort.ids[i], " is out of range for ", sort.experts,
                        " experts");
    });
  };
  const auto place = [](const Sort& sort) {
    for_each_row(sort.chunks, sort.chunk_size, [&](int64_t chunk) { sort.place(chunk); });
  };
  return sort_by_expert(expert_ids, experts, keep, count, place);
}

Tensor gather(const Tensor& given_x, const MaybeTensor& given_weights, const Tensor& given_assignments,
              const Tensor& slots) {
  const int64_t tokens = given_x.size(0), width = given_x.size(1), top_k = slots.size(1),
                size = tokens * top_k;
  const Input<float> weights(given_weights, {tokens, top_k});
  const Input<int64_t> assignments(given_assignments, {size});
  return with_type(given_x, [&](auto type) {
    using T = decltype(type);
    const Input<T> x(given_x, {tokens, width});
    const Tensor out = allocate<T>({size, width});
    T* const rows = out.data_ptr<T>();
    for_each_row(size, width, [&](int64_t row) {
      const int64_t assignment = assignments.data[row];
      if (!within(assignment, size)) {
        std::fill_n(rows + row * width, width, T(0));
      } else if (weights.data) {
        set_scaled(rows + row * width, x.data + assignment / top_k * width, weights.data[assignment], width);
      } else {
        std::copy_n(x.data + assignment / top_k * width, width, rows + row * width);
      }
    });
    return out;
  });
}

Tensor combine(const Tensor& given_rows, const MaybeTensor& given_weights, const Tensor& given_slots) {
  const int64_t tokens = given_slots.size(0), top_k = given_slots.size(1), width = given_rows.size(1);
  const Input<float> weights(given_weights, {tokens, top_k});
  const Input<int64_t> slots(given_slots, {tokens, top_k});
  return with_type(given_rows, [&](auto type) {
    using T = decltype(type);
    const Input<T> rows(given_rows, {tokens * top_k, width});
    const Tensor out = allocate<T>({tokens, width});
    T* const sums = out.data_ptr<T>();
    parallel(tokens, grain_of(top_k * width), [&](int64_t begin, int64_t end) {
      std::vector<float> sum(width);
      for (int64_t token = begin; token < end; ++token) {
        std::fill(sum.begin(), sum.end(), 0.f);
        for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
          if (!within(slots.data[i], tokens * top_k)) continue;
          add_scaled(sum.data(), rows.data + slots.data[i] * width, weights.data ? weights.data[i] : 1.f,
                     width);
        }
        set_scaled(sums + token * width, sum.data(), 1.f, width);
      }
    });
    return out;
  });
}

Tensor dots(const Tensor& given_rows, const Tensor& given_x, const Tensor& given_slots) {
  const int64_t tokens = given_slots.size(0), top_k = given_slots.size(1), width = given_rows.size(1);
  const Input<int64_t> slots(given_slots, {tokens, top_k});
  return with_type(given_rows, [&](auto type) {
    using T = decltype(type);
    const Input<T> rows(given_rows, {tokens * top_k, width}), x(given_x, {tokens, width});
    const Tensor out = allocate<float>({tokens, top_k});
    float* const products = out.data_ptr<float>();
    for_each_row(tokens * top_k, width, [&](int64_t i) {
      const int64_t row = slots.data[i];
      const bool kept = within(row, tokens * top_k);
      products[i] = kept ? dot(rows.data + row * width, x.data + i / top_k * width, width) : 0.f;
    });
    return out;
  });
}

std::tuple<Tensor, Tensor> ffn(const Tensor& x, const Tensor& weights, const Tensor& up_weight,
                               const Tensor& down_weight, const MaybeTensor& up_bias,
                               const MaybeTensor& down_bias, const Tensor& offsets, const Tensor& assignments,
                               const Tensor& /*slots*/, std::string activation, bool save_up,
                               const c10::List<MaybeTensor>& adapters, double lora_scale,
                               std::optional<double> limit, double alpha) {
  return with_type(x, [&](auto type) {
    const Ffn<decltype(type)> op(x, weights, up_weight, down_weight, down_bias, offsets, assignments,
                                 parse_activation(activation, limit, alpha), Lora{adapters, lora_scale});
    return op.forward(up_bias, save_up);
  });
}

std::vector<Tensor> ffn_backward(const Tensor& grad, const Tensor& up, const Tensor& x, const Tensor& weights,
                                 const Tensor& up_weight, const Tensor& down_weight,
                                 const MaybeTensor& down_bias, const Tensor& offsets,
                                 const Tensor& assignments, const Tensor& /*slots*/, std::string activation,
                                 std::array<bool, 10> needs, const c10::List<MaybeTensor>& adapters,
                                 double lora_scale, std::optional<double> limit, double alpha) {
  return with_type(x, [&](auto type) {
    const Ffn<decltype(type)> op(x, weights, up_weight, down_weight, down_bias, offsets, assignments,
                                 parse_activation(activation, limit, alpha), Lora{adapters, lora_scale});
    return op.backward(grad, up, needs);
  });
}

Tensor expand(const Tensor& stored, int64_t width, at::ScalarType dtype) {
  const int64_t rows = stored.size(0);
  const Tensor out = at::empty({rows, width}, at::TensorOptions(dtype));
  with_type(out, [&](auto type) {
    using T = decltype(type);
    Weights<T>(stored, {rows, width}).expand(out.data_ptr<T>(), 0, rows);
  });
  return out;
}

Tensor frozen_matmul(const Tensor& given_rows, const Tensor& stored, int64_t in_features, bool transposed) {
  const int64_t count = given_rows.size(0), out_features = stored.size(0);
  const Input<float> rows(given_rows, {count, transposed ? in_features : out_features});
  const Weights<float> weights(stored.unsqueeze(0), {1, out_features, in_features});
  const Tensor out = allocate<float>({count, transposed ? out_features : in_features});
  if (out.numel() == 0 || given_rows.numel() == 0) return out.zero_();
  if (transposed) {
    weights.forward(out.data_ptr<float>(), matrix(rows.data, count, in_features), 0);
  } else {
    weights.backward(out.data_ptr<float>(), matrix(rows.data, count, out_features), 0);
  }
  return out;
}

void multiply_into(const Tensor& out, const Tensor& left, const Tensor& right, bool accumulate) {
  TORCH_CHECK_VALUE(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0) &&
                        out.sizes().equals({left.size(0), right.size(1)}),
                    "cannot multiply ", left.sizes(), " by ", right.sizes(), " into ", out.sizes());
  with_type(out, [&](auto type) {
    using T = decltype(type);
    const auto view = [](const Tensor& t) {
      return Matrix<T>{const_cast<T*>(t.const_data_ptr<T>()), t.size(0), t.size(1), t.stride(0), t.stride(1)};
    };
    multiply(view(out), view(left), view(right), accumulate);
  });
}

// An uninitialised tensor whose pages are likely to be mapped already.
Tensor scratch(const Tensor& like, at::IntArrayRef shape) {
  return with_type(like, [&](auto type) { return allocate<decltype(type)>(shape); });
}

Tensor cross_entropy(const Tensor& logits, const Tensor& given_targets, const MaybeTensor& given_scale) {
  constexpr int64_t kIgnoreIndex = -100, kSpan = 1024;
  const int64_t tokens = logits.size(0), vocabulary = logits.size(1);
  TORCH_CHECK_VALUE(logits.is_contiguous(), "the logits must be contiguous");
  const Input<int64_t> targets(given_targets, {tokens});
  const Input<float> scale(given_scale, {});
  const Tensor losses = at::zeros({tokens}, at::kFloat);
  return with_type(logits, [&](auto type) {
    using T = decltype(type);
    parallel(tokens, grain_of(vocabulary), [&](int64_t begin, int64_t end) {
      std::vector<float> powers(vocabulary);
      for (int64_t token = begin; token < end; ++token) {
        T* const row = logits.data_ptr<T>() + token * vocabulary;
        const int64_t target = targets.data[token];
        if (target == kIgnoreIndex) {
          if (scale.data) std::fill_n(row, vocabulary, T(0));
          continue;
        }
        TORCH_CHECK(within(target, vocabulary), "target ", target, " is out of bounds for a vocabulary of ",
                    vocabulary);
        const float shift = largest(row, vocabulary);
        double total = 0;  // One running sum in fp32 would lose the tail of a large vocabulary.
        for (int64_t i = 0; i < vocabulary; i += kSpan) {
          total += exponentiate(powers.data() + i, row + i, shift, std::min(kSpan, vocabulary - i));
        }
        losses.data_ptr<float>()[token] = std::log(total) - (static_cast<float>(row[target]) - shift);
        if (!scale.data) continue;
        powers[target] -= total;
        set_scaled(row, powers.data(), *scale.data / total, vocabulary);
      }
    });
    return losses;
  });
}

std::tuple<Tensor, Tensor> attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  return CausalAttention(q, k, v).forward();
}

std::tuple<Tensor, Tensor, Tensor> attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k,
                                                      const Tensor& v, const Tensor& log_sums) {
  return CausalAttention(q, k, v).backward(grad, log_sums);
}

}  // namespace

TORCH_LIBRARY(imoe_cpu, library) {
  library.def("group", &group);
  library.def("gather", &gather);
  library.def("combine", &combine);
  library.def("dots", &dots);
  library.def("ffn", &ffn);
  library.def("ffn_backward", &ffn_backward);
  library.def("frozen_matmul", &frozen_matmul);
  library.def("route", &route);
  library.def("route_backward", &route_backward);
  library.def("cross_entropy", &cross_entropy);
  // Python calls these directly, not from a custom op, so they say what they write to and where they run.
  library.def("multiply(Tensor(a!) out, Tensor left, Tensor right, bool accumulate) -> ()",
              torch::dispatch(c10::DispatchKey::CPU, &multiply_into));
  library.def("scratch", torch::dispatch(c10::DispatchKey::CPU, &scratch));
  library.def("rms_norm", torch::dispatch(c10::DispatchKey::CPU, &rms_norm));
  library.def("rms_norm_backward", torch::dispatch(c10::DispatchKey::CPU, &rms_norm_backward));
  library.def("rotate", torch::dispatch(c10::DispatchKey::CPU, &rotate));
  library.def("expand", torch::dispatch(c10::DispatchKey::CPU, &expand));
  library.def("attention", torch::dispatch(c10::DispatchKey::CPU, &attention));
  library.def("attention_backward", torch::dispatch(c10::DispatchKey::CPU, &attention_backward));
}

}  // namespace imoe
