// The only code that knows of threads, warps and streams. The tests swap it for loops on the host, and so
// run everything in cuda.cu without a GPU.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "common.h"

#define IMOE_KERNEL __device__ __forceinline__
#define IMOE_KERNEL_CHECK(condition) CUDA_KERNEL_ASSERT(condition)

namespace imoe {

constexpr int kLanes = 32;
constexpr int kBlockThreads = 256;

template <class Body>
__global__ void item_kernel(int64_t items, Body body) {
  const int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (item < items) body(item);
}

template <class Body>
__global__ void __launch_bounds__(kBlockThreads) row_kernel(int64_t rows, Body body, float* sums) {
  const int64_t row = int64_t{blockIdx.x} * (kBlockThreads / kLanes) + threadIdx.x / kLanes;
  if (row >= rows) return;  // Whole warps leave together.
  const int lane = threadIdx.x % kLanes;
  if constexpr (std::is_void_v<decltype(body(row, lane))>) {
    body(row, lane);
  } else {
    float sum = body(row, lane);
    for (int step = kLanes / 2; step > 0; step /= 2) sum += __shfl_down_sync(0xffffffffu, sum, step);
    if (lane == 0) sums[row] = sum;
  }
}

// Calls body(item) on a thread per item. The items are few and long, so small blocks spread them out.
template <class Body>
void launch_items(at::Device device, int64_t items, const Body& body) {
  const c10::cuda::CUDAGuard guard(device);
  const auto blocks = static_cast<unsigned>(ceil_div(items, kLanes));
  item_kernel<<<blocks, kLanes, 0, c10::cuda::getCurrentCUDAStream()>>>(items, body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

// Calls body(row, lane) on a warp per row. If it returns a float, sums[row] gets the total over the lanes.
template <class Body>
void launch_rows(at::Device device, int64_t rows, const Body& body, float* sums = nullptr) {
  if (rows == 0) return;
  const c10::cuda::CUDAGuard guard(device);
  const auto blocks = static_cast<unsigned>(ceil_div(rows, kBlockThreads / kLanes));
  row_kernel<<<blocks, kBlockThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(rows, body, sums);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace imoe
