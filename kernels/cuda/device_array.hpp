#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/launch.hpp>
#include <starling/kernels/memory_pool.hpp>

namespace starling::kernels::cuda {

/// Memory on a GPU. It may go back to the pool while a kernel still uses it, since whoever borrows
/// it next waits behind that kernel on the same stream.
template <class T>
class device_array {
public:
  device_array(size_t size, device where)
      : memory_(borrow_memory(std::max<size_t>(size, 1) * sizeof(T), where)),
        size_(size),
        where_(where) {}

  /// A copy of `size` values in host memory, at any alignment.
  device_array(const void* values, size_t size, device where) : device_array(size, where) {
    if (size > 0)
      copy(memory_.get(), where, values, {}, size * sizeof(T));
  }

  device_array(const std::vector<T>& values, device where)
      : device_array(static_cast<const void*>(values.data()), values.size(), where) {}

  static device_array zeros(size_t size, device where) {
    device_array result(size, where);
    check(cudaMemsetAsync(result.get(), 0, size * sizeof(T)), "clear an array");
    return result;
  }

  T* get() const { return static_cast<T*>(memory_.get()); }

  /// Copies the values to host memory, once the kernels launched so far are done.
  void fetch(void* out) const {
    check(cudaGetLastError(), "launch a kernel");
    if (size_ > 0)
      copy(out, {}, memory_.get(), where_, size_ * sizeof(T));
  }

  std::vector<T> fetched() const {
    std::vector<T> values(size_);
    fetch(values.data());
    return values;
  }

private:
  std::shared_ptr<void> memory_;
  size_t size_;
  device where_;
};

/// Has `launch(failed)` start kernels, and returns whether none of them set that flag.
template <class Launch>
bool without_failure(device where, Launch launch) {
  const auto failed = device_array<int>::zeros(1, where);
  launch(failed.get());
  return failed.fetched()[0] == 0;
}

} // namespace starling::kernels::cuda
