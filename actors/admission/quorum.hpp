#pragma once

#include <algorithm>

#include <starling/actors/admission/rule.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// Synchronous rounds with backup workers (Chen et al., arXiv:1604.00981): the first `quorum`
/// gradients of the current version make the update, and later ones are stale.
class quorum_rule : public admission_rule {
public:
  explicit quorum_rule(int quorum) : quorum_(quorum) {}

  static rule_factory read(const config::section& keys, const config::cluster& cluster) {
    const int workers = cluster.workers();
    const auto quorum = keys.get("quorum", config::whole{.min = 1, .max = workers}, workers);
    return [=] { return std::make_unique<quorum_rule>(static_cast<int>(quorum)); };
  }

  std::optional<double> weigh(int64_t staleness, int /*live_workers*/) override {
    if (staleness > 0)
      return std::nullopt;
    return 1;
  }

  int gradients_per_update(int live_workers) const override {
    return std::max(1, std::min(quorum_, live_workers));
  }

  bool runs_in_rounds() const override { return true; }
  std::optional<int64_t> bound() const override { return 0; }

private:
  int quorum_;
};

} // namespace starling
