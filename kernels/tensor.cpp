#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <mutex>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/memory_pool.hpp>
#include <starling/kernels/tensor.hpp>

namespace starling {

struct tensor::host_copy {
  std::mutex mutex;
  tensor values;
};

tensor tensor::uninitialized(size_t size, device where, dtype type) {
  tensor result;
  result.size_ = size;
  result.where_ = where;
  result.type_ = type;
  if (where.is_cuda())
    result.host_copy_ = std::make_shared<host_copy>();
  // The pool lends a block again only at its size. A payload is seldom as long as the last, and the
  // fragments of a gradient differ by a few values.
  const size_t parts = type == dtype::uint8 ? 8 : 128;
  const size_t grain =
      kernels::reuses_memory ? std::max<size_t>(std::bit_floor(result.size_bytes()) / parts, 1) : 1;
  if (size > 0)
    result.storage_ =
        kernels::borrow_memory((result.size_bytes() + grain - 1) / grain * grain, where);
  return result;
}

tensor tensor::zeros(size_t size, device where) {
  auto result = uninitialized(size, where);
  if (!where.is_cuda())
    std::fill_n(result.mutable_data(), size, 0.0F);
  else if (size > 0)
    kernels::cuda::clear(result.storage_.get(), result.size_bytes(), where);
  return result;
}

tensor tensor::of(std::span<const float> values) {
  auto result = uninitialized(values.size());
  std::ranges::copy(values, result.mutable_data());
  return result;
}

tensor tensor::of(std::span<const int64_t> numbers) {
  auto result = uninitialized(numbers.size(), {}, dtype::int64);
  std::ranges::copy(numbers, result.mutable_data<int64_t>());
  return result;
}

tensor tensor::joined(std::span<const tensor> parts) {
  if (parts.size() == 1)
    return parts.front();
  size_t size = 0;
  for (const auto& next : parts)
    size += next.size_;
  auto result = uninitialized(size, parts.front().where_);
  for (float* out = result.mutable_data(); const auto& next : parts) {
    const auto own = next.to(result.where_);
    if (own.where_.is_cuda())
      kernels::cuda::copy(out, own.where_, own.data(), own.where_, own.size_bytes());
    else
      std::ranges::copy(own.values(), out);
    out += own.size_;
  }
  return result;
}

std::span<const float> tensor::values() const {
  invariant(empty() || (!where_.is_cuda() && type_ == dtype::float32),
            "the tensor is float32, on the host");
  return {data(), size_};
}

tensor tensor::part(size_t first, size_t size) const {
  invariant(first <= size_ && size <= size_ - first, "the part lies within the tensor");
  auto result = uninitialized(0, where_, type_);
  result.size_ = size;
  result.storage_ = {storage_, static_cast<char*>(storage_.get()) + first * size_of(type_)};
  return result;
}

tensor tensor::to(device target) const {
  if (target == where_)
    return *this;
  if (empty())
    return uninitialized(0, target, type_);
  auto result = uninitialized(target.is_cuda() ? size_ : 0, target, type_);
  if (!target.is_cuda()) {
    result.size_ = size_;
    result.storage_ = kernels::borrow_pinned_memory(size_bytes(), where_);
  }
  kernels::cuda::copy(result.storage_.get(), target, storage_.get(), where_, size_bytes());
  return result;
}

tensor tensor::shared_on_host() const {
  if (!host_copy_)
    return *this;
  const std::scoped_lock lock(host_copy_->mutex);
  if (host_copy_->values.empty())
    host_copy_->values = to({});
  return host_copy_->values;
}

std::span<const int64_t> numbers_in(const tensor& values) {
  return {values.data<int64_t>(), values.type() == dtype::int64 ? values.size() : 0};
}

bool have_same_bits(const tensor& one, const tensor& other) {
  return one.size_bytes() == other.size_bytes() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size_bytes()) == 0);
}

std::string to_string(device where) {
  return where.is_cuda() ? "cuda:" + std::to_string(where.gpu) : "cpu";
}

std::string to_string(const tensor& values) {
  constexpr std::array names{"float32[", "int64[", "uint8["};
  return names.at(static_cast<size_t>(values.type())) + std::to_string(values.size()) + "]";
}

} // namespace starling
