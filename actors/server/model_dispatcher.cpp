#include <utility>

#include <starling/actors/protocol/model_delta.hpp>
#include <starling/actors/server/stepping_dispatcher.hpp>

namespace starling {
namespace {

class model_dispatcher : public stepping_dispatcher {
public:
  model_dispatcher(model_dispatch settings, const references& to)
      : stepping_dispatcher(settings.score_every, to),
        settings_(settings),
        changes_(training_.codecs().download),
        sample_(training_.given().sample) {}

  using stepping_dispatcher::take;

  // -- Workers ------------------------------------------------------------------------------------

  void meet(const view_change& change) override {
    offers_.erase(change.who);
    note_arrival(change.who);
    if (change.has_restarted)
      held_.forget(change.who.rank);
  }

  // A stalled worker keeps its model, since that model's progress is what brings it back.
  void write_off(member worker) override {
    if (!comm_.transfers(worker).is_stalled())
      comm_.abandon<model>(worker);
  }

  void forget(member worker) override {
    stepping_dispatcher::forget(worker);
    offers_.erase(worker);
    held_.forget(worker.rank);
  }

  void start_over() override {
    shares_ = {};
    for (const auto& [worker, sent] : offers_)
      comm_.abandon<model>(worker);
    offers_.clear();
    held_ = {};
    open_round_ = 0;
    if (exchange_ != nullptr)
      training_.recall_round();
  }

  std::vector<member> awaited() const override {
    auto workers = comm_.members().others(role::worker);
    std::erase_if(workers, [&](member worker) {
      return !turn_of(worker) || training_.is_seated(worker.rank);
    });
    return workers;
  }

  // -- Models -------------------------------------------------------------------------------------

  void begin() override {
    // Any gradients that a checkpoint or a copy has brought are of another server's shares.
    if (has_global_batch() && shares_.round() == 0 && training_.has_gradients())
      training_.give_up_round();
    may_take_held_ = true;
    advance();
    hand_out_to_all();
  }

  void hand_out(member worker) override {
    const int64_t seq = training_.seq_due(worker.rank);
    const auto& record = training_.records().at(worker.rank);
    auto& sent = offers_[worker];
    // Where servers may lie, a worker needs the models of most of them, even of a server that has
    // its gradient already.
    const bool is_needed =
        (seq > record.last_seq && !training_.is_seated(worker.rank)) || settings_.servers_may_lie;
    const auto turn = turn_of(worker);
    if (is_over() || !comm_.members().is_live(worker) || seq <= sent.seq || !is_needed || !turn ||
        sent.copy.is_waiting() ||
        (sent.seq == 0 && !settings_.servers_may_lie && must_wait_for_state(worker)))
      return;
    sent.first_seq = std::min(sent.first_seq, seq);
    const bool has_last = std::exchange(sent.seq, seq) == seq - 1;
    model next{.seq = seq,
               .version = training_.version(),
               .values = training_.model(),
               .worker_momentum = sent.lacks_momentum ? record.momentum : tensor(),
               .turn = training_.given().deals_batches ? dealer_.deal_batch(worker) : *turn,
               .kept_seq = record.kept_seq,
               .checkpoint = checkpoints_.last_step(),
               .wants_score = claims_score(worker),
               .loop = take_brief(worker),
               .share = shares_.of(worker, seq)};
    stage(next, worker, seq - 1, has_last);
    record.masks.attach_to(next);
    if (training_.given().compressed.sends_changes)
      sent.copy.offer(changes_.shrink(next, sent.copy.acknowledged()));
    comm_.send(worker, std::move(next));
  }

  void take(const pull& message) override {
    auto& sent = offers_[message.head.from];
    sent.copy.acknowledge(message.held);
    if (message.lacks_model) {
      sent = {.copy = std::move(sent.copy)};
      sent.copy.stop_waiting();
    }
  }

  // -- Pushes -------------------------------------------------------------------------------------

  // The newest push replaces any other, even one of a later round, since servers may have gone
  // back.
  void hold(const push& message) override {
    held_.forget(message.head.from.rank);
    held_.add(message.head.from.rank, message.seq, message);
  }

  void take(const push& message) override {
    if (is_early(message))
      hold(message);
    else
      judge(message);
    take_held();
  }

  void advance() override {
    update();
    take_held();
    if (take_news_for_newcomers())
      hand_out_to_all();
  }

private:
  /// What a worker has been sent.
  struct offer {
    int64_t first_seq = std::numeric_limits<int64_t>::max(); ///< Since it last joined or asked.
    int64_t seq = 0;
    bool lacks_momentum = true; ///< Until a push shows that a model has reached it.
    copy_tracker copy;
  };

  std::optional<int64_t> turn_of(member worker) const {
    if (has_global_batch() && !shares_.of(worker, training_.round()))
      return std::nullopt;
    return sample_ ? sample_->turn_of(worker.rank, training_.round()) : 0;
  }

  bool is_over() const {
    return training_.divergence() || (training_.is_complete() && !replication_.is_busy());
  }

  int64_t round_of_donor(member worker) override {
    const auto& sent = offers_[worker];
    return sent.lacks_momentum && training_.given().parts.groups == 0 ? 0 : sent.seq;
  }

