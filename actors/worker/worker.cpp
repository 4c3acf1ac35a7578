#include <starling/actors/worker/worker_machine.hpp>

namespace starling {

worker::worker(worker_setup setup) : lifecycle(setup.own, setup.host), setup_(std::move(setup)) {
  comm_.members().add_all(role::server, setup_.servers);
  comm_.expect_liars(role::server, setup_.lying_servers);
  if (const auto& run = setup_.with_fragments)
    fragments_.emplace(*run, setup_.sizes.parameters, comm_, now());
}

bool worker::admit(const packet& message) {
  const auto from = head_of(message).from;
  return is_from_view(message) || (fragments_ && setup_.with_fragments.value().lets_workers_own() &&
                                   from.kind == role::worker && current() != phase::ended);
}

void worker::on_change(const view_change& change) {
  if (fragments_)
    fragments_->note(change);
  session_->note(change);
  if (change.has_restarted)
    exchange_.note_restart(change.who);
}

void worker::on_message(packet& message) {
  if (head_of(message).from.kind == role::server) {
    exchange_.hear(message);
    session_->hear(message);
    if (const auto* call = std::get_if<fragment_call>(&message))
      take(*call);
  }
  if (!fragments_)
    return;
  if (session_->round() == 0) // A new primary may have a round of the same number as the last.
    fragments_->begin(0);
  fragments_->hear(message);
}

void worker::on_tick() {
  session_->tick();
  exchange_.tick();
  if (fragments_ && current() != phase::stopping)
    fragments_->tick();
}

void worker::on_local(input& next) {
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

void worker::send_in_fragments(push& whole, size_t size, bool is_as_announced) {
  const bool is_idle = whole.loop && whole.loop->is_idle;
  const bool is_finite = fragments_.value().finish(is_idle ? 0 : size, whole.gradient,
                                                   whole.examples, is_as_announced);
  if (!is_idle)
    whole.gradient = tensor::of(std::array{is_finite ? 0.0F : NAN});
}

void worker::review() {
  if (departure_) { // The state that the loop has left behind may be the only one of its step.
    if (may_leave() && (session_->decision() || !exchange_.is_sending_state()))
      depart(departure_.value());
    return;
  }
  if (may_donate())
    exchange_.answer_request(session_->round());
  if (const auto& decision = session_->decision(); decision && current() != phase::stopping) {
    end_ = *decision;
    enter(phase::stopping);
  }
  if (current() != phase::stopping)
    work();
  else if (end_.status == run_status::finished
               ? exchange_.conclude(has_lasted(comm_.timing().join_timeout))
               : may_leave())
    depart(end_);
}

bool worker::may_leave() {
  const int64_t since = winding_down_since_.emplace(winding_down_since_.value_or(comm_.age()));
  return wind_down() || comm_.timing().outlasts(comm_.age() - since, comm_.timing().timeout);
}

void worker::on_failure(const std::string& reason) {
  depart({.status = run_status::failed, .reason = to_string(comm_.self()) + ": " + reason});
}

void worker::depart(const ending& end) {
  const leave farewell{
      .status = end.status, .reason = end.reason_or_status(), .has_quit = end.has_quit};
  comm_.send_to_all(role::server, farewell);
  checkpoint();
  finish({.end = end}, farewell);
}

std::unique_ptr<state_machine> make_worker(worker_setup setup) {
  return (setup.streamed ? make_stream_worker : make_round_worker)(std::move(setup));
}

} // namespace starling
