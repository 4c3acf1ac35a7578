#include <numeric>

#include <starling/actors/aggregation/rows.hpp>
#include <starling/actors/gossip/survey.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling {

survey survey_of(std::span<const peer_report> reports, bool distrusts) {
  const auto count = static_cast<double>(reports.size());
  double total_weight = 0;
  for (const auto& next : reports)
    total_weight += next.weight.value;
  survey result{.peers = static_cast<int>(reports.size())};
  std::vector<weights> models;
  std::vector<tensor> rows;
  std::vector<double> losses;
  const std::vector<double> plain(reports.size(), 1 / count);
  std::vector<double> weighted;
  std::vector<tensor> reals;
  for (const auto& next : reports) {
    const auto& [parameters, buffers] = next.values;
    result.step = std::max(result.step, next.step);
    result.examples += next.tally.examples;
    result.bytes += static_cast<uint64_t>(next.tally.bytes);
    models.push_back(next.values);
    rows.push_back(parameters);
    if (!std::isnan(next.loss.value))
      losses.push_back(next.loss.value);
    weighted.push_back(next.weight.value / total_weight);
    reals.push_back(buffers.reals);
  }
  const auto squares = kernels::squared_distances_to(rows, kernels::blend_of(rows, plain));
  result.consensus_distance = std::reduce(squares.begin(), squares.end()) / count;
  result.loss = distrusts && !losses.empty() ? lower_median(losses)
                                             : std::reduce(losses.begin(), losses.end()) /
                                                   static_cast<double>(losses.size());
  result.model = distrusts ? median_of(models, 0).value()
                           : weights{kernels::blend_of(rows, weighted),
                                     {kernels::blend_of(reals, plain), models[0].buffers.integers}};
  return result;
}

std::optional<survey> final_survey(const std::map<int, peer_report>& reports, bool distrusts) {
  std::vector<peer_report> sound;
  std::vector<int64_t> steps;
  int64_t examples = 0;
  for (const auto& [rank, next] : reports) {
    if (next.values.parameters.empty())
      continue;
    steps.push_back(next.step);
    examples += next.tally.examples;
    // The peers of one process may each have a GPU of their own.
    auto& own = sound.emplace_back(next).values.parameters;
    own = own.to(sound.front().values.parameters.where());
  }
  if (sound.empty())
    return std::nullopt;
  const int64_t end = distrusts ? lower_median(steps) : std::ranges::max(steps);
  std::erase_if(sound, [&](const peer_report& next) {
    return next.has_retired && next.step < end - end / 10;
  });
  auto result = survey_of(sound, distrusts);
  result.examples = examples;
  return result;
}

} // namespace starling
