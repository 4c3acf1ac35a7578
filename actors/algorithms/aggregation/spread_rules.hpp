#pragma once

#include <starling/actors/algorithms/aggregation/stage.hpp>

// The rules that look for the rows that lie closest together. Each reads the rows once for their
// distances, and once for the mean.

namespace starling::robust {

/// The mean of the best n − f rows; of equally good subsets, the first in dictionary order. It
/// refuses to choose among more than `max_subsets`.
class subset_rule : public rule {
public:
  explicit subset_rule(const config::section& keys);

  tensor apply(const row_set& rows, const context& round) const final;
  std::optional<std::string> objection(int rows, int faulty) const final;

  /// Less is better. It is never below `diameter`, the largest of the subset's squared distances,
  /// which lets the search pass over most subsets.
  virtual double cost(const matrix& distances, std::span<const int> subset,
                      double diameter) const = 0;

private:
  int64_t subsets_max_;
};

/// Minimum-diameter averaging (El Mhamdi, Guerraoui and Rouault, ICML 2018).
class mda_rule : public subset_rule {
public:
  using subset_rule::subset_rule;

  double cost(const matrix& distances, std::span<const int> subset, double diameter) const override;
};

/// Smallest maximum eigenvalue averaging: the best subset is that whose covariance has the least
/// top eigenvalue (Allouah, Guerraoui, Gupta, Pinot and Stephan, ICML 2023).
class smea_rule : public subset_rule {
public:
  using subset_rule::subset_rule;

  double cost(const matrix& distances, std::span<const int> subset, double diameter) const override;
};

/// The covariance-bound agnostic filter (Allouah, Guerraoui and Stephan, ICML 2025). It takes
/// weight from the rows that lie far out in the direction of most variance, until 2f of it is gone,
/// and returns the weighted mean at which that variance was least.
class caf_rule : public rule {
public:
  tensor apply(const row_set& rows, const context& round) const override;
};

} // namespace starling::robust
