#pragma once

#include <starling/actors/peer/peer_core.hpp>
#include <starling/actors/protocol/parcels.hpp>

namespace starling::gossip {

/// What a peer does for an application's loop beside training. It starts from peer-0's values, if
/// that answers, and ends with the collector's result. Where peers may lie, it keeps its own.
class peer_handover {
public:
  explicit peer_handover(peer_core& core);

  /// Takes any message from a peer.
  void overhear(int rank);
  void hear(const state_request& question);
  void hear(const state_reply& answer);
  void tick();

  bool lacks_first_values() const { return lacks_first_values_ && core_.own.step == 0; }
  /// Whether, besides, there is hope of them.
  bool expects_first_values() const;
  void do_without_first_values();

  void pass_on(metrics_record content);

  /// For a peer that the collector has stopped. Returns whether it is done.
  bool fetch_result(int collector);
  bool has_result() const { return has_result_; }

  /// For the collector.
  void offer_result(const std::map<int, peer_report>& reports);
  bool awaits_score() const { return awaited_score_.has_value(); }
  /// Whether a peer has lately asked for the result.
  bool is_asked() const;

private:
  void finish(weights values, int64_t step);

  peer_core& core_;
  bool lacks_first_values_;
  state_fetcher first_borrower_;
  state_fetcher final_borrower_;
  state_source first_lender_;
  state_source final_lender_;
  std::optional<state_reply> result_;
  bool has_result_ = false;
  std::optional<int64_t> awaited_score_; ///< Its step.
  int64_t ticks_without_peer_0_ = 0;
  std::optional<int64_t> ticks_since_asked_;
};

} // namespace starling::gossip
