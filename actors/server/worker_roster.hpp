#pragma once

#include <set>

#include <starling/actors/protocol/messages.hpp>
#include <starling/actors/protocol/view.hpp>

namespace starling {

/// What a server knows of its workers beyond the view: whether they are enough, which of them may
/// yet come back, and which can evaluate a model.
class worker_roster {
public:
  /// The view must outlive the roster.
  worker_roster(const view& members, worker_quorum quorum) : members_(members), quorum_(quorum) {}

  int size() const { return members_.size(role::worker); }
  int live() const { return members_.live(role::worker); }

  /// How many must be live for the run to start or, once it has `started`, to go on.
  int needed(bool started) const;

  /// Notes that a worker can never come back, so that nobody waits for it.
  void rule_out(member worker) { ruled_out_.insert(worker); }
  bool is_ruled_out(member worker) const { return ruled_out_.contains(worker); }

  /// The same until it restarts, for a worker whose application has ended its loop.
  void note_quitting(const leave& farewell);
  void note_restart(member worker) { quitters_.erase(worker); }

  /// How many are live or may yet be.
  int possible() const;

  /// Whether some have quit, and too few are left for the run ever to go on.
  bool is_deserted() const;

  /// How the run ends if the workers quit: as finished if any has come to the end of its loop.
  const std::optional<ending>& early_end() const { return early_end_; }

  void hear(const heartbeat& message);
  bool can_score(member worker) const { return scorers_.contains(worker); }
  bool wants_state(member worker) const { return state_takers_.contains(worker); }
  /// The live worker of the lowest rank that can evaluate a model.
  std::optional<member> first_scorer() const;

private:
  const view& members_;
  worker_quorum quorum_;
  std::set<member> ruled_out_;
  std::set<member> quitters_;
  std::set<member> scorers_;
  std::set<member> state_takers_;
  std::optional<ending> early_end_;
};

} // namespace starling
