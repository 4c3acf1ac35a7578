// How a server ends a run, or its own part in one.

#include <utility>

#include <fmt/format.h>

#include <starling/actors/server/server_machine.hpp>

namespace starling {
namespace {

/// After Ctrl-C, the user is waiting: a frozen worker gets this long to acknowledge the stop.
constexpr duration hurried_farewell = std::chrono::seconds(1);

} // namespace

stop server::final_word() const {
  return {.status = end_.status, .reason = end_.reason};
}

/// Applications take longer than others: they fetch the final model, and one of them scores it.
bool server::has_said_farewell() const {
  const auto is_failing = [&](member worker) { return failing_workers_.contains(worker); };
  const bool has_workers =
      has_lasted(comm_.timing().tick)
          ? !std::ranges::all_of(comm_.members().live_others(role::worker), is_failing)
          : workers_.live() > 0;
  const bool is_patient = has_workers && is_application_ && end_.status == run_status::finished;
  return (!has_workers && comm_.members().live(role::server) == 1) || now() >= hurried_until_ ||
         has_lasted(is_patient ? comm_.timing().join_timeout : comm_.timing().timeout);
}

void server::fail(std::string reason) {
  stop_run({.status = run_status::failed, .reason = std::move(reason)});
}

void server::on_failure(const std::string& reason) {
  is_sound_ = false;
  ending end{.status = run_status::failed, .reason = to_string(comm_.self()) + ": " + reason};
  if (comm_.members().live(role::server) > 1)
    resign(std::move(end));
  else
    stop_run(std::move(end));
}

/// The workers that are left get a timeout to send their state, which may be the only one.
void server::review_desertion() {
  if (!desertion_ && workers_.is_deserted())
    desertion_ = workers_.early_end();
  if (desertion_ && (dispatcher_->wind_down() || workers_.live() == 0 ||
                     (current() != phase::training && has_lasted(comm_.timing().timeout))))
    end_early(*desertion_);
}

void server::end_early(ending end) {
  if (end.status == run_status::finished && !training_.is_complete()) {
    if (training_.steps() != endless)
      announce({event_kind::ended_early, comm_.self(),
                fmt::format("ends the run at step {} of {}, since the workers' loops have ended",
                            training_.version(), training_.steps())});
    training_.end_here();
  }
  stop_run(std::move(end));
}

void server::on(const halt& order) {
  const bool may_train = current() == phase::training || current() == phase::paused;
  if (may_train && !halt_order_ && !dispatcher_->wind_down())
    halt_order_ = order;
  else
    obey(order);
}

/// A replica that is busy or frozen gets a timeout to send the state for the last checkpoint.
void server::review_halt() {
  if (current() >= phase::stopping || dispatcher_->wind_down() ||
      comm_.timing().outlasts(idle_ticks_since_halt_, comm_.timing().timeout))
    obey(std::exchange(halt_order_, std::nullopt).value());
}

void server::obey(const halt& order) {
  if (current() == phase::ended)
    return;
  if (current() == phase::stopping) {
    report_result();
  } else if (order.spares_workers || !leader_epoch_) {
    resign(order.end);
  } else {
    stop_run(order.end);
    wake_at(hurried_until_ = now() + hurried_farewell);
  }
}

/// Ends the run for everyone.
void server::stop_run(ending end) {
  if (current() >= phase::stopping)
    return;
  const bool is_at_the_end = end.status == run_status::finished;
  end_ = is_at_the_end ? host_->judge_end(training_.version()) : std::move(end);
  enter(phase::stopping);
  dispatcher_->start_over();
  comm_.send_to_all(role::server, final_word());
  // A worker that was given up as lost may yet read this, and then need not wait for the server.
  for (const auto worker : comm_.members().others(role::worker))
    if (comm_.members().is_live(worker) || comm_.members().state(worker) == presence::lost)
      comm_.send(worker, final_word());
}

/// Ends the run for this server alone.
void server::resign(ending end) {
  end_ = std::move(end);
  replication_->retire();
  comm_.send_to_all(role::server, leave{.status = end_.status, .reason = end_.reason_or_status()});
  report_result();
}

bool server::can_checkpoint() const {
  return is_sound_ && !training_.divergence() && training_.progress() > 0;
}

void server::report_result() {
  if (can_checkpoint() && training_.version() > 0)
    checkpoints_.checkpoint();
  const bool has_missed_the_end =
      end_.status == run_status::finished &&
      (!leader_epoch_ || !training_.is_complete() || replication_->is_busy());
  auto states = comm_.members().final_states(role::worker);
  for (auto& [rank, state] : states) // It may have trained for an earlier server.
    if (state == presence::absent && training_.records().at(rank).applied > 0)
      state = presence::lost;
  finish({.end = end_,
          .rank = comm_.self().rank,
          .is_spare = (!leader_epoch_ && replication_->is_overruled()) || has_missed_the_end,
          .is_backup = !leader_epoch_,
          .final_model = training_.model(),
          .other_tensors = states_.kept().other_tensors,
          .steps = training_.version(),
          .examples = training_.examples(),
          .bytes_up = checkpoints_.bytes_up(),
          .bytes_down = checkpoints_.bytes_down(),
          .staleness_bound = training_.rule().bound(),
          .records = training_.records(),
          .states = std::move(states),
          .server_states = comm_.members().final_states(role::server),
          .forgotten = training_.forgotten(),
          .drifts = replication_->drifts()});
}

} // namespace starling
