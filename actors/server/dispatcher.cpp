#include <utility>

#include <starling/actors/server/dispatcher.hpp>

namespace starling {

dispatcher::dispatcher(server_core& core, replication& others)
    : core_(core),
      others_(others),
      offers_(static_cast<size_t>(core.workers.size())),
      changes_(core.training.codecs().download),
      sample_(core.training.given().sample) {}

void dispatcher::start_over() {
  std::ranges::fill(offers_, offer{});
  held_ = {};
  open_round_ = 0;
}

void dispatcher::begin() {
  may_take_held_ = true;
  advance();
  hand_out_to_all();
}

std::optional<int64_t> dispatcher::turn_of(int worker) const {
  return sample_ ? sample_->turn_of(worker, core_.training.round()) : 0;
}

bool dispatcher::is_over() const {
  return core_.training.divergence() || (core_.training.is_complete() && !others_.is_busy());
}

// The first who can, once it is due. The final model is scored when it is fetched.
bool dispatcher::claims_score(int worker) {
  const int64_t version = core_.training.version();
  if (!core_.application || !core_.scorers.contains(worker) ||
      version / core_.application->score_every <= scored_version_ / core_.application->score_every)
    return false;
  scored_version_ = version;
  return true;
}

void dispatcher::hand_out(int worker) {
  const auto& training = core_.training;
  const int64_t seq = training.seq_due(worker);
  const auto& record = training.records().at(worker);
  auto& sent = offers_.at(worker);
  // Other servers may need the gradient that this one has already.
  const bool is_needed =
      (seq > record.last_seq && !training.is_seated(worker)) || others_.has_rivals();
  const auto turn = turn_of(worker);
  if (is_over() || !core_.workers.is_live(worker) || seq <= sent.seq || !is_needed || !turn ||
      sent.copy.is_waiting())
    return;
  sent.first_seq = std::min(sent.first_seq, seq);
  sent.seq = seq;
  model next{.seq = seq,
             .version = training.version(),
             .values = training.model(),
             .worker_momentum = sent.lacks_momentum ? record.momentum : tensor(),
             .continues = !sent.lacks_momentum,
             .turn = *turn,
             .kept_seq = record.kept_seq,
             .checkpoint = core_.checkpoint_step,
             .wants_score = claims_score(worker)};
  record.masks.attach_to(next);
  if (training.given().compressed.sends_changes)
    sent.copy.offer(changes_.shrink(next, sent.copy.acknowledged()));
  core_.out.send(member::worker(worker), std::move(next));
}

void dispatcher::hand_out_to_all() {
  for (int worker = 0; worker < core_.workers.size(); ++worker)
    hand_out(worker);
}

// Once a restarted server's version has caught up, work from before it would look fresh. Among
// rivals a gradient belongs to a round, whichever of them handed that out.
bool dispatcher::is_ours(const push& message) const {
  return others_.has_rivals() || (message.server_incarnation == core_.out.incarnation() &&
                                  message.head.epoch == core_.out.epoch());
}

// A worker outside the sample has no say in this round, but may yet be asked to stand in.
bool dispatcher::is_early(const push& message) const {
  const auto& training = core_.training;
  return (others_.has_rivals() && (others_.is_busy() || message.seq > training.round())) ||
         (!is_asked(message.head.from.rank) && message.version >= training.version());
}

void dispatcher::hold(const push& message) {
  held_.add(message.head.from.rank, message.seq, message);
}

void dispatcher::take(const push& message) {
  if (is_early(message))
    hold(message);
  else
    judge(message);
  take_held();
}

void dispatcher::take_held() {
  while (std::exchange(may_take_held_, false)) {
    for (const auto& message : held_.all()) {
      if (is_early(message))
        continue;
      held_.forget(message.head.from.rank);
      judge(message);
    }
  }
}

void dispatcher::judge(const push& message) {
  if (is_over())
    return;
  auto& training = core_.training;
  const int worker = message.head.from.rank;
  const bool was_asked_for = is_ours(message) && message.seq <= training.seq_due(worker);
  auto result = is_ours(message) ? outcome::future : outcome::stale;
  if (was_asked_for)
    result = training.judge(message, core_.workers.live());
  else
    training.count_rejection(worker, result);
  core_.host->judged({.server = core_.rank(),
                      .worker = worker,
                      .seq = message.seq,
                      .staleness = training.version() - std::max<int64_t>(0, message.version),
                      .result = result});
  if (!is_ours(message))
    return;
  auto& sent = offers_.at(worker);
  if (result != outcome::duplicate && message.seq >= sent.first_seq)
    sent.lacks_momentum = false;
  if (!others_.has_rivals()) // A push to several servers cannot name the model of each.
    sent.copy.acknowledge(message.held);
  if (message.seq >= sent.seq)
    sent.copy.stop_waiting();
  if (result == outcome::non_finite && training.records().at(worker).rejected.at(result) == 1)
    core_.announce(message.head.from, event_kind::non_finite,
                   "sent a non-finite gradient; such gradients are counted, not used", true);
  update();
  if (!others_.is_busy())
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
  auto& sent = offers_.at(worker);
  sent.copy.acknowledge(message.held);
  if (message.lacks_model) {
    sent = {.copy = std::move(sent.copy)};
    sent.copy.stop_waiting();
  }
  if (message.lacks_model || !others_.is_busy())
    hand_out(worker);
  if (message.seq > core_.training.records().at(worker).last_seq &&
      held_.round_of(worker) != message.seq)
    send_verdict(worker, message.seq, outcome::missing);
  else
    repeat_last_verdict(worker);
}

void dispatcher::write_off(int worker) {
  core_.training.write_off(worker);
  held_.forget(worker);
}

void dispatcher::advance() {
  update();
  take_held();
}

// A liar that left with its row still seated would otherwise shrink the quorum around that row.
int dispatcher::attending() const {
  const auto& workers = core_.workers;
  int count = workers.live();
  if (core_.training.guard().faulty() > 0 && count < workers.size())
    for (int worker = 0; worker < workers.size(); ++worker)
      count += !workers.is_live(worker) && core_.training.is_seated(worker) ? 1 : 0;
  return count;
}

void dispatcher::update() {
  const auto& training = core_.training;
  if (auto done = others_.advance(
          {.live_workers = attending(), .is_overdue = overdue_round_ == training.round()})) {
    done->server = core_.rank();
    done->bytes_up = core_.workers.bytes_sent();
    done->bytes_down = core_.bytes_down();
    if (core_.host->stepped(*done, training.model()) && !training.is_complete())
      core_.checkpoint();
    others_.stepped();
  }
  if (others_.is_busy())
    return;
  const bool has_asked_more = fill_sample();
  if (std::exchange(open_round_, training.round()) == training.round() && !has_asked_more)
    return;
  may_take_held_ = true;
  if (training.rule().seats_each_once())
    hand_out_to_all();
}

bool dispatcher::fill_sample() {
  const auto& training = core_.training;
  return sample_ && sample_->fill(training.round(), [&](int worker) {
    return core_.workers.is_live(worker) || training.is_seated(worker);
  });
}

void dispatcher::repeat_last_verdict(int worker) {
  const auto& record = core_.training.records().at(worker);
  send_verdict(worker, record.last_seq, record.last_outcome);
}

void dispatcher::send_verdict(int worker, int64_t seq, outcome result) {
  core_.out.send(member::worker(worker),
                 verdict{.seq = seq,
                         .result = result,
                         .model_seq = offers_.at(worker).seq,
                         .kept_seq = core_.training.records().at(worker).kept_seq});
}

} // namespace starling
