#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <starling/actors/algorithms/aggregation/registry.hpp>
#include <starling/kernels/saved_state.hpp>

namespace starling {

/// Makes one vector of n rows, at most f of them faulty: the screen, then the pre-aggregators in
/// order, then the rule. A copy has its own state, which is centered_clipping's centre.
class aggregator {
public:
  struct input {
    /// By sender. An empty tensor stands for a row that was not finite: the screen removes it and
    /// lowers f. The others are alike, on one device, and finite, except that the plain mean takes
    /// any values and passes a NaN on.
    std::span<const tensor> rows;
    std::span<const double> weights; ///< None, or a finite factor for each row, applied first.
    int faulty = 0;
    int trusted_row = 0; ///< For a rule with a `pivot`; indexed before the screen.
    uint64_t seed = 0;   ///< For bucketing's shuffle and condense's draws; differs each round.
    kernels::distance_reducer reducer; ///< If the rows are slices.
  };

  using defaults = robust::default_stages;

  /// The plain mean.
  aggregator();

  /// The keys `rule` and `pre`, and those of each stage that they name.
  static aggregator read(const config::section& keys) { return read_over({}, keys); }
  static aggregator read_over(const defaults& usual, const config::section& keys);

  /// Such as "trimmed_mean" or "nnm + trimmed_mean".
  std::string name() const;
  bool is_plain_mean() const;
  /// False if it ends in the mean, whatever comes before.
  bool is_robust() const { return rule_.name != "mean"; }
  bool is_built_in() const { return std::ranges::count(robust::rule_names(), rule_.name) > 0; }
  bool is_coordinate_wise() const { return rule_->is_coordinate_wise(); }
  bool works_on_slices() const { return is_built_in() && rule_->works_on_slices(); }

  /// The sender whose row the rule trusts, if it does. The caller turns it into `trusted_row`.
  std::optional<int> pivot() const { return rule_->pivot(); }

  /// The least n for which the precondition of every stage holds, and that has a row `pivot`.
  int rows_needed(int faulty) const;

  /// Why it cannot take that many rows, if it cannot. Only the plain mean takes any number; the
  /// limit for the others is `kernels::rows_max`.
  std::optional<std::string> objection(int rows, int faulty) const;

  /// Nothing, and no change of state, if more than f rows are empty, or all, or the trusted one.
  /// There must be no `objection` to the number of rows.
  std::optional<tensor> operator()(const input& given);
  /// The same with these draws, in place of those of the seed.
  std::optional<tensor> operator()(const input& given, random_draws& draws);

  void save(saved_state& out) const;
  void restore(const saved_state& in, const tensor& like);

private:
  int survivors_needed(int faulty) const;

  std::vector<robust::named<robust::pre_aggregator>> pre_;
  robust::named<robust::rule> rule_;
  tensor previous_;
};

/// The row itself, or an empty tensor if it is not finite.
tensor screened(tensor row);

} // namespace starling
