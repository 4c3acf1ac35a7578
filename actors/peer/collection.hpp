#pragma once

#include <set>

#include <starling/actors/peer/peer_core.hpp>

namespace starling::gossip {

/// How the peers' models come together, for each measurement and for the result. Every peer reports
/// to the lowest rank that answers, so any can be the collector, and training never waits for it.
class collection {
public:
  explicit collection(peer_core& core) : core_(core) {}

  /// Replaces any earlier one that has not arrived.
  void submit(peer_report own);

  void hear(peer_report theirs);
  void hear(const roll_call& message);
  void tick();

  /// Passes over a collector that is known to be gone, and hands on the measurements that are
  /// whole.
  void advance();

  int collector() const { return collector_; }

  /// Whether this peer has finished, and is the collector.
  bool is_concluding() const { return is_final() && collector_ == core_.rank(); }

  /// For a peer that has been told to stop: whether it is to leave without a merged model, since
  /// its collector trains on or takes too long.
  bool is_stop_unanswered() const;

  /// For the collector, once its own is among them: the final reports, when every peer has sent one
  /// or is silent.
  std::optional<std::map<int, peer_report>> final_reports() const;

private:
  struct pending_survey {
    std::map<int, peer_report> reports;
    duration completed{}; ///< When the last came.
    int64_t ticks = 0;
  };

  bool is_final() const { return own_ && own_->mark == peer_report::final_mark; }
  bool is_interrupted() const { return own_ && own_->is_interrupted; }
  duration stop_limit() const;
  void call(int rank, roll_call message = {});
  void forget_interrupted();
  void turn_to(int collector);
  void call_the_roll();
  bool is_there(int rank) const;
  bool is_whole(const pending_survey& next) const;
  void publish(int64_t mark, const pending_survey& next);

  peer_core& core_;

  int collector_ = 0;
  std::optional<peer_report> own_; ///< Until it has arrived; the final one for good.
  int64_t silent_ticks_ = 0;
  bool may_resend_ = false; ///< Once for each question.

  std::map<int64_t, pending_survey> surveys_; ///< By mark.
  std::map<int, int64_t> newest_marks_;
  int64_t published_mark_ = 0;
  std::set<int> absent_;                ///< From the last measurement, and so not waited for.
  std::map<int, int64_t> called_ticks_; ///< How long each has left the roll call unanswered.
  int64_t concluding_ticks_ = 0;

  int64_t interrupted_ticks_ = 0;
  std::set<int> training_on_; ///< Those that were not told to stop when this peer was.
};

} // namespace starling::gossip
