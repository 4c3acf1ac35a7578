#pragma once

#include <starling/actors/algorithms/aggregation/stage.hpp>

// The rules that judge each row by its distance to one centre.

namespace starling::robust {

/// The mean of the rows nearest the vector of lower medians: half of them, or n − f (Boussetta,
/// El-Mhamdi, Guerraoui, Maurer and Rouault, OPODIS 2021).
class aksel_rule : public rule {
public:
  explicit aksel_rule(const config::section& keys);

  tensor apply(const row_set& rows, const context& round) const override;

private:
  bool keeps_half_;
};

/// The mean of the n − f rows nearest the trusted one, itself included (Farhadkhani, Guerraoui,
/// Gupta, Hoang, Pinot and Stephan, ICML 2023).
class monna_rule : public rule {
public:
  explicit monna_rule(const config::section& keys) : pivot_(read_pivot(keys)) {}

  tensor apply(const row_set& rows, const context& round) const override;
  std::optional<int> pivot() const override { return pivot_; }

private:
  int pivot_;
};

/// Smoothed Weiszfeld steps towards the point with the least sum of distances to the rows
/// (Pillutla, Kakade and Harchaoui, IEEE Transactions on Signal Processing 2022). Each takes the
/// mean with weights 1/max(nu, ‖x_i − z‖). They start from z = 0, which suits gradients but not
/// models.
class geometric_median_rule : public rule {
public:
  explicit geometric_median_rule(const config::section& keys);

  tensor apply(const row_set& rows, const context& round) const override;

private:
  std::optional<double> nu_; ///< By default, a tenth of the median distance.
  int64_t iterations_;
};

/// Starting from the last result, or zero, repeats v ← v + mean of clip(x_i − v, tau) (Karimireddy,
/// He and Jaggi, ICML 2021).
class centered_clipping_rule : public rule {
public:
  explicit centered_clipping_rule(const config::section& keys);

  tensor apply(const row_set& rows, const context& round) const override;
  bool remembers() const override { return true; }

private:
  std::optional<double> tau_; ///< By default, the median distance from v.
  int64_t iterations_;
};

} // namespace starling::robust
