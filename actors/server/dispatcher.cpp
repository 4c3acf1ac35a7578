#include <utility>

#include <starling/actors/server/dispatcher.hpp>

namespace starling {

dispatcher::dispatcher(settings given, pipeline& training, replication& others, communicator& comm,
                       const worker_roster& workers, checkpointer& checkpoints, observer& host)
    : settings_(given),
      training_(training),
      replication_(others),
      comm_(comm),
      workers_(workers),
      checkpoints_(checkpoints),
      host_(host),
      changes_(training.codecs().download),
      sample_(training.given().sample) {}

void dispatcher::start_over(const view_change& change) {
  offers_.erase(change.who);
  if (change.has_restarted)
    held_.forget(change.who.rank);
}

void dispatcher::start_over() {
  for (const auto& [worker, sent] : std::exchange(offers_, {}))
    comm_.abandon<model>(worker);
  held_ = {};
  open_round_ = 0;
}

void dispatcher::begin() {
  may_take_held_ = true;
  advance();
  hand_out_to_all();
}

// -- Models ---------------------------------------------------------------------------------------

std::optional<int64_t> dispatcher::turn_of(member worker) const {
  return sample_ ? sample_->turn_of(worker.rank, training_.round()) : 0;
}

std::vector<member> dispatcher::awaited() const {
  auto workers = comm_.members().others(role::worker);
  std::erase_if(
      workers, [&](member worker) { return !turn_of(worker) || training_.is_seated(worker.rank); });
  return workers;
}

bool dispatcher::is_over() const {
  return training_.divergence() || (training_.is_complete() && !replication_.is_busy());
}

// When an evaluation is due, it goes to the first worker that can run it. The final model is
// evaluated when it is fetched.
bool dispatcher::claims_score(member worker) {
  const auto every = settings_.score_every;
  if (!every || !workers_.can_score(worker) ||
      training_.version() / *every <= scored_version_ / *every)
    return false;
  scored_version_ = training_.version();
  return true;
}

void dispatcher::hand_out(member worker) {
  const int64_t seq = training_.seq_due(worker.rank);
  const auto& record = training_.records().at(worker.rank);
  auto& sent = offers_[worker];
  // Where servers may lie, a worker needs the models of most of them, even of a server that has its
  // gradient already.
  const bool is_needed =
      (seq > record.last_seq && !training_.is_seated(worker.rank)) || settings_.servers_may_lie;
  const auto turn = turn_of(worker);
  if (is_over() || !comm_.members().is_live(worker) || seq <= sent.seq || !is_needed || !turn ||
      sent.copy.is_waiting())
    return;
  sent.first_seq = std::min(sent.first_seq, seq);
  sent.seq = seq;
  model next{.seq = seq,
             .version = training_.version(),
             .values = training_.model(),
             .worker_momentum = sent.lacks_momentum ? record.momentum : tensor(),
             .turn = *turn,
             .kept_seq = record.kept_seq,
             .checkpoint = checkpoints_.last_step(),
             .wants_score = claims_score(worker)};
  record.masks.attach_to(next);
  if (training_.given().compressed.sends_changes)
    sent.copy.offer(changes_.shrink(next, sent.copy.acknowledged()));
  comm_.send(worker, std::move(next));
}

void dispatcher::hand_out_to_all() {
  for (const auto worker : comm_.members().live_others(role::worker))
    hand_out(worker);
}

void dispatcher::take(const pull& message) {
  auto& sent = offers_[message.head.from];
  sent.copy.acknowledge(message.held);
  if (message.lacks_model) {
    sent = {.copy = std::move(sent.copy)};
    sent.copy.stop_waiting();
  }
}

// -- Pushes ---------------------------------------------------------------------------------------

// Once a new primary's version has caught up, work from an earlier epoch would look fresh.
bool dispatcher::is_ours(const push& message) const {
  return settings_.servers_may_lie || message.head.epoch == comm_.members().epoch();
}

// A worker outside the sample has no say in this round, but may yet be asked to stand in.
bool dispatcher::is_early(const push& message) const {
  return (settings_.servers_may_lie &&
          (replication_.is_busy() || message.seq > training_.round())) ||
         (!turn_of(message.head.from) && message.version >= training_.version());
}

// The newest push replaces any other, even one of a later round, since servers may have gone back.
void dispatcher::hold(const push& message) {
  held_.forget(message.head.from.rank);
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

void dispatcher::count_repeat(const push& message) {
  training_.count_rejection(message.head.from.rank, outcome::duplicate);
  report(message, outcome::duplicate);
}

void dispatcher::report(const push& message, outcome result) {
  host_.judged({.server = comm_.self().rank,
                .worker = message.head.from.rank,
                .seq = message.seq,
                .staleness = training_.version() - std::max<int64_t>(0, message.version),
                .result = result});
}

void dispatcher::judge(const push& message) {
  if (is_over())
    return;
  const auto worker = message.head.from;
  const auto& record = training_.records().at(worker.rank);
  const bool was_asked_for = is_ours(message) && message.seq <= training_.seq_due(worker.rank);
  auto result = is_ours(message) ? outcome::future : outcome::stale;
  if (was_asked_for)
    result = training_.judge(message, workers_.live());
  else
    training_.count_rejection(worker.rank, result);
  report(message, result);
  if (!is_ours(message))
    return;

  auto& sent = offers_[worker];
  if (result != outcome::duplicate && message.seq >= sent.first_seq)
    sent.lacks_momentum = false;
  if (!settings_.servers_may_lie) // A push to several servers cannot name the model of each.
    sent.copy.acknowledge(message.held);
  if (message.seq >= sent.seq)
    sent.copy.stop_waiting();
  if (message.seq >= sent.seq && !settings_.servers_may_lie)
    comm_.abandon<model>(
        worker); // It has arrived, so its memory need not wait for the next status.
  if (result == outcome::non_finite && record.rejected.at(result) == 1)
    host_.happened({event_kind::non_finite, worker,
                    "sent a non-finite gradient; such gradients are counted, not used", true});
  update();
  if (!replication_.is_busy())
    hand_out(worker);
  if (settings_.servers_may_lie) // The worker goes by the median of the models instead.
    return;
  const bool is_recorded = was_asked_for && result != outcome::malformed;
  comm_.send(worker, verdict{.seq = is_recorded ? record.last_seq : message.seq,
                             .result = is_recorded ? record.last_outcome : result,
                             .kept_seq = record.kept_seq});
}

// -- Updates --------------------------------------------------------------------------------------

void dispatcher::advance() {
  update();
  take_held();
}

// A liar that left with its row still seated would otherwise shrink the quorum around that row.
int dispatcher::attending() const {
  int count = workers_.live();
  if (training_.aggregation().faulty() > 0 && count < workers_.size())
    for (const auto worker : comm_.members().others(role::worker))
      count += !comm_.members().is_live(worker) && training_.is_seated(worker.rank) ? 1 : 0;
  return count;
}

void dispatcher::update() {
  if (auto done = replication_.advance(
          {.live_workers = attending(), .is_overdue = overdue_round_ == training_.round()})) {
    done->rank = comm_.self().rank;
    done->bytes_up = checkpoints_.bytes_up();
    done->bytes_down = checkpoints_.bytes_down();
    if (host_.stepped(*done, training_.model()) && !training_.is_complete())
      checkpoints_.checkpoint();
    replication_.stepped();
  }
  if (replication_.is_busy())
    return;
  const bool has_asked_more = fill_sample();
  if (std::exchange(open_round_, training_.round()) == training_.round() && !has_asked_more)
    return;
  may_take_held_ = true;
  if (training_.rule().seats_each_once())
    hand_out_to_all();
}

bool dispatcher::fill_sample() {
  return sample_ && sample_->fill(training_.round(), [&](int worker) {
    return comm_.members().is_live(member::worker(worker)) || training_.is_seated(worker);
  });
}

} // namespace starling
