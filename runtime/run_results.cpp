#include <starling/runtime/run_results.hpp>

namespace starling {

run_result run_results::take() {
  auto result = std::move(best_).value();
  if (result.peers.empty())
    return result;
  // Without a collector's word, the peers of this process are all that there is to go by.
  if (!is_collected(result))
    result.peers = std::move(local_peers_);
  std::vector<peer_report> sound;
  for (auto& [rank, report] : result.peers) {
    result.states.at(rank) = failed_.contains(rank) ? presence::lost : presence::finished;
    result.bytes_up += static_cast<uint64_t>(report.tally.bytes);
    report.values = screened(report.values, report.values.parameters.where());
    if (!report.values.parameters.empty())
      sound.push_back(report);
  }
  if (sound.empty()) {
    result.steps = 0;
    return result;
  }
  for (auto& report : sound) // The peers of one process may each have a GPU of their own.
    report.values.parameters = report.values.parameters.to(sound.front().values.parameters.where());
  const auto& merged = result.merged.emplace(survey_of(sound, distrusts_peers_));
  result.final_model = merged.model;
  result.examples = merged.examples;
  return result;
}

} // namespace starling
