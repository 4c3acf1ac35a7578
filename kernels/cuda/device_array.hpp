#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/staging.hpp>
#include <starling/kernels/memory_pool.hpp>

namespace starling::kernels::cuda {

/// Memory on a GPU. It may go back to the pool while a kernel still uses it, since whoever borrows
/// it next waits behind that kernel on the same stream.
template <class T>
class device_array {
public:
  device_array(const gpu_scope& gpu, size_t size) : device_array(gpu, size, size) {}

  /// A copy of `size` values in host memory, at any alignment.
  static device_array copy_of(const gpu_scope& gpu, const void* values, size_t size) {
    auto result = of_varying_size(gpu, size);
    upload(gpu, result.memory_.get(), values, size * sizeof(T));
    return result;
  }

  device_array(const gpu_scope& gpu, const std::vector<T>& values)
      : device_array(copy_of(gpu, static_cast<const void*>(values.data()), values.size())) {}

  static device_array of_varying_size(const gpu_scope& gpu, size_t size) {
    return {gpu, size, size_class(size)};
  }

  static device_array zeros(const gpu_scope& gpu, size_t size) {
    device_array result(gpu, size);
    clear(result.get(), size * sizeof(T), gpu.where());
    return result;
  }

  T* get() const { return static_cast<T*>(memory_.get()); }

  void add_to(readback& results, void* out) const { results.add(out, get(), size_ * sizeof(T)); }

  /// Waits for the work queued so far.
  std::vector<T> fetched(const gpu_scope& gpu) const {
    std::vector<T> values(size_);
    readback results(gpu);
    add_to(results, values.data());
    results.wait();
    return values;
  }

private:
  device_array(const gpu_scope& gpu, size_t size, size_t capacity)
      : memory_(borrow_memory(std::max<size_t>(capacity, 1) * sizeof(T), gpu.where())),
        size_(size) {}

  std::shared_ptr<void> memory_;
  size_t size_;
};

/// Has `start(failed, results)` launch kernels and name any results. Waits for those, and returns
/// whether no kernel set the flag.
template <class Start>
bool without_failure(const gpu_scope& gpu, Start start) {
  const auto flag = device_array<int>::zeros(gpu, 1);
  readback results(gpu);
  start(flag.get(), results);
  int failed = 0;
  flag.add_to(results, &failed);
  results.wait();
  return failed == 0;
}

} // namespace starling::kernels::cuda
