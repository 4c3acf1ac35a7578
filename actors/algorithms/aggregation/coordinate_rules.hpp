#pragma once

#include <starling/actors/algorithms/aggregation/stage.hpp>

// The rules that treat each coordinate on its own.

namespace starling::robust {

/// The median, or the lower of the two middle values.
inline tensor lower_median(const row_set& rows) {
  const int rank = kernels::middle_of(rows.count()).first;
  return mean_of_ranks(rows, {rank, rank});
}

/// The undefended baseline: one faulty row can move it anywhere.
class mean_rule : public rule {
public:
  tensor apply(const row_set& rows, const context& /*round*/) const override {
    return mean_of_rows(rows);
  }

  int rows_needed(int /*faulty*/) const override { return 1; }
};

/// The median of each coordinate (Yin, Chen, Ramchandran and Bartlett, ICML 2018).
class median_rule : public coordinate_rule {
public:
  tensor apply(const row_set& rows, const context& /*round*/) const override {
    return mean_of_ranks(rows, kernels::middle_of(rows.count()));
  }
};

/// The mean of each coordinate without its f least and f greatest values (Yin, Chen, Ramchandran
/// and Bartlett, ICML 2018).
class trimmed_mean_rule : public coordinate_rule {
public:
  tensor apply(const row_set& rows, const context& round) const override {
    return mean_of_ranks(rows, {round.faulty, rows.count() - round.faulty - 1});
  }
};

/// The mean of the n − f values of each coordinate that are nearest its median (Xie, Koyejo and
/// Gupta, arXiv 2018).
class meamed_rule : public coordinate_rule {
public:
  tensor apply(const row_set& rows, const context& round) const override {
    return mean_of_nearest(rows, kernels::middle_of(rows.count()), rows.count() - round.faulty);
  }
};

/// Each coordinate is the lower median with probability `p`, and else that of the trusted row. It
/// comes from the Garfield library (Guerraoui, Guirguis, Plassmann, Ragot and Rouault, DSN 2021).
class condense_rule : public coordinate_rule {
public:
  explicit condense_rule(const config::section& keys)
      : p_(keys.get("p", config::real{.max = 1, .excludes_min = true}, 0.9)),
        pivot_(read_pivot(keys)) {}

  tensor apply(const row_set& rows, const context& round) const override {
    const auto medians = lower_median(rows).to({});
    const auto trusted = sum_of(rows, {{.row = round.trusted_row, .factor = 1}}).to({});
    auto result = round.draws->uniform(rows.length());
    float* values = result.mutable_data();
    for (size_t i = 0; i < result.size(); ++i)
      values[i] = (values[i] < p_ ? medians : trusted).data()[i];
    return result.to(rows.where());
  }

  int rows_needed(int faulty) const override { return 2 * faulty + 2; }
  std::optional<int> pivot() const override { return pivot_; }
  bool works_on_slices() const override { return false; } // Each would get the same draws.

private:
  double p_;
  int pivot_;
};

} // namespace starling::robust
