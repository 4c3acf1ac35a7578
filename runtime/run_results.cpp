#include <starling/runtime/run_results.hpp>

namespace starling {

run_result run_results::take() {
  auto result = std::move(best_).value();
  if (result.peers.empty())
    return result;
  // Without a collector's word, the peers of this process are all that there is to go by.
  if (!is_collected(result))
    result.peers = std::move(local_peers_);
  for (auto& [rank, own] : result.peers) {
    result.states.at(rank) = own.has_retired ? presence::left : presence::finished;
    if (failed_.contains(rank))
      result.states.at(rank) = presence::lost;
    result.bytes_up += static_cast<uint64_t>(own.tally.bytes);
    own.values = screened(own.values, own.values.parameters.where());
  }
  result.merged = final_survey(result.peers, distrusts_peers_);
  if (!result.merged) {
    result.steps = 0;
    return result;
  }
  // A collector whose loop has ended early is behind the rest.
  if (const auto own = result.peers.find(result.server);
      own != result.peers.end() && own->second.has_retired)
    result.steps = result.merged->step;
  result.final_model = result.merged->model;
  result.examples = result.merged->examples;
  return result;
}

} // namespace starling
