#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <starling/kernels/chunk.hpp>
#include <starling/kernels/tensor.hpp>

// Vectors that are mostly zero, and the way to them from dense ones. A function runs on the device
// that holds its dense tensor, which has fewer than 2³² values.

namespace starling {

/// In host memory, wherever the tensor that it came from is.
struct sparse_vector {
  size_t size = 0;               ///< Of the dense vector.
  std::vector<uint32_t> indices; ///< Rising, and below `size`.
  std::vector<float> values;     ///< One for each index.

  bool operator==(const sparse_vector&) const = default;
};

} // namespace starling

namespace starling::kernels {

/// The k values of the largest magnitude, less any that are zero. A tie goes to the lower index.
/// Nothing if any value is not finite. The time depends little on the values or their order.
std::optional<sparse_vector> top_k(const tensor& values, size_t k);

/// For each chunk, its k values of the largest magnitude, in the order of their places.
struct chunk_tops {
  std::vector<uint16_t> places;
  std::vector<float> values;
};

/// A tie goes to the lower place. What is not finite counts as largest.
chunk_tops top_k_of_chunks(const tensor& values, std::span<const chunk> chunks);

/// The values of `after` whose bits differ from those of `before`. Nothing if over `count_max` do.
std::optional<sparse_vector> changes(const tensor& before, const tensor& after, size_t count_max);

/// target[index] = value.
void assign(tensor& target, const sparse_vector& entries);

/// target[index] += factor·value. Returns whether all that it wrote is finite.
bool add(tensor& target, float factor, const sparse_vector& entries);

/// The same on a copy of `base`, or nothing if that is not finite where it has changed.
std::optional<tensor> plus(const tensor& base, float factor, const sparse_vector& entries);

/// target[index] = 0, for rising indices.
void clear(tensor& target, std::span<const uint32_t> indices);

tensor to_dense(const sparse_vector& entries, device where);

struct sparse_term {
  float factor;
  const sparse_vector* entries;
};

/// Σ factor·entries, added in the order given, so with the values that the dense sum has. Time and
/// memory follow the number of entries, not `size`. There is at least one term.
sparse_vector weighted_sum(std::span<const sparse_term> terms);

} // namespace starling::kernels
