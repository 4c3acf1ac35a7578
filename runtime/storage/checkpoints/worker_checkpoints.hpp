#pragma once

#include <starling/actors/worker/ledger.hpp>
#include <starling/runtime/storage/checkpoints/checkpoint_store.hpp>

namespace starling {

/// The checkpoints of the workers that a process hosts, if they keep state. Thread-safe.
class worker_checkpoints {
public:
  worker_checkpoints(const config::cluster& cluster, const std::vector<fact>& facts,
                     const std::vector<config::node>& hosted,
                     const std::shared_ptr<node_store>& node) {
    if (!cluster.workers_keep_state())
      return;
    for (const auto& spec : hosted)
      for (int rank = spec.workers.first; rank < spec.workers.end(); ++rank)
        stores_.try_emplace(
            rank,
            cluster.run.out / "nodes" / spec.name / "checkpoints" / to_string(member::worker(rank)),
            facts, node);
  }

  /// A worker that has joined a simulation is never restarted, and has no store.
  void save(int worker, saved_state state) {
    if (stores_.contains(worker))
      stores_.at(worker).save_as_newest(std::move(state));
  }

  /// The checkpoint that matches a server whose last accepted push from this worker is `kept_seq`.
  std::optional<saved_state> recall(int worker, int64_t kept_seq) {
    if (!stores_.contains(worker))
      return std::nullopt;
    return stores_.at(worker).find(
        [&](const saved_state& state) { return ledger::saved_matches(state, kept_seq); });
  }

private:
  std::map<int, checkpoint_store> stores_;
};

} // namespace starling
