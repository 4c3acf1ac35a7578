#pragma once

#include <vector>

#include <starling/kernels/random.hpp>
#include <starling/kernels/tensor.hpp>

namespace starling {

/// The chance in one aggregation or one attack. A subclass can replay draws that were made
/// elsewhere. Tensors come in host memory, and are the caller's to write to.
class random_draws {
public:
  explicit random_draws(random_stream stream) : stream_(stream) {}
  virtual ~random_draws() = default;

  /// 0..count-1, shuffled.
  virtual std::vector<int> permutation(int count);
  /// In [0, 1).
  virtual tensor uniform(size_t size);
  /// With mean 0 and deviation 1.
  virtual tensor normal(size_t size);

  /// For whoever has a generator of their own.
  uint64_t seed() { return stream_.bits(); }

private:
  random_stream stream_;
};

} // namespace starling
