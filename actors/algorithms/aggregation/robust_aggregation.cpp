#include <utility>

#include <fmt/format.h>

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling {
namespace {

aggregator::defaults usual_stages(const config::cluster& cluster) {
  if (!cluster.aggregation.has_default_defence)
    return {};
  // A rule that goes coordinate by coordinate would zero nearly all that top-k has chosen.
  const bool is_sparse = cluster.compression.selects_at_workers();
  return {.rule = is_sparse ? "geometric_median" : "trimmed_mean", .pre = {"nnm"}};
}

/// For a file that does not say how many may lie: with none, most rules would be the mean. It is as
/// many as the rule can outvote even if they stay silent, and at least one.
int most_liars(const aggregator& rule, const config::section& keys,
               const config::cluster& cluster) {
  if (cluster.is_open()) {
    keys.refuse("byzantine", "is missing; say how many of an open run's workers may lie");
    return 0;
  }
  const int workers = cluster.workers_asked();
  const auto quorum = static_cast<int>(
      keys.find("quorum", config::whole{.min = 1, .max = workers}).value_or(workers));
  const auto fewest = std::min<int64_t>(quorum, cluster.protocol.min_workers.value_or(workers));
  if (rule.rows_needed(1) > fewest) {
    if (rule.is_built_in()) // What a registered rule does without liars is its author's choice.
      keys.refuse("byzantine",
                  fmt::format("is missing, and {} takes {} gradients to outvote one liar, but an "
                              "update may have only {}; use more workers, or say byzantine = 0",
                              rule.name(), rule.rows_needed(1), fewest));
    return 0;
  }
  const auto can_outvote = [&](int liars) {
    return rule.rows_needed(liars) <= std::min<int64_t>(fewest, workers - liars) &&
           !rule.objection(quorum, liars);
  };
  int liars = 1;
  while (can_outvote(liars + 1))
    ++liars;
  return liars;
}

} // namespace

robust_aggregation robust_aggregation::read(const config::section& keys,
                                            const config::cluster& cluster) {
  robust_aggregation result;
  result.rule_ = aggregator::read_over(usual_stages(cluster), keys);
  result.seed_ = static_cast<uint64_t>(cluster.run.seed);
  result.is_over_senders_ = cluster.compression.kind == config::codec_kind::sparseloco;
  if (const auto& given = cluster.aggregation.byzantine) {
    result.faulty_ = static_cast<int>(*given);
  } else {
    result.faulty_ = result.rule_.is_robust() ? most_liars(result.rule_, keys, cluster) : 0;
    keys.record("byzantine", int64_t{result.faulty_});
  }
  return result;
}

aggregate robust_aggregation::combine(std::span<const admitted_row> rows, int64_t round) {
  if (!is_on())
    return mean_of(rows, is_over_senders_);
  auto gradient = apply(rows, faulty_, round);
  return gradient ? with_medians_of(rows, std::move(*gradient)) : aggregate{};
}

// The rule is run again for each answer. Where it lacks one it goes on with this slice's share, and
// its result is thrown away.
robust_aggregation::slice_result robust_aggregation::combine_slices(
    std::span<const admitted_row> rows, int faulty, int64_t round, std::span<const double> known) {
  slice_result made;
  auto gradient = apply(rows, faulty, round, [&](size_t count, const auto& compute) {
    if (known.size() >= count) {
      const auto next = std::exchange(known, known.subspan(count)).first(count);
      return std::vector(next.begin(), next.end());
    }
    return made.squares.empty() ? made.squares = compute() : compute();
  });
  if (!made.squares.empty())
    return made;
  std::vector<tensor> slices(rows.size());
  std::ranges::transform(rows, slices.begin(), &admitted_row::gradient);
  return {gradient.value(), kernels::squared_distances_to(slices, gradient.value())};
}

std::optional<tensor> robust_aggregation::apply(std::span<const admitted_row> rows, int faulty,
                                                int64_t round, kernels::distance_reducer reducer) {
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
  return rule_({.rows = gradients,
                .weights = factors,
                .faulty = faulty,
                .trusted_row = static_cast<int>(trusted - rows.begin()),
                .seed = random_stream(seed_, "round", static_cast<uint64_t>(round)).bits(),
                .reducer = std::move(reducer)});
}

std::vector<double> oddness_of(std::span<const admitted_row> rows, const tensor& result) {
  std::vector<tensor> finite;
  for (const auto& row : rows)
    if (!row.gradient.empty())
      finite.push_back(row.gradient);
  return oddness_of(rows, result.empty() ? std::vector<double>(finite.size())
                                         : kernels::squared_distances_to(finite, result));
}

std::vector<double> oddness_of(std::span<const admitted_row> rows,
                               const std::vector<double>& squares) {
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
