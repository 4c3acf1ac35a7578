#pragma once

#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/server/data_dealer.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/actors/server/state_keeper.hpp>

namespace starling {

/// Saves and restores all of a server's state: its pipeline, what it holds for the loops, and the
/// counts of the run's bytes, which this class keeps.
class checkpointer {
public:
  /// The references must outlive it.
  checkpointer(pipeline& training, data_dealer& dealer, state_keeper& states, communicator& comm,
               observer& host)
      : training_(training), dealer_(dealer), states_(states), comm_(comm), host_(host) {}

  saved_state save() const;
  /// Throws `std::runtime_error` if the state is not of this run.
  void restore(const saved_state& in);

  /// Has the host write a checkpoint.
  void checkpoint();
  int64_t last_step() const { return last_step_; }

  /// The term of the primary that made the model: see election.hpp.
  int64_t term() const { return term_; }

  /// Models that this server makes from now on are of that term.
  void enter_term(int64_t term) { own_term_ = term; }

  void note_new_model() { term_ = std::max(term_, own_term_); }

  /// Where replicas take the steps, the model is older than the dealer's cursor. This is the place
  /// in the data that goes with the model.
  void hold_data_at(data_cursor::mark place) { held_data_ = std::move(place); }
  const data_cursor::mark& held_data() const { return held_data_; }

  /// Takes any message from a worker.
  void count_upload(const packet& message);

  void forget(member worker) { uploads_.erase(worker); }

  /// What a worker has sent in its present incarnation.
  uint64_t bytes_from(member worker) const;
  uint64_t bytes_up() const { return bytes_up_; }
  uint64_t bytes_down() const { return bytes_down_offset_ + comm_.bytes_sent(); }

private:
  struct upload {
    uint64_t incarnation = 0;
    uint64_t bytes = 0;
  };

  pipeline& training_;
  data_dealer& dealer_;
  state_keeper& states_;
  communicator& comm_;
  observer& host_;
  data_cursor::mark held_data_;
  int64_t last_step_ = 0;
  int64_t term_ = 0;
  int64_t own_term_ = 0;
  std::map<member, upload> uploads_;
  uint64_t bytes_up_ = 0; ///< Past incarnations included.
  uint64_t bytes_down_offset_ = 0;
};

} // namespace starling
