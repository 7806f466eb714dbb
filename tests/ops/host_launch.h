// Stands in for csrc/cuda_launch.cuh, so that the kernels of cuda.cu compile and run on the host.
#pragma once

#include "common.h"

#define IMOE_KERNEL
#define IMOE_KERNEL_CHECK(condition) TORCH_CHECK_INDEX(condition, "an expert index is out of range")

namespace imoe {

constexpr int kLanes = 32;

// Backwards, because the kernels may not count on any order.
template <class Body>
void launch_items(at::Device, int64_t items, const Body& body) {
  for (int64_t item = items - 1; item >= 0; --item) body(item);
}

template <class Body>
void launch_rows(at::Device, int64_t rows, const Body& body, float* sums = nullptr) {
  for (int64_t row = rows - 1; row >= 0; --row) {
    if constexpr (std::is_void_v<decltype(body(row, 0))>) {
      for (int lane = 0; lane < kLanes; ++lane) body(row, lane);
    } else {
      sums[row] = 0.f;
      for (int lane = 0; lane < kLanes; ++lane) sums[row] += body(row, lane);
    }
  }
}

}  // namespace imoe
