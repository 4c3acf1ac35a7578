#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <starling/kernels/sparse.hpp>

// The CPU back end's passes that pick some values out of many, under the terms of backend.hpp.

namespace starling::kernels::cpu {

/// Admits what is above `magnitude`, and what equals it at an index below `ties_end`. The default
/// admits all but zeros.
struct cutoff {
  uint32_t magnitude = 0; ///< As from `magnitude_of`.
  size_t ties_end = 0;
};

size_t count_above(std::span<const float> values, uint32_t magnitude);
sparse_vector entries_within(std::span<const float> values, cutoff limit);
/// `tops` has room for all results.
void top_k_of_chunks(std::span<const float> values, std::span<const chunk> chunks,
                     chunk_tops& tops);
std::optional<sparse_vector> changes(std::span<const float> before, std::span<const float> after,
                                     size_t count_max);

} // namespace starling::kernels::cpu
