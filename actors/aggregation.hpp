#pragma once

#include <span>

#include <starling/actors/weights.hpp>

namespace starling {

/// A gradient that was admitted, and waits for its update.
struct admitted_row {
  int worker = 0;
  double weight = 1;
  tensor gradient;
  buffer_set buffers;
  int64_t examples = 0;
  double loss = 0;
};

struct aggregate {
  tensor gradient; ///< The mean of the rows by weight, as long as a gradient whatever the weights.
  double scale;    ///< The mean weight, which the optimizer applies.
  buffer_set buffers;
};

/// The running buffers after an update whose batches had those of `batch`.
buffer_set updated(const buffer_set& running, const buffer_set& batch);

/// Sums in the order given. Real buffers are averaged; integer ones are those of the first row.
aggregate mean_of(std::span<const admitted_row> rows);

} // namespace starling
