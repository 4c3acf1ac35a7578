#pragma once

#include <starling/actors/protocol/fragment_exchange.hpp>
#include <starling/actors/protocol/lifecycle.hpp>
#include <starling/actors/worker/server_session.hpp>
#include <starling/actors/worker/state_exchange.hpp>

namespace starling {

/// Takes a worker through the phases of a run. Its session deals with the servers, and a subclass
/// with the trainer.
class worker : public lifecycle {
protected:
  explicit worker(worker_setup setup);

  /// Hands a push's `size` values to their owners, and leaves only whether they were finite.
  void send_in_fragments(push& whole, size_t size, bool is_as_announced);

  worker_setup setup_;
  worker_state_exchange exchange_{setup_, comm_, own_trainer()};
  std::unique_ptr<server_session> session_; ///< The subclass makes it.
  std::optional<fragment_exchange> fragments_;

private:
  virtual void take(contribution result) = 0;
  virtual void take(const early_bucket& /*bucket*/) {}
  virtual void take(const fragment_call& /*call*/) {}
  virtual void take(saved_loop saved) = 0;
  /// Whether a loop may now be asked for its state.
  virtual bool may_donate() const { return true; }
  /// Gives the trainer whatever it can do next.
  virtual void work() = 0;
  virtual void checkpoint() = 0;
  /// The worker is to leave a run that is not over. Returns whether a checkpoint would now hold all
  /// its work.
  virtual bool wind_down() { return true; }

  bool admit(const packet& message) override;
  void on_change(const view_change& change) override;
  void on_message(packet& message) override;
  void on_tick() override;
  void on_local(input& next) override;
  void review() override;
  void on_failure(const std::string& reason) override;
  bool may_leave();
  void depart(const ending& end);

  std::optional<ending> departure_; ///< Once its node has told it to leave.
  std::optional<int64_t> winding_down_since_;
  ending end_; ///< Once the servers have decided it.
};

std::unique_ptr<state_machine> make_round_worker(worker_setup setup);
std::unique_ptr<state_machine> make_stream_worker(worker_setup setup);

} // namespace starling
