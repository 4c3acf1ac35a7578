#pragma once

#include <starling/actors/algorithms/optimizers/optimizer.hpp>
#include <starling/actors/worker/worker.hpp>

namespace starling {

/// A streaming worker's own model, where no loop has it: all the time for a trainer that only
/// computes gradients, and else before the loop's start and after its end.
class stream_model {
public:
  /// The setup must outlive it.
  stream_model(const worker_setup& setup, weights values, saved_state optimizer = {})
      : setup_(&setup), values_(std::move(values)), restored_(std::move(optimizer)) {}

  const weights& values() const { return values_; }

  /// Returns false, and leaves the model as it was, if the step is not finite.
  bool step(const contribution& computed, double lr);
  void merge(const fragment_merge& next);
  /// `base` less the values at that place.
  tensor change(extent place, const tensor& base) const;

  saved_state optimizer_state() const;

private:
  const worker_setup* setup_;
  weights values_;
  saved_state restored_; ///< Until the first step, which shows the trainer's device.
  std::unique_ptr<optimizer> optimizer_;
};

} // namespace starling
