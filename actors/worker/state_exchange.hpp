#pragma once

#include <set>

#include <starling/actors/protocol/parcels.hpp>
#include <starling/actors/worker/worker.hpp>

namespace starling {

/// What a worker does for an application's loop beside training: it lends the first model to the
/// servers, and fetches the final one.
class worker_handover {
public:
  /// `setup` must outlive it.
  explicit worker_handover(worker_setup& setup) : setup_(setup), final_(true, setup.sizes) {}

  /// Takes any message from a server.
  void hear(const packet& message);
  void tick();

  /// Sends a note to the servers.
  void pass_on(metrics_record content);

  /// For a run that has finished. Returns whether the loop has had all that it is going to get.
  bool conclude();

private:
  void take(const state_reply& answer);
  void hand_over();

  worker_setup& setup_;
  state_source first_;
  state_fetcher final_;
  std::set<member> finishers_; ///< The servers that have said that the run has finished.
  std::vector<weights> models_;
  std::vector<int64_t> steps_;
  int score_requests_ = 0;
  bool has_handed_over_ = false;
  std::optional<int64_t> awaited_score_; ///< Its step.
  std::optional<int64_t> ticks_;         ///< Since the run finished.
  int64_t silent_ticks_ = 0;
  int64_t remarks_ = 0;
};

} // namespace starling
