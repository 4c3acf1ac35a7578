#pragma once

#include <starling/config/cluster.hpp>
#include <starling/kernels/tensor.hpp>

namespace starling {

/// What a worker does to a gradient before it sends it: clip, then momentum.
class gradient_filter {
public:
  explicit gradient_filter(config::worker_table settings) : settings_(settings) {}

  /// A non-finite gradient gives a non-finite result, for the server to count, and changes no
  /// state.
  tensor apply(const tensor& gradient);

  void restore(tensor momentum) { momentum_ = std::move(momentum); }

private:
  config::worker_table settings_;
  tensor momentum_;
};

} // namespace starling