  // Once a new primary's version has caught up, work from an earlier epoch would look fresh.
  bool is_ours(const push& message) const {
    return settings_.servers_may_lie || message.head.epoch == comm_.members().epoch();
  }

  // A worker outside the sample has no say in this round, but may yet be asked to stand in.
  bool is_early(const push& message) const {
    return (settings_.servers_may_lie &&
            (replication_.is_busy() || message.seq > training_.round())) ||
           (is_round_closed() && message.seq == training_.round()) ||
           (sample_ && !turn_of(message.head.from) && message.version >= training_.version());
  }

  void take_held() {
    while (std::exchange(may_take_held_, false)) {
      for (const auto& message : held_.all()) {
        if (is_early(message))
          continue;
        held_.forget(message.head.from.rank);
        judge(message);
      }
    }
  }

  // A round that is given up keeps its version, but not its shares or its fragments.
  bool has_been_given_up(const push& message) const {
    return (has_global_batch() && !shares_.of(message.head.from, message.seq)) ||
           (exchange_ != nullptr && message.seq < training_.round());
  }

  void judge(const push& message) {
    if (is_over())
      return;
    const auto worker = message.head.from;
    const auto& record = training_.records().at(worker.rank);
    const bool was_asked_for = is_ours(message) && message.seq <= training_.seq_due(worker.rank);
    auto result = is_ours(message) ? outcome::future : outcome::stale;
    const bool is_of_old_round = was_asked_for && has_been_given_up(message);
    if (was_asked_for && !is_of_old_round)
      result = admit(message);
    else
      training_.count_rejection(worker.rank, result = is_of_old_round ? outcome::stale : result);
    if (is_taken(result) && training_.given().deals_batches)
      dealer_.use_batch(worker);
    if (is_taken(result) && message.loop && exchange_ == nullptr)
      dealer_.use(worker, message.loop->positions);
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
    // The model has arrived, so its memory need not wait for the next status.
    if (message.seq >= sent.seq && !settings_.servers_may_lie)
      comm_.abandon<model>(worker);
    update();
    if (!replication_.is_busy())
      hand_out(worker);
    if (settings_.servers_may_lie) // The worker goes by the median of the models instead.
      return;
    const bool is_recorded = was_asked_for && !is_of_old_round && result != outcome::malformed;
    comm_.send(worker, verdict{.seq = is_recorded ? record.last_seq : message.seq,
                               .result = is_recorded ? record.last_outcome : result,
                               .kept_seq = record.kept_seq});
  }

  // -- Updates ------------------------------------------------------------------------------------

  // A liar that left with its row still seated would otherwise shrink the quorum around that row.
  int attending() const override {
    if (has_global_batch())
      return static_cast<int>(shares_.holders().size());
    int count = workers_.live();
    if (training_.aggregation().faulty() > 0 && count < workers_.size())
      for (const auto worker : comm_.members().others(role::worker))
        count += !comm_.members().is_live(worker) && training_.is_seated(worker.rank) ? 1 : 0;
    return count;
  }

  void update() {
    if (obstacle_)
      return;
    follow_exchange();
    if (lacks_a_share())
      training_.give_up_round();
    const int64_t round = training_.round();
    const auto done = step({.live_workers = attending(), .is_overdue = is_overdue()});
    if (has_global_batch() && training_.round() != round)
      dealer_.use_global_batch();
    if (done)
      announce(*done);
    if (replication_.is_busy())
      return;
    if (has_global_batch())
      share_out(comm_.members().live_others(role::worker));
    follow_exchange();
    const bool has_asked_more = fill_sample();
    if (std::exchange(open_round_, training_.round()) == training_.round() && !has_asked_more)
      return;
    may_take_held_ = true;
    if (training_.rule().seats_each_once())
      hand_out_to_all();
  }

  void follow_exchange() {
    if (exchange_ != nullptr && !is_over())
      review_exchange(comm_.members().live_others(role::worker));
  }

  std::optional<update_record> step(attendance present) {
    if (exchange_ == nullptr && !has_global_batch())
      return replication_.advance(present);
    const auto merged = replication_.has_lease() ? gather(present) : std::nullopt;
    if (!merged || exchange_ == nullptr)
      return merged ? training_.apply(*merged) : std::nullopt;
    // Until now, a gradient could be withdrawn, and its examples with it.
    for (const auto& [worker, message] : exchange_->pushes())
      if (message.loop && is_taken(training_.records().at(worker.rank).last_outcome))
        dealer_.use(worker, message.loop->positions);
    return apply_exchanged(*merged);
  }

  bool fill_sample() {
    return sample_ && sample_->fill(training_.round(), [&](int worker) {
      return comm_.members().is_live(member::worker(worker)) || training_.is_seated(worker);
    });
  }

  model_dispatch settings_;
  std::map<member, offer> offers_;
  change_maker changes_;
  std::optional<sampler> sample_;
  quorum_collector<push> held_;
  int64_t open_round_ = 0; ///< The last round that its workers have been told of.
  bool may_take_held_ = false;
};

} // namespace

std::unique_ptr<dispatcher> make_model_dispatcher(model_dispatch settings,
                                                  const dispatcher::references& to) {
  return std::make_unique<model_dispatcher>(settings, to);
}

} // namespace starling
