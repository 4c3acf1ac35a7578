#pragma once

#include <starling/actors/algorithms/staleness/rule.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// DASGD (Tan et al., Information Sciences 681, 2024): with K live workers a gradient weighs
/// w = K/(τ + K), and the previous update makes up the rest: Δ ← (1 − w)·Δ − lr·w·g.
class dasgd_rule : public admission_rule {
public:
  /// Without `carry`, the previous update is left out.
  explicit dasgd_rule(bool carry) : carry_(carry) {}

  static rule_factory read(const config::section& keys, const config::cluster& cluster) {
    if (cluster.optimizer.kind != config::optimizer_kind::sgd || cluster.optimizer.momentum != 0)
      keys.refuse("rule",
                  "dasgd is a momentum of its own; use it with optimizer.kind = \"sgd\" "
                  "and no optimizer.momentum, or choose another rule");
    const bool carry = keys.get("carry", config::boolean{}, true);
    return [=] { return std::make_unique<dasgd_rule>(carry); };
  }

  std::optional<double> weigh(int64_t staleness, int live_workers) override {
    return live_workers / static_cast<double>(staleness + live_workers);
  }

  std::unique_ptr<optimizer> make_optimizer(const config::optimizer_table& table) const override {
    return carry_ ? make_blending_optimizer() : admission_rule::make_optimizer(table);
  }

private:
  bool carry_;
};

} // namespace starling
