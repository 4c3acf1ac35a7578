#pragma once

#include <starling/actors/algorithms/mixing/peer_model.hpp>
#include <starling/actors/peer/peer.hpp>

namespace starling::gossip {

/// Gives a peer's trainer its assignments.
class peer_trainer {
public:
  /// The references must outlive it.
  peer_trainer(const peer_setup& setup, const peer_model& own, const communicator& comm,
               trainer& computer)
      : setup_(setup), own_(own), comm_(comm), computer_(computer), last_id_(comm.incarnation()) {}

  /// Has the trainer compute that batch at the model as it is now.
  void assign(int64_t batch) {
    // Without shards, a built-in trainer takes its batches from epochs that no other peer has.
    if (setup_.gossip->open && !setup_.loop)
      batch += int64_t{comm_.self().rank} << 32U;
    computer_.assign({.batch = batch * setup_.filter.local_steps,
                      .values = own_.values,
                      .id = ++last_id_,
                      .step = own_.step,
                      .checkpoints = checkpoints_,
                      .bytes_sent = comm_.bytes_sent(),
                      .brief = loop_brief{.is_main = is_main_}});
  }

  /// Returns whether this is the answer to the last assignment.
  bool accept(const contribution& result) {
    if (result.id == last_id_)
      total_time_ += step_time_ = result.took;
    return result.id == last_id_;
  }

  /// How long the last gradient took.
  duration step_time() const { return step_time_; }

  duration total_time() const { return total_time_; }

  /// Has an application's loop evaluate the peers' merged model. Returns false if it cannot.
  bool score(const merged_model& merged) {
    if (!setup_.loop || !setup_.loop->can_score)
      return false;
    computer_.assign(
        {.values = merged.model, .step = merged.step, .what = assignment::purpose::score});
    return true;
  }

  /// Gives an application's loop the run's result.
  void finish(weights values, int64_t step) {
    computer_.assign({.values = std::move(values),
                      .step = step,
                      .what = assignment::purpose::finish,
                      .bytes_sent = comm_.bytes_sent(),
                      .brief = loop_brief{.is_main = is_main_}});
  }

  void note_collector(int rank) { is_main_ = rank == comm_.self().rank; }
  void note_checkpoint() { ++checkpoints_; }

private:
  const peer_setup& setup_;
  const peer_model& own_;
  const communicator& comm_;
  trainer& computer_;
  uint64_t last_id_;
  int64_t checkpoints_ = 0;
  duration step_time_{};
  duration total_time_{};
  bool is_main_ = comm_.self().rank == 0;
};

} // namespace starling::gossip
