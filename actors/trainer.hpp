#pragma once

#include <limits>

#include <starling/actors/weights.hpp>
#include <starling/config/forms.hpp>

namespace starling {

/// Weights out…
struct assignment {
  int64_t batch = 0; ///< The position in this worker's data, from 0.
  weights values;
  uint64_t id = 0;
  bool flips_labels = false; ///< For the attack of that name.
  int64_t step = 0;          ///< Where a peer takes the run to be.
};

/// …and a contribution in.
struct contribution {
  tensor gradient;
  buffer_set buffers;
  int64_t examples = 0;
  double loss = std::numeric_limits<double>::quiet_NaN();
  uint64_t id = 0; ///< That of the assignment.
  duration took{}; ///< How long it took to compute.
};

/// Whatever computes the gradients of a worker or peer: a thread, an application's loop, or a test.
class trainer {
public:
  virtual ~trainer() = default;

  /// Returns at once. The worker gets a `contribution` later, unless it assigns something else
  /// first.
  virtual void assign(assignment work) = 0;
};

} // namespace starling
