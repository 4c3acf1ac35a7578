#pragma once

#include <algorithm>

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/algorithms/staleness/rule.hpp>

namespace starling {

/// How many gradients make an update, each from another worker.
struct quorum {
  int size = 1;  ///< While all are live.
  int floor = 1; ///< The fewest that the aggregation rule allows.
  /// How many live workers are not waited for. Liars may stay live and silent, so those who are
  /// lost must not use this up.
  int margin = 0;
  std::optional<duration> deadline;

  /// Reads `quorum` and `deadline`, and refuses a quorum that is too small for the rule.
  static quorum read(const config::section& keys, const config::cluster& cluster,
                     const robust_aggregation& aggregation);

  int among(int live_workers) const {
    return std::max(floor, std::min(size, live_workers - margin));
  }
};

/// Synchronous rounds with backup workers (Chen et al., arXiv:1604.00981): the first `quorum`
/// gradients of the current version make the update, and later ones are stale.
class round_rule : public admission_rule {
public:
  explicit round_rule(quorum seats) : seats_(seats) {}

  std::optional<double> weigh(int64_t staleness, int /*live_workers*/) override {
    if (staleness > 0)
      return std::nullopt;
    return 1;
  }

  int gradients_per_update(int live_workers) const override { return seats_.among(live_workers); }
  bool seats_each_once() const override { return true; }
  bool runs_in_rounds() const override { return true; }
  std::optional<duration> deadline() const override { return seats_.deadline; }
  std::optional<int64_t> bound() const override { return 0; }

private:
  quorum seats_;
};

/// Asynchronous training under a robust rule, which needs many gradients at once. A staleness rule
/// weighs them, and they wait in a buffer that has one seat for each worker. A worker gets its next
/// model when the buffer is emptied: computing on at the old one cost two points of accuracy.
class buffer_rule : public admission_rule {
public:
  buffer_rule(quorum seats, std::unique_ptr<admission_rule> staleness)
      : seats_(seats), staleness_(std::move(staleness)) {}

  std::optional<double> weigh(int64_t staleness, int live_workers) override {
    return staleness_->weigh(staleness, live_workers);
  }

  int gradients_per_update(int live_workers) const override { return seats_.among(live_workers); }
  bool seats_each_once() const override { return true; }
  std::optional<duration> deadline() const override { return seats_.deadline; }
  std::optional<int64_t> bound() const override { return staleness_->bound(); }

private:
  quorum seats_;
  std::unique_ptr<admission_rule> staleness_;
};

} // namespace starling
