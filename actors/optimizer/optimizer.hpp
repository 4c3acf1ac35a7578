#pragma once

#include <memory>
#include <optional>

#include <starling/actors/saved_state.hpp>
#include <starling/config/cluster.hpp>
#include <starling/kernels/update.hpp>

namespace starling {

/// An update rule and its state, which it makes at the first step, on the device of the weights.
class optimizer {
public:
  virtual ~optimizer() = default;

  /// The new parameters, or nothing if they overflowed.
  virtual std::optional<tensor> step(const kernels::update& update) = 0;

  virtual void save(saved_state& out) const = 0;
  virtual void restore(const saved_state& in, const tensor& parameters) = 0;
};

std::unique_ptr<optimizer> make_optimizer(const config::optimizer_table& settings);

/// Fills the share of a step that staleness took from the gradient with the previous step.
std::unique_ptr<optimizer> make_blending_optimizer();

} // namespace starling
