#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include <starling/actors/algorithms/optimizers/optimizer.hpp>

namespace starling {

/// Decides which gradients count, for how much, and how many make an update. It is all that `async`
/// and `sync` differ in. The staleness τ of a gradient is how many updates old its weights are.
class admission_rule {
public:
  virtual ~admission_rule() = default;

  /// The weight of a valid gradient, or nothing to reject it as stale.
  virtual std::optional<double> weigh(int64_t staleness, int live_workers) = 0;

  virtual int gradients_per_update(int /*live_workers*/) const { return 1; }

  /// Whether an update takes at most one gradient from each worker.
  virtual bool seats_each_once() const { return false; }

  /// If so, the time after which an update makes do with the fewest that it can aggregate.
  virtual std::optional<duration> deadline() const { return std::nullopt; }

  /// Whether, besides, all workers compute on the same version and number their pushes alike.
  virtual bool runs_in_rounds() const { return false; }

  /// The τ that the statistics' `pct_over_bound` refers to, if the rule has one.
  virtual std::optional<int64_t> bound() const { return std::nullopt; }

  /// For a rule that remembers anything between gradients.
  virtual void save(saved_state& /*out*/) const {}
  virtual void restore(const saved_state& /*in*/) {}

  virtual std::unique_ptr<optimizer> make_optimizer(const config::optimizer_table& settings) const {
    return starling::make_optimizer(settings);
  }
};

/// A rule's settings, as a maker of fresh rules.
using rule_factory = std::function<std::unique_ptr<admission_rule>()>;

} // namespace starling
