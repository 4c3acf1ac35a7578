#include <starling/actors/worker/state_exchange.hpp>

namespace starling {

void worker_handover::hear(const packet& message) {
  if (!setup_.loop)
    return;
  const auto from = head_of(message).from;
  if (const auto* question = std::get_if<state_request>(&message); question && !question->is_final)
    first_.answer(setup_.out, *question, {.values = setup_.loop->first});
  else if (const auto* answer = std::get_if<state_reply>(&message))
    take(*answer);
  else if (const auto* order = std::get_if<stop>(&message); order != nullptr &&
                                                            order->status == run_status::finished &&
                                                            finishers_.insert(from).second)
    final_.ask(setup_.out, from);
  if (finishers_.contains(from))
    silent_ticks_ = 0;
}

void worker_handover::tick() {
  if (!ticks_)
    return;
  ++*ticks_;
  ++silent_ticks_;
  for (const auto server : finishers_)
    if (!has_handed_over_)
      final_.ask(setup_.out, server);
}

void worker_handover::take(const state_reply& answer) {
  if (auto values = has_handed_over_ ? std::nullopt : final_.take(answer);
      values && !values->parameters.empty()) {
    models_.push_back(std::move(*values));
    steps_.push_back(answer.step);
    score_requests_ += answer.wants_score ? 1 : 0;
  }
}

void worker_handover::hand_over() {
  using enum assignment::purpose;
  assignment last{.values = models_.size() == 1 ? models_.front() : median_of(models_, 0).value(),
                  .step = lower_median(steps_),
                  .what = score};
  if (score_requests_ > setup_.lying_servers) {
    awaited_score_ = last.step;
    setup_.computer->assign(last);
  }
  last.what = finish;
  last.bytes_sent = setup_.out.bytes_sent();
  setup_.computer->assign(std::move(last));
  models_.clear();
  has_handed_over_ = true;
}

void worker_handover::pass_on(metrics_record content) {
  if (content.is_score && content.step == awaited_score_)
    awaited_score_.reset();
  const user_metrics message{.number = ++remarks_, .content = std::move(content)};
  for (int rank = 0; rank < setup_.servers; ++rank)
    setup_.out.send(member::server(rank), message);
}

bool worker_handover::conclude() {
  if (!setup_.loop)
    return true;
  const auto ticks = ticks_.emplace(ticks_.value_or(0));
  if (std::ssize(models_) > 2 * int64_t{setup_.lying_servers})
    hand_over();
  const auto& timing = setup_.timing;
  if (!timing.outlasts(silent_ticks_, timing.timeout) &&
      !timing.outlasts(ticks, timing.join_timeout))
    return has_handed_over_ && !awaited_score_;
  if (!has_handed_over_)
    setup_.host->happened({.kind = event_kind::incomplete,
                           .subject = setup_.out.self(),
                           .text = "has not received the final model, and keeps the last that it "
                                   "had; the server's model.safetensors is the result",
                           .is_trouble = true});
  return true;
}

} // namespace starling
