#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include <starling/kernels/random.hpp>

namespace starling::test {

/// Least squares with more unknowns than rows. Every gradient lies in the span of the rows, so any
/// rule that converges ends at the solution nearest to its start, unless a value was corrupted.
struct regression {
  using vector = std::vector<double>;

  std::vector<vector> rows; ///< Each ends in a 1, for the bias.
  vector targets;

  static regression random(size_t count, size_t features) {
    random_stream draws(1, "regression");
    regression problem;
    while (problem.rows.size() < count) {
      auto& row = problem.rows.emplace_back(features + 1, 1.0);
      std::generate_n(row.begin(), features, [&] { return draws.uniform(-3, 3); });
      problem.targets.push_back(draws.uniform(-10, 10));
    }
    return problem;
  }

  /// Of the mean squared error on a batch. Batches follow one another, and wrap round.
  std::vector<float> gradient(std::span<const float> theta, int64_t batch,
                              int64_t batch_size) const {
    vector sum(theta.size());
    for (int64_t j = 0; j < batch_size; ++j) {
      const auto row = static_cast<size_t>(batch * batch_size + j) % rows.size();
      const double residual = dot(rows[row], theta) - targets[row];
      add(sum, 2 * residual / static_cast<double>(batch_size), rows[row]);
    }
    return {sum.begin(), sum.end()};
  }

  /// By Gram-Schmidt: along each new orthogonal direction, move just far enough to fit its row.
  std::vector<float> nearest_solution(const std::vector<float>& start) const {
    vector theta(start.begin(), start.end());
    std::vector<vector> directions;
    for (size_t row = 0; row < rows.size(); ++row) {
      auto fresh = rows[row];
      for (const auto& old : directions)
        add(fresh, -dot(fresh, old) / dot(old, old), old);
      add(theta, (targets[row] - dot(rows[row], theta)) / dot(rows[row], fresh), fresh);
      directions.push_back(std::move(fresh));
    }
    return {theta.begin(), theta.end()};
  }

private:
  template <class Values>
  static double dot(const vector& a, const Values& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  static void add(vector& to, double factor, const vector& values) {
    for (size_t i = 0; i < to.size(); ++i)
      to[i] += factor * values[i];
  }
};

} // namespace starling::test
