#pragma once

#include <cmath>

#include <starling/actors/algorithms/optimizers/step_settings.hpp>
#include <starling/config/forms.hpp>
#include <starling/kernels/weights.hpp>

namespace starling {

/// What a trainer has computed for one assignment.
struct contribution {
  tensor gradient;
  buffer_set buffers;
  int64_t examples = 0;
  double loss = NAN;
  uint64_t id = 0; ///< That of the assignment.
  duration took{}; ///< How long it took to compute.
  step_settings how;
};

} // namespace starling
