#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <starling/kernels/device.hpp>

namespace starling {

enum class dtype : uint8_t { float32, int64, uint8 };

constexpr size_t size_of(dtype type) {
  if (type == dtype::uint8)
    return 1;
  return type == dtype::float32 ? sizeof(float) : sizeof(int64_t);
}

/// A flat array on a device. Copies share storage, which returns to a pool when the last one goes,
/// so only its maker writes to a tensor, and only before sending it.
class tensor {
public:
  tensor() = default;

  static tensor uninitialized(size_t size, device where = {}, dtype type = dtype::float32);
  static tensor zeros(size_t size, device where = {});
  static tensor of(std::span<const float> values);
  static tensor of(std::span<const int64_t> numbers);
  /// Float32 parts one after the other, on the device of the first.
  static tensor joined(std::span<const tensor> parts);

  size_t size() const { return size_; }
  size_t size_bytes() const { return size_ * size_of(type_); }
  bool empty() const { return size_ == 0; }
  dtype type() const { return type_; }
  device where() const { return where_; }

  /// The first element, in the memory of `where()`.
  template <class T = float>
  const T* data() const {
    return static_cast<const T*>(storage_.get());
  }

  template <class T = float>
  T* mutable_data() {
    return static_cast<T*>(storage_.get());
  }

  /// The values of a float32 tensor in host memory.
  std::span<const float> values() const;

  /// So many elements from `first` on. They share this tensor's storage, and keep all of it alive.
  tensor part(size_t first, size_t size) const;

  /// This tensor if it is on `target` already, else a copy there.
  tensor to(device target) const;

  /// As `to({})`, for a tensor that is never written again, such as one that has been sent. All its
  /// holders share one copy, which lives as long as the tensor does. Thread-safe.
  tensor shared_on_host() const;

private:
  struct host_copy;

  std::shared_ptr<void> storage_;
  std::shared_ptr<host_copy> host_copy_; ///< Only on a GPU.
  size_t size_ = 0;
  device where_;
  dtype type_ = dtype::float32;
};

/// The values of an int64 tensor in host memory. Any other tensor has none.
std::span<const int64_t> numbers_in(const tensor& values);

/// For tensors in host memory.
bool have_same_bits(const tensor& one, const tensor& other);

/// "cpu" or "cuda:N".
std::string to_string(device where);

/// The type and size, not the values.
std::string to_string(const tensor& values);

} // namespace starling
