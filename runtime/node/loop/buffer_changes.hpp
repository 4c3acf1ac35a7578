#pragma once

#include <map>

#include <starling/kernels/layout.hpp>

namespace starling {

/// A model's buffers after its forward passes.
struct buffer_state {
  buffer_set values;
  /// The momentum of each norm layer that keeps running statistics, by the prefix of its buffers'
  /// names, such as "layer1.bn.". 0 stands for PyTorch's `momentum=None`: the mean of all batches.
  std::map<std::string, double> norm_momenta;
};

/// What a worker sends for its buffers, which were `loaded` from the run and are `now` changed.
///
/// For an integer buffer that is the increment. For a real buffer it is a target: the run moves the
/// shared value by `momentum` of the way to it, and so by as much as the worker's own value moved.
/// If the shared value may have moved meanwhile (`may_be_stale`), such a far target could make a
/// variance negative. The target is then the statistic that the batches measured or, for a buffer
/// that is not a norm's, the worker's own value.
buffer_set buffer_changes(const layout& tensors, const buffer_set& loaded, const buffer_state& now,
                          float momentum, bool may_be_stale);

/// Tells counters from other integer buffers, such as flags. Where updates may be stale, the
/// increments of several workers add up, which is right only for a counter.
class counter_finder {
public:
  /// Takes what is no counter's out of the `increments`, and returns it as `assigned_integers` of a
  /// `loop_report`. A counter is a norm's, or has counted the `batches` of two pushes in a row.
  tensor take_assignments(const layout& tensors, const tensor& values, tensor& increments,
                          int64_t batches);

private:
  std::vector<bool> has_counted_;
};

} // namespace starling
