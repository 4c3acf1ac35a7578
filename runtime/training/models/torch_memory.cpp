#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <starling/kernels/memory_pool.hpp>
#include <starling/runtime/training/models/torch_memory.hpp>

namespace starling {
namespace {

class pooling_allocator : public c10::Allocator {
public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0)
      return {nullptr, nullptr, release, c10::kCPU};
    bytes += sizeof(header);
    auto loan = bytes >= pooled_bytes_min ? kernels::borrow_memory(bytes, {}) : nullptr;
    void* block = loan ? loan.get() : c10::alloc_cpu(bytes);
    auto* values = new (block) header{std::move(loan)} + 1;
    return {values, values, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

private:
  static constexpr size_t pooled_bytes_min = size_t{128} << 10U; // Where malloc turns to mmap.

  /// It lies before the values, since oneDNN frees them by their address alone.
  struct alignas(64) header {
    std::shared_ptr<void> loan;
  };

  static void release(void* values) {
    if (values == nullptr)
      return;
    auto* block = static_cast<header*>(values) - 1;
    const auto loan = std::move(block->loan);
    if (!loan)
      c10::free_cpu(block);
  }
};

} // namespace

void pool_torch_memory() {
  static auto* const only = new pooling_allocator; // Tensors may outlive any static object.
  c10::SetCPUAllocator(only, 1);
}

} // namespace starling
