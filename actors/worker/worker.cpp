#include <starling/actors/protocol/lifecycle.hpp>
#include <starling/actors/worker/contributor.hpp>
#include <starling/actors/worker/median_session.hpp>
#include <starling/actors/worker/primary_session.hpp>
#include <starling/actors/worker/state_exchange.hpp>
#include <starling/actors/worker/worker.hpp>

namespace starling {
namespace {

/// Takes a worker through the phases of a run. Its session deals with the servers, and its
/// contributor with the trainer.
class worker : public lifecycle {
public:
  explicit worker(worker_setup setup) : lifecycle(setup.own, setup.host), setup_(std::move(setup)) {
    comm_.members().add_all(role::server, setup_.servers);
    comm_.expect_liars(role::server, setup_.lying_servers);
    if (setup_.lying_servers > 0)
      session_ = std::make_unique<median_session>(setup_, comm_);
    else
      session_ = std::make_unique<primary_session>(setup_, comm_);
  }

private:
  void on_change(const view_change& change) override {
    session_->note(change);
    if (change.has_restarted)
      exchange_.note_restart(change.who);
  }

  void on_message(packet& message) override {
    exchange_.hear(message);
    session_->hear(message);
  }

  void on_tick() override {
    session_->tick();
    exchange_.tick();
  }

  void on_local(input& next) override {
    if (auto* result = std::get_if<contribution>(&next))
      take(std::move(*result));
    else if (auto* record = std::get_if<metrics_record>(&next))
      exchange_.pass_on(std::move(*record));
    else if (auto* saved = std::get_if<saved_loop>(&next))
      take(std::move(*saved));
    else if (const auto* wish = std::get_if<deal_wish>(&next))
      exchange_.pass_on(*wish);
    else if (const auto* order = std::get_if<halt>(&next))
      departure_ = departure_.value_or(order->end);
  }

  void take(saved_loop saved) {
    // Only a server that has asked for it can use a state from before its time.
    const bool is_of_use = session_->round() > 0 || exchange_.take_recovery_request();
    saved.state.place = contributor_.place();
    if (current() == phase::stopping || (is_of_use && contributor_.is_current(saved)))
      exchange_.pass_on(std::move(saved.state));
  }

  void take(contribution result) {
    if (current() != phase::training || !session_->is_computing()) {
      contributor_.drop(result);
    } else if (auto gradient = contributor_.take(std::move(result), comm_.bytes_sent())) {
      gradient->time = {.computing = take_microseconds(), .waiting = std::exchange(waited_, 0)};
      session_->submit(std::move(*gradient));
    }
  }

  /// Since the last call, or 0.
  int64_t take_microseconds() {
    return (now() - std::exchange(clocked_at_, now()).value_or(now())) /
           std::chrono::microseconds(1);
  }

  void review() override {
    if (departure_) { // The state that the loop has left behind may be the only one of its step.
      if (session_->decision() || !exchange_.is_sending_state())
        depart(*departure_);
      return;
    }
    // Between two pushes, the states of two loops in the same round could differ. Within a round
    // of local steps they do anyway.
    if (!contributor_.is_busy() || setup_.filter.local_steps > 1)
      exchange_.answer_request(session_->round());
    auto next = session_->decision() ? std::nullopt : session_->next_job();
    // This comes before a new job, which leaves the state of that time behind.
    if (session_->take_checkpoint_notice())
      contributor_.checkpoint();
    if (const auto& decision = session_->decision(); decision && current() != phase::stopping) {
      end_ = *decision;
      enter(phase::stopping);
    }
    if (current() == phase::stopping) {
      if (end_.status != run_status::finished ||
          exchange_.conclude(has_lasted(comm_.timing().join_timeout)))
        depart(end_);
    } else if (next) {
      enter(phase::training);
      waited_ += take_microseconds();
      contributor_.begin(std::move(*next), comm_.bytes_sent());
    }
  }

  void on_failure(const std::string& reason) override {
    depart({.status = run_status::failed, .reason = to_string(comm_.self()) + ": " + reason});
  }

  void depart(const ending& end) {
    const leave farewell{
        .status = end.status, .reason = end.reason_or_status(), .has_quit = end.has_quit};
    comm_.send_to_all(role::server, farewell);
    contributor_.checkpoint();
    finish({.end = end}, farewell);
  }

  worker_setup setup_;
  contributor contributor_{setup_, own_trainer()};
  worker_state_exchange exchange_{setup_, comm_, own_trainer()};
  std::unique_ptr<server_session> session_;
  std::optional<ending> departure_; ///< Once its node has told it to leave.
  std::optional<duration> clocked_at_;
  int64_t waited_ = 0;
  ending end_; ///< Once the servers have decided it.
};

} // namespace

std::unique_ptr<state_machine> make_worker(worker_setup setup) {
  return std::make_unique<worker>(std::move(setup));
}

} // namespace starling
