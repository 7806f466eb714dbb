// Memory for the op's large buffers. The system's allocator maps each afresh, and faulting its pages in takes
// a tenth to a fifth of the layer's time. So a few freed blocks are kept for the next call.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/Allocator.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>

#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>

#include "common.h"

namespace imoe {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMaxIdleBytes = 512 << 20;

class BlockPool final : public c10::Allocator {
 public:
  // Never destroyed, since tensors may outlive the library's static objects.
  static BlockPool& instance() {
    static BlockPool* const pool = new BlockPool;
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Block* const block = new Block(take((bytes / kHugePage + (bytes % kHugePage || !bytes)) * kHugePage));
    report(*block, 1);
    return {block->data, block, &release, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  // The smallest idle block that is large enough and wastes at most a quarter, or else a new one.
  Block take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto best = idle_.end();
    for (auto block = idle_.begin(); block != idle_.end(); ++block) {
      const bool fits = block->bytes >= bytes && block->bytes <= bytes + bytes / 4;
      if (fits && (best == idle_.end() || block->bytes < best->bytes)) best = block;
    }
    if (best != idle_.end()) {
      const Block found = *best;
      idle_bytes_ -= found.bytes;
      idle_.erase(best);
      return found;
    }
    void* data = nullptr;
    if (posix_memalign(&data, kHugePage, bytes) != 0) {
      shrink_to(0);
      const bool found = posix_memalign(&data, kHugePage, bytes) == 0;
      TORCH_CHECK_WITH(OutOfMemoryError, found, "cannot allocate ", bytes, " bytes");
    }
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);  // Only a hint.
#endif
    return {data, bytes};
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    report(*block, -1);
    if (block->bytes > kMaxIdleBytes) return std::free(block->data);
    BlockPool& pool = instance();
    const std::lock_guard lock(pool.mutex_);
    pool.idle_.push_front(*block);
    pool.idle_bytes_ += block->bytes;
    pool.shrink_to(kMaxIdleBytes);
  }

  // Frees the blocks that have been idle longest.
  void shrink_to(size_t bytes) {
    for (; idle_bytes_ > bytes; idle_.pop_back()) {
      idle_bytes_ -= idle_.back().bytes;
      std::free(idle_.back().data);
    }
  }

  // So that torch's profiler sees these tensors like any others.
  static void report(const Block& block, int64_t sign) {
    c10::reportMemoryUsageToProfiler(block.data, sign * block.bytes, 0, 0, c10::DeviceType::CPU);
  }

  std::mutex mutex_;
  std::list<Block> idle_;
  size_t idle_bytes_ = 0;
};

// An uninitialised tensor.
template <class T>
Tensor allocate(at::IntArrayRef shape) {
  constexpr auto type = c10::CppTypeToScalarType<T>::value;
  if (c10::multiply_integers(shape) * sizeof(T) < kHugePage) return at::empty(shape, at::TensorOptions(type));
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  return at::detail::empty_generic(shape, &BlockPool::instance(), cpu, type, std::nullopt);
}

}  // namespace imoe
