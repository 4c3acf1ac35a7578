#pragma once

#include <algorithm>

#include <starling/actors/algorithms/staleness/rule.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// Staleness-aware n-softsync (Zhang et al., arXiv:1511.05950): a gradient weighs 1/τ, and K live
/// workers make an update every ⌊K/n⌋ gradients, which keeps τ near n.
class sa_asgd_rule : public admission_rule {
public:
  explicit sa_asgd_rule(int64_t softsync) : softsync_(softsync) {}

  static rule_factory read(const config::section& keys, const config::cluster& cluster) {
    const auto softsync = keys.get("softsync", config::whole{.min = 1}, cluster.trainers_max());
    return [=] { return std::make_unique<sa_asgd_rule>(softsync); };
  }

  std::optional<double> weigh(int64_t staleness, int /*live_workers*/) override {
    return 1.0 / static_cast<double>(std::max<int64_t>(1, staleness));
  }

  int gradients_per_update(int live_workers) const override {
    return std::max(1, static_cast<int>(live_workers / softsync_));
  }

  std::optional<int64_t> bound() const override {
    return softsync_ < config::workers_max ? std::optional(softsync_) : std::nullopt;
  }

private:
  int64_t softsync_;
};

} // namespace starling
