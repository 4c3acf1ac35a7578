#include <starling/actors/protocol/fragment_exchange.hpp>
#include <starling/actors/protocol/lifecycle.hpp>
#include <starling/actors/worker/contributor.hpp>
#include <starling/actors/worker/median_session.hpp>
#include <starling/actors/worker/primary_session.hpp>
#include <starling/actors/worker/server_replica.hpp>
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
    if (const auto& run = setup_.with_fragments)
      fragments_.emplace(*run, setup_.sizes.parameters, comm_, now());
  }

private:
  bool admit(const packet& message) override {
    const auto from = head_of(message).from;
    return is_from_view(message) ||
           (fragments_ && setup_.with_fragments.value().lets_workers_own() &&
            from.kind == role::worker && current() != phase::ended);
  }

  void on_change(const view_change& change) override {
    if (fragments_)
      fragments_->note(change);
    session_->note(change);
    if (change.has_restarted)
      exchange_.note_restart(change.who);
  }

  void on_message(packet& message) override {
    if (head_of(message).from.kind == role::server) {
      exchange_.hear(message);
      session_->hear(message);
    }
    if (!fragments_)
      return;
    if (session_->round() == 0) // A new primary may have a round of the same number as the last.
      fragments_->begin(0);
    fragments_->hear(message);
  }

  void on_tick() override {
    session_->tick();
    exchange_.tick();
    if (fragments_ && current() != phase::stopping)
      fragments_->tick();
  }

  void on_local(input& next) override {
    if (auto* result = std::get_if<contribution>(&next))
      take(std::move(*result));
    else if (const auto* bucket = std::get_if<early_bucket>(&next))
      take(*bucket);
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

  void take(const early_bucket& bucket) {
    if (!fragments_ || current() != phase::training || !session_->is_computing())
      return;
    const size_t size = bucket.gradient.size();
    const auto part = fragments_->layout_of(size).bucket(bucket.index);
    if (const auto payload = contributor_.take_early(bucket, part))
      fragments_->add_early(size, bucket.index, *payload, bucket.examples);
  }

  void take(contribution result) {
    const bool is_as_announced = result.is_as_announced;
    if (current() != phase::training || !session_->is_computing()) {
      contributor_.drop(result);
    } else if (auto gradient = contributor_.take(std::move(result), comm_.bytes_sent())) {
      gradient->time = {.computing = take_microseconds(), .waiting = std::exchange(waited_, 0)};
      if (fragments_)
        send_in_fragments(*gradient, is_as_announced);
      session_->submit(std::move(*gradient));
    }
  }

  void send_in_fragments(push& whole, bool is_as_announced) {
    const bool is_idle = whole.loop && whole.loop->is_idle;
    const bool is_finite = fragments_.value().finish(
        is_idle ? 0 : contributor_.trained_size(), whole.gradient, whole.examples, is_as_announced);
    if (!is_idle)
      whole.gradient = tensor::of(std::array{is_finite ? 0.0F : NAN});
  }

  /// Gives a job the values that the server has left out.
  void complete(job& work) {
    const auto& run = setup_.with_fragments.value();
    auto& values = work.values.parameters;
    const auto& [staged, optimizer] = work.exchanged;
    fragments_.value().begin(work.known.next_seq);
    if (staged)
      values = fragments_.value().take_aggregate(staged->attempt).value();
    if (run.site == update_site::server && staged)
      values = replica_.value().step(values, *staged);
    else if (run.site == update_site::server)
      replica_.emplace(run, values.to(setup_.where), optimizer);
    else if (run.optimizer.clip && !values.empty())
      values = kernels::scaled(kernels::clip_factor(values, *run.optimizer.clip), values);
    if (work.brief)
      work.brief->owns_aggregate = staged && run.site == update_site::replicas;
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
      if (fragments_)
        complete(*next);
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
  std::optional<fragment_exchange> fragments_;
  std::optional<server_replica> replica_;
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
