#pragma once

#include <numeric>
#include <vector>

#include <starling/actors/algorithms/staleness/rule.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// TAIL-τ from ASAP.SGD (Bäckström et al., ICML 2022): longer steps for gradients that are fresher
/// than usual, shorter ones for staler. w = 1 + amplitude·(1 − 2F), where F is the share of
/// accepted gradients that were fresher.
class asap_rule : public admission_rule {
public:
  struct settings {
    int64_t limit = 50; ///< Unlike `bounded`, this τ itself is rejected.
    double amplitude = 1;
    /// How much of a tie counts as fresher. With a half the mean weight is 1. With all of it, a
    /// constant τ gets the weight 1 − amplitude, and at full amplitude training stalls.
    double tie_share = 0.5;
  };

  explicit asap_rule(settings given) : settings_(given) {}

  static rule_factory read(const config::section& keys, const config::cluster& /*cluster*/) {
    settings given;
    given.limit = keys.get("limit", config::whole{.min = 1}, given.limit);
    given.amplitude = keys.get("amplitude", config::zero_to_one, given.amplitude);
    given.tie_share = keys.choose<double>("cdf", {{"midpoint", 0.5}, {"inclusive", 1.0}});
    return [=] { return std::make_unique<asap_rule>(given); };
  }

  std::optional<double> weigh(int64_t staleness, int /*live_workers*/) override {
    if (staleness >= settings_.limit)
      return std::nullopt;
    const auto bin = static_cast<size_t>(staleness);
    counts_.resize(std::max(counts_.size(), bin + 1));
    const auto ties = static_cast<double>(++counts_[bin]);
    const double fresher = std::accumulate(counts_.begin(), counts_.begin() + staleness, 0.0);
    const double all = std::accumulate(counts_.begin() + staleness, counts_.end(), fresher);
    return 1 + settings_.amplitude * (1 - 2 * (fresher + settings_.tie_share * ties) / all);
  }

  std::optional<int64_t> bound() const override { return settings_.limit; }
  void save(saved_state& out) const override { out.put("asap.counts", counts_); }
  void restore(const saved_state& in) override { counts_ = in.counts("asap.counts"); }

private:
  settings settings_;
  std::vector<int64_t> counts_; ///< Of accepted gradients, by τ.
};

} // namespace starling
