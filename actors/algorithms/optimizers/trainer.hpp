#pragma once

#include <limits>

#include <starling/actors/algorithms/optimizers/step_settings.hpp>
#include <starling/config/forms.hpp>
#include <starling/kernels/weights.hpp>

namespace starling {

/// Weights out…
struct assignment {
  /// Only an application's loop is given the last two, and neither replaces one to train.
  enum class purpose : uint8_t {
    train,
    score,  ///< Evaluate these weights, and answer with a `metrics_record`.
    finish, ///< Keep them: they are the result.
  };

  int64_t batch = 0; ///< The position in this worker's data, from 0.
  weights values;
  uint64_t id = 0;
  bool flips_labels = false; ///< For the attack of that name.
  int64_t step = 0;          ///< Where the worker or peer takes the run to be.
  purpose what = purpose::train;
  int64_t checkpoints = 0; ///< Rises when the run has taken one.
  uint64_t bytes_sent = 0; ///< By the worker or peer so far.
};

/// …and a contribution in.
struct contribution {
  tensor gradient;
  buffer_set buffers;
  int64_t examples = 0;
  double loss = std::numeric_limits<double>::quiet_NaN();
  uint64_t id = 0; ///< That of the assignment.
  duration took{}; ///< How long it took to compute.
  step_settings how;
};

/// What a worker or peer knows of a trainer that is an application's own loop.
struct loop_traits {
  weights first; ///< The values that its model had when it joined.
  bool can_score = false;
  /// If so, its own optimizer takes the local steps, and its gradient is their start less their
  /// end.
  bool takes_steps = false;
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
