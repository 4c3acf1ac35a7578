#pragma once

#include <starling/actors/peer/neighbourhood.hpp>
#include <starling/actors/peer/peer_trainer.hpp>

namespace starling::gossip {

/// How the peers' models come together, for each measurement and for the result. Every peer reports
/// to the lowest rank that answers, so any peer can be the collector. Training never waits for it.
class collection {
public:
  /// The references must outlive it.
  collection(const peer_setup& setup, const peer_model& own, const neighbourhood& others,
             peer_trainer& trainer, communicator& comm)
      : keys_(*setup.gossip),
        host_(*setup.host),
        model_(own),
        neighbours_(others),
        trainer_(trainer),
        comm_(comm) {}

  /// Whether a report for a measurement may be sent now. After a report that was slow to arrive,
  /// the peer skips some, and so leaves most of the link to training.
  bool has_room_for_measurement() const { return rest_ticks_ == 0; }

  /// Replaces any earlier report that has not arrived.
  void submit(peer_report own, duration now);
  void hear(peer_report theirs, duration now);
  void hear(const roll_call& message);
  void note_restart(int other);
  void forget(int other);
  void tick();

  /// Passes over a collector that is known to be gone, and hands on the measurements that are
  /// whole.
  void advance(duration now);

  int collector() const { return collector_; }

  /// Whether this peer has finished, and is the collector.
  bool is_concluding() const { return is_final() && collector_ == rank(); }

  /// For a peer that has been told to stop: whether it is to leave without a merged model, since
  /// its collector trains on or takes too long.
  bool is_stop_unanswered() const;

  /// For a collector that has finished: the final reports, once every peer has sent one or is
  /// silent.
  std::optional<std::map<int, peer_report>> final_reports() const;

private:
  /// The reports for one mark.
  struct measurement {
    std::map<int, peer_report> reports;
    duration completed{}; ///< When the last came.
    int64_t idle_ticks = 0;
  };

  int rank() const { return comm_.self().rank; }
  bool is_final() const { return own_ && own_->mark == peer_report::final_mark; }
  bool is_interrupted() const { return own_ && own_->is_interrupted; }
  duration stop_limit() const;
  void call(int other, bool is_answer = false);
  void call_earlier_ranks();
  int next_collector() const;
  void turn_to(int collector);
  void watch_report();
  void forget_interrupted();
  void call_the_roll();
  bool is_there(int other) const;
  bool is_whole(const measurement& next) const;
  void publish(int64_t mark, const measurement& next, duration now);

  const settings& keys_;
  observer& host_;
  const peer_model& model_;
  const neighbourhood& neighbours_;
  peer_trainer& trainer_;
  communicator& comm_;
  duration now_{}; ///< Of the last report or `advance`.

  int collector_ = 0;
  std::optional<peer_report> own_; ///< Until it has arrived. The final one stays.
  int64_t rest_ticks_ = 0;

  std::map<int64_t, measurement> measurements_; ///< By mark.
  std::map<int, int64_t> newest_marks_;
  int64_t published_mark_ = 0;
  std::set<int> absent_; ///< From the last measurement, and so not waited for.
  std::set<int> called_;
  int64_t concluding_ticks_ = 0;
  int64_t interrupted_ticks_ = 0;
  std::map<int, int64_t> interrupted_at_; ///< This peer's age when each such report came.
  std::set<int> training_on_;             ///< Those that were not told to stop when this peer was.
};

} // namespace starling::gossip
