#pragma once

#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

/// How long Starling's own work takes one simulated core, beside the model's `step_time`.
class work_costs {
public:
  explicit work_costs(const plan& run);

  /// What a worker or peer spends on its codec, for each batch.
  duration of_batch() const { return batch_; }

  /// What a node spends on a message, before anything comes of it.
  duration of(const packet& message, bool has_travelled) const;

private:
  duration batch_;
  duration push_;   ///< With its share of the server's step.
  duration change_; ///< For a job that has only what has changed in the model.
  double values_per_byte_up_;
  double values_per_byte_down_;
};

} // namespace starling
