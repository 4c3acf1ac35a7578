#include <utility>

#include <starling/actors/dispatcher.hpp>

namespace starling {

dispatcher::dispatcher(server_core& core)
    : core_(core), offers_(static_cast<size_t>(core.workers.size())) {}

void dispatcher::start_over() {
  std::ranges::fill(offers_, offer{});
  held_.clear();
}

void dispatcher::begin() {
  advance();
  for (const auto& [worker, message] : std::exchange(held_, {}))
    take(message);
  hand_out_to_all();
}

void dispatcher::hand_out(int worker) {
  const auto& training = core_.training;
  const int64_t seq = training.seq_due(worker);
  const auto& record = training.records().at(worker);
  auto& sent = offers_.at(worker);
  if (is_over() || !core_.workers.is_live(worker) || seq <= sent.seq || seq <= record.last_seq)
    return;
  sent.first_seq = std::min(sent.first_seq, seq);
  sent.seq = seq;
  core_.out.send(member::worker(worker),
                 model{.seq = seq,
                       .version = training.version(),
                       .values = training.model(),
                       .worker_momentum = sent.lacks_momentum ? record.momentum : tensor(),
                       .continues = !sent.lacks_momentum});
}

void dispatcher::hand_out_to_all() {
  for (int worker = 0; worker < core_.workers.size(); ++worker)
    hand_out(worker);
}

void dispatcher::take(const push& message) {
  if (is_over())
    return;
  auto& training = core_.training;
  const int worker = message.head.from.rank;
  const bool is_ours = message.server_incarnation == core_.out.incarnation() &&
                       message.head.epoch == core_.out.epoch();
  const bool was_asked_for = is_ours && message.seq <= training.seq_due(worker);
  // Once a restarted server's version has caught up, work from before it would look fresh.
  auto result = is_ours ? outcome::future : outcome::stale;
  if (was_asked_for)
    result = training.judge(message, core_.workers.live());
  else
    training.count_rejection(worker, result);
  core_.host->judged({.server = core_.rank(),
                      .worker = worker,
                      .seq = message.seq,
                      .staleness = training.version() - std::max<int64_t>(0, message.version),
                      .result = result});
  if (!is_ours)
    return;
  if (result != outcome::duplicate && message.seq >= offers_.at(worker).first_seq)
    offers_.at(worker).lacks_momentum = false;
  if (result == outcome::non_finite && training.records().at(worker).rejected.at(result) == 1)
    core_.announce(message.head.from, "non_finite",
                   "sent a non-finite gradient; such gradients are counted, not used", true);
  advance();
  hand_out(worker);
  if (result == outcome::malformed || !was_asked_for)
    send_verdict(worker, message.seq, result);
  else
    repeat_last_verdict(worker);
}

void dispatcher::answer(const pull& message) {
  const int worker = message.head.from.rank;
  if (is_over())
    return;
  if (message.lacks_model) {
    start_over(worker);
    hand_out(worker);
  }
  if (message.seq > core_.training.records().at(worker).last_seq)
    send_verdict(worker, message.seq, outcome::missing);
  else
    repeat_last_verdict(worker);
}

void dispatcher::write_off(int worker) {
  core_.training.write_off(worker);
  held_.erase(worker);
}

void dispatcher::advance() {
  auto& training = core_.training;
  const int64_t round = training.seq_due(0);
  if (auto update = training.advance(core_.workers.live())) {
    update->server = core_.rank();
    if (core_.host->stepped(*update, training.model()) && !training.is_complete())
      core_.checkpoint();
  }
  if (training.seq_due(0) != round)
    hand_out_to_all();
}

void dispatcher::repeat_last_verdict(int worker) {
  const auto& record = core_.training.records().at(worker);
  send_verdict(worker, record.last_seq, record.last_outcome);
}

void dispatcher::send_verdict(int worker, int64_t seq, outcome result) {
  core_.out.send(member::worker(worker),
                 verdict{.seq = seq, .result = result, .model_seq = offers_.at(worker).seq});
}

} // namespace starling
