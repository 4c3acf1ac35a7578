#pragma once

#include <set>

#include <starling/actors/worker/worker.hpp>

namespace starling {

/// What a worker does for an application's loop beside training. It gives the servers the model's
/// first weights and the loop's state, fetches examples and the final weights, and passes on what
/// the loop logs.
class worker_state_exchange {
public:
  /// The references must outlive it.
  worker_state_exchange(const worker_setup& setup, communicator& comm, trainer& loop)
      : setup_(setup), comm_(comm), loop_(loop) {}

  /// Takes any message from a server.
  void hear(const packet& message);
  void note_restart(member server) { asked_.erase(server); }

  /// Sends a record to the servers.
  void pass_on(metrics_record content);

  void pass_on(deal_wish wish);
  void pass_on(loop_state state);
  void tick();

  /// Has the loop save its state, if the primary has asked for that of this `round` or an earlier.
  void answer_request(int64_t round);
  /// Whether the last request was for the state that the loop has from an earlier server.
  bool take_recovery_request() { return std::exchange(is_recovering_, false); }

  /// Whether the loop's state has yet to reach the primary, and may still do so.
  bool is_sending_state() const;

  /// For a run that has finished. Returns whether the loop has had all that it is going to get.
  bool conclude(bool is_overdue);

private:
  member primary() const { return comm_.members().primary(); }
  void hand_over();

  const worker_setup& setup_;
  communicator& comm_;
  trainer& loop_;
  std::set<member> asked_; ///< For the final weights: the servers that have finished the run.
  std::map<member, state_reply> replies_;
  bool has_handed_over_ = false;
  std::optional<int64_t> awaited_score_; ///< Its step.
  int64_t records_sent_ = 0;
  std::optional<int64_t> requested_round_;
  bool is_recovering_ = false;
  bool awaits_last_state_ = false;
  std::optional<deal_wish> wish_; ///< While it is unanswered.
  int64_t wish_ticks_ = 0;
};

} // namespace starling
