#include <starling/actors/algorithms/mixing/model_age.hpp>
#include <starling/runtime/node/progress/run_results.hpp>

namespace starling {

run_result run_results::take() {
  auto result = std::move(best_).value();
  result.end.has_diverged = has_diverged_;
  if (result.peers.empty())
    return result;
  merge_peers(result);
  if (!result.merged) {
    result.steps = 0;
    return result;
  }
  // A collector that was interrupted, or whose loop has ended early, may be behind the rest.
  if (const auto own = result.peers.find(result.rank);
      own != result.peers.end() && (own->second.has_retired || own->second.is_interrupted))
    result.steps = result.merged->step;
  result.final_model = result.merged->model;
  result.examples = result.merged->examples;
  return result;
}

void run_results::merge_peers(run_result& result) {
  // Unless a collector has finished the run, the models of this process's peers are merged in too.
  if (result.is_spare || result.end.status != run_status::finished)
    result.peers.insert(local_peers_.begin(), local_peers_.end());
  const auto liars = gossip_ ? gossip_->liars_feared() : std::nullopt;
  const int trusted = liars ? trusted_peer(result.rank) : result.rank;
  if (trusted != result.rank)
    result.peers.insert_or_assign(trusted, local_peers_.at(trusted));
  for (auto& [rank, own] : result.peers) {
    result.states[rank] = own.has_retired ? presence::left : presence::finished;
    if (failed_.contains(rank))
      result.states[rank] = presence::lost;
    result.bytes_up += static_cast<uint64_t>(own.counters.bytes);
    own.values = screened(own.values, own.values.parameters.where());
  }
  result.merged = merge_reports(result.peers, liars, trusted);
}

/// Whose model is saved if too few can be merged: the collector's, unless that is stale or planned
/// to lie, and this process has a better one.
int run_results::trusted_peer(int collector) const {
  int trusted = collector;
  for (const auto& [rank, own] : local_peers_) {
    const auto& so_far = local_peers_.at(trusted);
    if (!liars_.contains(member::peer(rank)) && !failed_.contains(rank) &&
        (liars_.contains(member::peer(trusted)) || gossip::is_stale(so_far.age, own.age, own.step)))
      trusted = rank;
  }
  return trusted;
}

} // namespace starling
