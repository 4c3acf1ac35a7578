#include <starling/actors/aggregation/defence.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling {

defence defence::read(const config::section& keys, const config::cluster& cluster) {
  defence result;
  result.rule_ = aggregator::read(keys);
  result.faulty_ = static_cast<int>(
      keys.get("byzantine", config::whole{.max = std::max(0, cluster.workers_asked() - 1)}, 0));
  result.seed_ = static_cast<uint64_t>(cluster.run.seed);
  return result;
}

aggregate defence::combine(std::span<const admitted_row> rows, int64_t round) {
  if (!is_on())
    return mean_of(rows);
  // Each weight scales only its own row, so that a false version buys a liar nothing that it could
  // not do by scaling the row itself.
  std::vector<tensor> gradients;
  std::vector<double> factors;
  for (const auto& row : rows) {
    gradients.push_back(row.gradient);
    factors.push_back(row.weight);
  }
  if (std::ranges::count(factors, 1.0) == std::ssize(factors))
    factors.clear();
  const auto trusted = std::ranges::find(rows, rule_.pivot().value_or(0), &admitted_row::worker);
  auto gradient =
      rule_({.rows = gradients,
             .weights = factors,
             .faulty = faulty_,
             .trusted_row = static_cast<int>(trusted - rows.begin()),
             .seed = random_stream(seed_, "round", static_cast<uint64_t>(round)).bits()});
  return gradient ? with_medians_of(rows, std::move(*gradient)) : aggregate{};
}

std::vector<double> oddness_of(std::span<const admitted_row> rows, const tensor& result) {
  std::vector<tensor> finite;
  for (const auto& row : rows)
    if (!row.gradient.empty())
      finite.push_back(row.gradient);
  const auto squares = result.empty() ? std::vector<double>(finite.size())
                                      : kernels::squared_distances_to(finite, result);
  const double usual = squares.empty() ? 0 : lower_median(squares);
  std::vector<double> scores;
  for (auto square = squares.begin(); const auto& row : rows) {
    if (row.gradient.empty())
      scores.push_back(1);
    else if (const double own = *square++; own > usual)
      scores.push_back(1 - std::sqrt(usual / own));
    else
      scores.push_back(0);
  }
  return scores;
}

} // namespace starling
