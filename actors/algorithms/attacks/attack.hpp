#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <starling/actors/algorithms/aggregation/aggregator.hpp>
#include <starling/config/registered.hpp>

namespace starling {

/// What a simulated faulty worker or server sends in place of its own vector, to test the rules
/// against. H is the round's honest vectors, μ their mean and σ their deviation by coordinate.
class attack {
public:
  struct input {
    tensor own;
    tensor first;                            ///< A server's first model, for `stale`.
    std::span<const tensor> honest;          ///< H, which is not empty if `needs_honest`.
    const aggregator* server_rule = nullptr; ///< What the `opt_` attacks try their vectors on.
    int faulty = 0;                          ///< The rule's f.
    int copies = 0;                          ///< The attackers' rows that follow H in those trials.
    uint64_t seed = 0;
  };

  /// The key `attack`, which is required, and that attack's own keys.
  static attack read(const config::section& keys);

  /// Those that are built in.
  static std::vector<std::string> names() { return names_of(kinds()); }

  /// Whether all attackers of one fault send the same, where they know the same.
  bool is_collusive() const { return kind_ != kind::custom; }

  const std::string& name() const { return name_; }

  bool suits_workers() const;
  bool suits_servers() const;
  bool needs_honest() const;

  /// If so, the caller computes `own` on flipped labels.
  bool flips_labels() const { return kind_ == kind::label_flip; }
  /// If so, the caller sends nothing.
  bool is_silent() const { return kind_ == kind::silent; }
  /// If so, the caller forges once for each receiver, with a seed for each.
  bool equivocates() const { return kind_ == kind::equivocate; }

  /// The vector to send, on the device of `own`. The rule's state does not change.
  tensor forge(const input& given) const;
  /// The same with these draws, in place of those of the seed.
  tensor forge(const input& given, random_draws& draws) const;

private:
  enum class kind : uint8_t {
    reverse,    ///< −scale·own.
    random,     ///< Uniform in [0, 1).
    drop,       ///< `own`, with each value zeroed with probability p.
    sign_flip,  ///< −μ.
    ipm,        ///< −tau·μ (Xie, Koyejo and Gupta, UAI 2019).
    alie,       ///< μ + tau·σ (Baruch, Baruch and Goldberg, NeurIPS 2019).
    opt_ipm,    ///< `ipm` with the tau that moves the rule's result farthest from μ.
    opt_alie,   ///< The same for `alie` (after Shejwalkar and Houmansadr, NDSS 2021).
    mimic,      ///< H[target] (Karimireddy, He and Jaggi, ICLR 2022).
    gaussian,   ///< Normal, with mean mu and deviation sigma.
    inf,        ///< +∞ throughout.
    nan,        ///< NaN throughout.
    label_flip, ///< `own`.
    silent,     ///< `own`.
    stale,      ///< `first`.
    equivocate, ///< As `random`.
    custom,
  };

  /// A line search for tau. Its step doubles until one fails, and shrinks from then on.
  struct tau_search {
    int64_t evaluations = 20;
    double start = 0;
    double delta = 10;
    double ratio = 0.8;

    static tau_search read(const config::section& keys);
    double best(const std::function<double(double)>& harm) const;
  };

  static std::vector<config::choice<kind>> kinds();

  tensor vector_for(const input& given, random_draws& draws) const;
  tensor from_honest(const input& given) const;

  std::string name_ = "reverse";
  kind kind_ = kind::reverse;
  config::chosen<custom_attack> custom_;
  double scale_ = 100;
  double p_ = 0.3;
  double tau_ = 1; ///< For an `opt_` attack, what it falls back on if the rule refuses H.
  int64_t target_ = 0;
  double mu_ = 0;
  double sigma_ = 1;
  tau_search search_;
};

/// What `label_flip` trains on, in place of a label or of a tensor of them.
constexpr auto flipped_label(const auto& label, int64_t classes) {
  return classes - 1 - label;
}

} // namespace starling
