#pragma once

#include <memory>
#include <optional>

#include <starling/actors/algorithms/codecs/payload.hpp>
#include <starling/actors/algorithms/optimizers/step_settings.hpp>
#include <starling/config/cluster.hpp>
#include <starling/kernels/saved_state.hpp>
#include <starling/kernels/update.hpp>

namespace starling {

constexpr auto divergence_advice =
    "lower optimizer.lr or your own optimizer's rate, or add optimizer.clip or a warm-up";

/// An update rule and its state, which it makes at the first step, on the device of the weights.
class optimizer {
public:
  virtual ~optimizer() = default;

  /// From now on, each segment has these settings in place of the cluster file's, if there are any.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): those that override it keep them.
  virtual void tune(std::vector<group_settings> /*by_segment*/) {}

  /// The new parameters, or nothing if they overflowed.
  virtual std::optional<tensor> step(const kernels::update& update) = 0;

  /// Whether, without weight decay, a step is only −lr·scale·gradient, and so leaves a weight alone
  /// if its gradient is 0.
  virtual bool keeps_steps_sparse() const { return false; }

  /// Zeroes the momentum of these weights, for a rule that can be selected from.
  virtual void forget(std::span<const uint32_t> /*indices*/) {}

  /// What the last step moved, before its learning rate, if the rule selects.
  virtual shared_sparse chosen() const { return nullptr; }

  virtual void save(saved_state& out) const = 0;
  virtual void restore(const saved_state& in, const tensor& parameters) = 0;
};

std::unique_ptr<optimizer> make_optimizer(const config::optimizer_table& settings);

/// A step of a worker's or peer's own optimizer, with the decay and the clip of its `keys`.
std::optional<tensor> own_step(optimizer& stepper, const config::optimizer_table& keys,
                               const trained_tensors& parts, const step_settings& how,
                               kernels::update update);

/// Fills the share of a step that staleness took from the gradient with the previous step.
std::unique_ptr<optimizer> make_blending_optimizer();

} // namespace starling
