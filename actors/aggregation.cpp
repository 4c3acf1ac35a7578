#include <algorithm>
#include <vector>

#include <starling/actors/aggregation.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {

buffer_set updated(const buffer_set& running, const buffer_set& batch) {
  constexpr float momentum = 0.1F; // PyTorch's, for BatchNorm.
  buffer_set next{.reals = tensor::uninitialized(running.reals.size()),
                  .integers = tensor::uninitialized(running.integers.size(), {}, dtype::int64)};
  std::ranges::transform(running.reals.values(), batch.reals.values(), next.reals.mutable_data(),
                         [](float old, float fresh) { return old + momentum * (fresh - old); });
  // Unsigned, so that a wild increment wraps round rather than being undefined.
  const auto* counts = running.integers.data<uint64_t>();
  std::transform(counts, counts + running.integers.size(), batch.integers.data<uint64_t>(),
                 next.integers.mutable_data<uint64_t>(), std::plus{});
  return next;
}

aggregate mean_of(std::span<const admitted_row> rows) {
  const auto& first = rows.front();
  if (rows.size() == 1)
    return {.gradient = first.gradient, .scale = first.weight, .buffers = first.buffers};
  double total_weight = 0;
  for (const auto& row : rows)
    total_weight += row.weight;
  const auto count = static_cast<double>(rows.size());
  std::vector<kernels::term> gradients;
  std::vector<kernels::term> reals;
  for (const auto& row : rows) {
    const double share = total_weight > 0 ? row.weight / total_weight : 1 / count;
    gradients.push_back({.factor = static_cast<float>(share), .values = row.gradient});
    reals.push_back({.factor = static_cast<float>(1 / count), .values = row.buffers.reals});
  }
  return {.gradient = kernels::weighted_sum(gradients),
          .scale = total_weight / count,
          .buffers = {.reals = kernels::weighted_sum(reals), .integers = first.buffers.integers}};
}

} // namespace starling
