// Selection in about one pass over memory. A random sample gives a cutoff that a little over k
// values are likely to meet, one pass collects those, and the exact choice is made among them.
// Values rank by magnitude and then by index, so no two tie, and all inputs behave alike.

#include <algorithm>
#include <cmath>

#include <starling/kernels/cpu/selection.hpp>
#include <starling/kernels/cpu/top_k.hpp>
#include <starling/kernels/float_bits.hpp>
#include <starling/kernels/random.hpp>

namespace starling::kernels::cpu {
namespace {

constexpr size_t sample_size_max = 1U << 15U;

/// Admits exactly the top k, less any zeros. Bisection reads the values 31 times, but in the cache,
/// with SIMD and without branches, which is faster than partitioning them.
cutoff cutoff_of(std::span<const float> values, size_t k) {
  if (count_above(values, 0) <= k)
    return {};
  cutoff limit;
  for (uint32_t bit = sign_bit >> 1U; bit != 0; bit >>= 1U)
    if (count_above(values, (limit.magnitude | bit) - 1) >= k)
      limit.magnitude |= bit;
  for (size_t ties = k - count_above(values, limit.magnitude); ties > 0; ++limit.ties_end)
    ties -= magnitude_of(values[limit.ties_end]) == limit.magnitude ? 1 : 0;
  return limit;
}

/// One value from each run of `stride`. The places differ from call to call, so that no input is
/// always unlucky. They affect only the time taken.
sparse_vector sample_of(std::span<const float> values, size_t stride) {
  thread_local random_stream places(0, "top-k sample");
  sparse_vector sample{.size = values.size()};
  sample.indices.reserve(values.size() / stride + 1);
  for (size_t first = 0; first < values.size(); first += stride)
    if (const size_t index = first + (((places.bits() >> 32U) * stride) >> 32U);
        index < values.size())
      sample.indices.push_back(static_cast<uint32_t>(index));
  // In a loop of its own, so that many cache misses overlap.
  sample.values.resize(sample.indices.size());
  std::ranges::transform(sample.indices, sample.values.begin(),
                         [&](uint32_t index) { return values[index]; });
  return sample;
}

/// Some entries that include the top k.
sparse_vector candidates_of(std::span<const float> values, size_t k) {
  // A larger sample would cost more than the candidates that it saves.
  const size_t stride =
      std::max(static_cast<size_t>(2 * std::cbrt(values.size())), values.size() / sample_size_max);
  const auto sample = sample_of(values, stride);
  // So many of the top k are expected in the sample. With three standard deviations to spare,
  // about one call in a thousand needs a second pass.
  const double expected = static_cast<double>(k) / static_cast<double>(stride);
  for (auto rank = static_cast<size_t>(expected + 3 * std::sqrt(expected)) + 3;; rank *= 2) {
    auto limit = cutoff_of(sample.values, rank);
    if (limit.magnitude == 0)
      return entries_within(values, limit);
    limit.ties_end = size_t{sample.indices[limit.ties_end - 1]} + 1;
    if (auto candidates = entries_within(values, limit); candidates.indices.size() >= k)
      return candidates;
  }
}

} // namespace

sparse_vector top_k(std::span<const float> values, size_t k) {
  auto top = candidates_of(values, k);
  if (top.indices.size() <= k)
    return top;
  // In place, since fresh pages would cost more than this loop does.
  const auto limit = cutoff_of(top.values, k);
  for (size_t i = 0, kept = 0; kept < k; ++i) {
    const float value = top.values[i];
    top.indices[kept] = top.indices[i];
    top.values[kept] = value;
    kept += magnitude_of(value) + (i < limit.ties_end ? 1 : 0) > limit.magnitude ? 1 : 0;
  }
  top.indices.resize(k);
  top.values.resize(k);
  return top;
}

} // namespace starling::kernels::cpu
