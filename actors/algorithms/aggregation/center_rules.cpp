#include <algorithm>
#include <cmath>
#include <limits>

#include <starling/actors/algorithms/aggregation/center_rules.hpp>
#include <starling/actors/algorithms/aggregation/coordinate_rules.hpp>
#include <starling/actors/algorithms/aggregation/geometry.hpp>

namespace starling::robust {
namespace {

constexpr config::whole iteration_count{.min = 1, .max = 1000};

} // namespace

aksel_rule::aksel_rule(const config::section& keys)
    : keeps_half_(keys.choose<bool>("mode", {{"mid", true}, {"n_minus_f", false}})) {}

tensor aksel_rule::apply(const row_set& rows, const context& round) const {
  const int kept = keeps_half_ ? (rows.count() + 1) / 2 : rows.count() - round.faulty;
  const auto distances = squared_distances_to(rows, lower_median(rows));
  return sum_of(rows, kernels::even_mix(least(distances, kept)));
}

tensor monna_rule::apply(const row_set& rows, const context& round) const {
  const auto distances = squared_distances_to(rows, mix{{.row = round.trusted_row, .factor = 1}});
  return sum_of(rows, kernels::even_mix(least(distances, rows.count() - round.faulty)));
}

geometric_median_rule::geometric_median_rule(const config::section& keys)
    : nu_(keys.get("nu", config::radius{}, {})),
      iterations_(keys.get("iters", iteration_count, 3)) {}

tensor geometric_median_rule::apply(const row_set& rows, const context& /*round*/) const {
  mix center;
  for (int64_t iteration = 0; iteration < iterations_; ++iteration) {
    auto distances = squared_distances_to(rows, center);
    const double nu =
        nu_.value_or(std::max(0.1 * median_length(distances), std::numeric_limits<double>::min()));
    for (double& distance : distances)
      distance = std::max(nu, std::sqrt(distance));
    // Weights relative to the nearest row's cannot overflow, however small nu is.
    const double nearest = std::ranges::min(distances);
    double total = 0;
    for (const double distance : distances)
      total += nearest / distance;
    center.clear();
    for (int row = 0; row < rows.count(); ++row)
      center.push_back({.row = row, .factor = nearest / distances[row] / total});
  }
  return sum_of(rows, center);
}

centered_clipping_rule::centered_clipping_rule(const config::section& keys)
    : tau_(keys.get("tau", config::radius{}, {})),
      iterations_(keys.get("iters", iteration_count, 1)) {}

tensor centered_clipping_rule::apply(const row_set& rows, const context& round) const {
  const int count = rows.count();
  const auto with_start =
      round.previous.empty() ? rows.with(mix{}) : rows.with(round.previous.to(rows.where()));
  mix center(count + 1);
  for (int row = 0; row <= count; ++row)
    center[row] = {.row = row, .factor = row == count ? 1.0 : 0.0};
  for (int64_t iteration = 0; iteration < iterations_; ++iteration) {
    // With s_i the factor that clips x_i − v, the step is v ← (1 − Σs_i/n)·v + Σ(s_i/n)·x_i.
    const auto distances = squared_distances_to(with_start, center);
    const double tau = tau_.value_or(median_length(std::span(distances).first(count)));
    double total = 0;
    for (int row = 0; row < count; ++row)
      total += clipping_factor(distances[row], tau);
    for (auto& part : center)
      part.factor *= 1 - total / count;
    for (int row = 0; row < count; ++row)
      center[row].factor += clipping_factor(distances[row], tau) / count;
  }
  return sum_of(with_start, center);
}

} // namespace starling::robust
