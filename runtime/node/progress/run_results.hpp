#pragma once

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/protocol/observer.hpp>

namespace starling {

/// Collects the results of a process's servers or peers, and chooses the best as the process's.
class run_results {
public:
  /// The planned `liars` are chosen last, since a liar's result does not show its own drift.
  explicit run_results(int servers, std::set<member> liars = {},
                       std::shared_ptr<const gossip::settings> gossip = nullptr)
      : awaited_(servers), liars_(std::move(liars)), gossip_(std::move(gossip)) {}

  void add(run_result next) {
    --awaited_;
    has_diverged_ |= next.end.has_diverged;
    if (const auto own = next.peers.find(next.rank); own != next.peers.end())
      local_peers_.insert(*own);
    if (next.end.status == run_status::failed && next.is_backup && !next.is_spare)
      failed_.insert(next.rank);
    if (!best_ || merit(next) > merit(*best_))
      best_ = std::move(next);
  }

  bool is_complete() const { return awaited_ == 0; }

  /// Whether a server or peer has seen the run to its end, so that the rest need not go on. A
  /// minority of peers that is cut off may finish first, and does not count.
  bool has_finished() const {
    if (!best_ || best_->is_spare || best_->is_of_few_peers())
      return false;
    const bool has_collected = !best_->peers.empty() && !best_->is_backup;
    return best_->end.status == run_status::finished ||
           (has_collected && best_->end.status == run_status::failed);
  }

  run_result take();

private:
  void merge_peers(run_result& result);
  int trusted_peer(int collector) const;

  std::tuple<bool, bool, bool, int64_t, size_t, bool, int> merit(const run_result& result) const {
    return {result.is_known(),
            !result.is_spare,
            result.end.status == run_status::finished,
            result.steps,
            result.peers.size(),
            !result.is_backup && !liars_.contains(member::server(result.rank)),
            -result.rank};
  }

  int awaited_;
  bool has_diverged_ = false; ///< The others may have heard of that only as a failure.
  std::set<member> liars_;
  std::shared_ptr<const gossip::settings> gossip_;
  std::map<int, peer_report> local_peers_;
  std::set<int> failed_;
  std::optional<run_result> best_;
};

} // namespace starling
