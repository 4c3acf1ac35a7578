#pragma once

#include <starling/actors/peer/peer_trainer.hpp>

namespace starling::gossip {

/// What a peer does for an application's loop beside training. The loop starts from peer-0's
/// weights, if that peer answers, and ends with the collector's result. Where peers may lie, each
/// keeps its own.
class peer_state_exchange {
public:
  /// The references must outlive it.
  peer_state_exchange(const peer_setup& setup, peer_model& own, peer_trainer& trainer,
                      communicator& comm);

  void hear(const state_request& request);
  void hear(const state_reply& reply);
  void note_restart(member other);

  bool lacks_first_weights() const { return needs_first_weights_ && own_.step == 0; }
  /// Whether, besides, there is hope of them.
  bool expects_first_weights() const;
  void do_without_first_weights();

  void pass_on(metrics_record content);

  /// For a peer that the collector has stopped. Returns whether the loop has its result.
  bool fetch_result(int collector);
  bool has_result() const { return has_result_; }

  /// For the collector.
  void offer_result(const std::map<int, peer_report>& reports);
  bool awaits_score() const { return awaited_score_.has_value(); }

private:
  void finish(weights values, int64_t step);

  const peer_setup& setup_;
  peer_model& own_;
  peer_trainer& trainer_;
  communicator& comm_;
  bool needs_first_weights_;
  std::optional<member> asked_; ///< For the result.
  std::optional<state_reply> result_;
  bool has_result_ = false;
  std::optional<int64_t> awaited_score_; ///< Its step.
};

} // namespace starling::gossip
