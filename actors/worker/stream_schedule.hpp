#pragma once

#include <starling/actors/worker/stream_lane.hpp>

namespace starling {

/// Says when a streaming worker sends a fragment, merges one, takes a step or waits.
///
/// With H local steps and P fragments, fragment p is due when the worker's *clock* is (p + 1)H/P
/// into a step of the run, or sooner if the server calls for it. With `auto` ones it is due as soon
/// as few enough are under way, so the link itself sets the pace. At the end of the run all are due
/// at once, and no local step is left out.
class stream_schedule {
public:
  /// The references must outlive it.
  stream_schedule(const training_settings& run, const std::vector<stream_lane>& lanes)
      : run_(run), stream_(run.streaming.value()), lanes_(lanes) {}

  /// In local steps, with those that this worker has missed.
  int64_t clock() const { return clock_; }
  /// The same without the rounds that were lost.
  int64_t position() const;
  double learning_rate(const config::optimizer_table& inner) const;

  void note_step(duration took);
  /// It took the trainer so long to hand the fragment over.
  void note_send(duration took);
  void set_clock(int64_t local_steps) { clock_ = local_steps; }
  /// Moves the clock up to where the run is.
  void catch_up(int64_t server_clock);

  /// The loop has ended, so all that is left is due.
  void drain();
  bool is_drained() const;
  /// For a push that has just been made: whether it is the last of a loop that ends the run.
  bool take_last_word();

  bool may_merge(const stream_lane& own) const;
  std::optional<size_t> due_fragment(duration now) const;
  bool may_step() const;

private:
  int64_t next_round() const;
  const stream_lane& next_lane() const { return lanes_[stream_.index_of(next_round())]; }
  /// The step of the run that `next_round` goes into, from 0.
  int64_t next_step() const;
  int64_t usual_due(int64_t round) const;
  int64_t due(int64_t round) const;
  bool is_closing() const;
  bool has_room() const;
  bool has_unsent_steps() const;

  const training_settings& run_;
  const stream_settings& stream_;
  const std::vector<stream_lane>& lanes_;
  int64_t clock_ = 0;
  bool is_draining_ = false;
  bool has_stepped_ = false;
  bool owes_last_word_ = false;
  duration computing_{}; ///< These two are since the last push.
  int64_t steps_ = 0;
  std::optional<duration> send_cost_;
};

} // namespace starling
