// Streaming. With P fragments, round r is the turn of fragment (r - 1) mod P, and the server merges
// the rounds in order. A worker holds a job for each fragment, so it can push for up to P rounds
// ahead, and those pushes wait here. The job for round r + P answers the push for round r.

#include <utility>

#include <starling/actors/protocol/model_delta.hpp>
#include <starling/actors/server/stepping_dispatcher.hpp>
#include <starling/actors/server/stream_log.hpp>

namespace starling {
namespace {

class stream_dispatcher : public stepping_dispatcher {
public:
  stream_dispatcher(std::optional<int64_t> score_every, const references& to)
      : stepping_dispatcher(score_every, to), stream_(training_.given().streaming.value()) {
    for (size_t index = 0; index < stream_.fragments.size(); ++index)
      changes_.emplace_back(training_.codecs(index).download);
  }

  using stepping_dispatcher::take;

  // -- Workers ------------------------------------------------------------------------------------

  // One that was only lost still has its jobs, or they are still on their way.
  void meet(const view_change& change) override {
    if (!change.has_restarted && learners_.contains(change.who))
      return;
    drop(change.who);
    note_arrival(change.who);
  }

  void write_off(member worker) override {
    if (const auto found = learners_.find(worker); found != learners_.end())
      found->second.is_awaited = false;
  }

  void forget(member worker) override {
    stepping_dispatcher::forget(worker);
    drop(worker);
  }

  void start_over() override {
    for (const auto& [worker, own] : std::exchange(learners_, {}))
      comm_.abandon<model>(worker);
    held_.clear();
    efforts_.clear();
    if (exchange_ != nullptr)
      training_.recall_round();
  }

  std::vector<member> awaited() const override {
    auto workers = expected();
    std::erase_if(workers, [&](member worker) { return training_.is_seated(worker.rank); });
    return workers;
  }

  // -- Jobs ---------------------------------------------------------------------------------------

  void begin() override {
    for (const auto worker : comm_.members().live_others(role::worker))
      learner_of(worker).is_awaited = true;
    advance();
    hand_out_to_all();
  }

  void hand_out(member worker) override {
    if (training_.divergence() || training_.is_complete() || !comm_.members().is_live(worker))
      return;
    const auto& lanes = learner_of(worker).lanes;
    if (std::ranges::none_of(lanes, &lane::seq) && must_wait_for_state(worker))
      return;
    const int64_t open = training_.round();
    for (int64_t seq = open; seq < open + stream_.count(); ++seq)
      if (const auto& own = lanes[stream_.index_of(seq)];
          seq > own.seq && !own.copy.is_waiting() &&
          (seq > open || !training_.is_seated(worker.rank)))
        send_job(worker, seq);
  }

  void take(const pull& message) override {
    auto& lanes = learner_of(message.head.from).lanes;
    if (message.fragment >= lanes.size())
      return;
    auto& own = lanes[message.fragment];
    own.copy.acknowledge(message.held);
    if (message.lacks_model) {
      own.seq = 0;
      own.copy.stop_waiting();
    }
  }

  // -- Pushes -------------------------------------------------------------------------------------

  void take(const push& message) override { hold(message); } // `advance` follows.

  void hold(const push& message) override {
    if (message.head.epoch != comm_.members().epoch()) {
      refuse(message, outcome::stale);
    } else if (!message.stream || message.seq < 1 ||
               stream_.index_of(message.seq) != message.stream->fragment) {
      refuse(message, outcome::malformed);
    } else if (message.seq >= training_.round() + stream_.count()) {
      refuse(message, outcome::future);
    } else {
      receive(message);
    }
  }

  void advance() override {
    while (!obstacle_ && merge_open_round())
      hand_out_to_all();
    if (take_news_for_newcomers())
      hand_out_to_all();
  }

private:
  /// What a worker has been sent of one fragment.
  struct lane {
    int64_t seq = 0;
    int64_t kept_seq = 0; ///< Its last push that is in the fragment.
    copy_tracker copy;
  };

  struct learner {
    std::vector<lane> lanes;
    /// Not until a newcomer's first push, since its first model may take long to reach it.
    bool is_awaited = false;
    bool has_pushed = false;
    std::optional<loop_state> heritage; ///< Until then.
  };

  learner& learner_of(member worker) {
    auto& own = learners_[worker];
    // A checkpoint has only the last push that was kept, which is then taken for all before it.
    if (own.lanes.empty())
      own.lanes.resize(stream_.fragments.size(),
                       {.kept_seq = training_.records().at(worker.rank).kept_seq});
    return own;
  }

  void drop(member worker) {
    learners_.erase(worker);
    for (auto& [round, pushes] : held_)
      std::erase_if(pushes, [&](const push& next) { return next.head.from == worker; });
  }

  std::vector<member> expected() const {
    const auto live = comm_.members().live_others(role::worker);
    auto awaited = live;
    std::erase_if(awaited, [&](member worker) {
      const auto found = learners_.find(worker);
      return found == learners_.end() || !found->second.is_awaited;
    });
    return std::ssize(awaited) < workers_.needed(true) ? live : awaited;
  }

  int attending() const override {
    return static_cast<int>(awaited().size() + training_.rows_by_rank().size());
  }

  int64_t round_of_donor(member worker) override { return learner_of(worker).has_pushed ? 1 : 0; }

  void send_job(member worker, int64_t seq) {
    const size_t index = stream_.index_of(seq);
    auto& own = learner_of(worker).lanes[index];
    const int64_t last = seq - stream_.count();
    const bool has_last = std::exchange(own.seq, seq) == last;
    const bool is_of_new_step = index + 1 == stream_.fragments.size();
    model next{
        .seq = seq,
        .version = training_.version(),
        .values = training_.fragment(index),
        .kept_seq = own.kept_seq,
        .checkpoint = checkpoints_.last_step(),
        .wants_score = is_of_new_step && has_last && claims_score(worker),
        .loop = is_of_new_step ? take_brief(worker) : std::nullopt,
        .stream = stream_job{static_cast<uint8_t>(index), training_.round(), training_.clock()}};
    // A newer job may replace this one before it has left.
    if (auto& kept = learner_of(worker).heritage; next.loop)
      next.loop->state = kept = next.loop->state ? next.loop->state : kept;
    stage(next, worker, last, has_last);
    if (training_.given().compressed.sends_changes)
      own.copy.offer(changes_[index].shrink(next, own.copy.acknowledged()));
    comm_.send(worker, std::move(next));
  }

  void refuse(const push& message, outcome reason) {
    training_.count_rejection(message.head.from.rank, reason);
    training_.note_time(message);
    conclude(message, reason);
  }

  void conclude(const push& message, outcome result) {
    report(message, result);
    if (message.stream && message.stream->ends_run)
      ended_loops_.insert(message.head.from);
    if (result == outcome::malformed)
      comm_.send(message.head.from, verdict{.seq = message.seq, .result = result});
  }

  void receive(push message) {
    const auto worker = message.head.from;
    auto& own = learner_of(worker);
    own.is_awaited = own.has_pushed = true;
    own.heritage.reset();
    if (message.seq >= own.lanes[message.stream.value().fragment].seq) // It has that job.
      comm_.abandon<model>(worker, message.lane());
    // The steps behind it are in the worker's other fragments, whatever becomes of this one.
    if (message.loop && dealer_.is_used())
      dealer_.use(worker, message.loop->positions);
    if (message.loop)
      message.loop->positions = {};
    if (message.seq < training_.round()) {
      refuse(message, outcome::stale);
      return;
    }
    const auto [waiting, is_first] = held_.try_emplace(message.seq);
    if (is_first)
      call_others(message);
    std::erase_if(waiting->second, [&](const push& next) { return next.head.from == worker; });
    waiting->second.push_back(std::move(message));
  }

  // With a fixed number of local steps, the fastest worker sets the pace. A liar could set any.
  void call_others(const push& first) {
    if (!stream_.local_steps || stream_.keys.delay || training_.aggregation().is_on())
      return;
    const auto& effort = first.stream.value();
    for (const auto worker : expected())
      if (worker != first.head.from)
        comm_.send(worker, fragment_call{.round = first.seq,
                                         .fragment = effort.fragment,
                                         .microseconds = patience_for(effort)});
  }

  /// A quarter of the time that a round's steps take this worker.
  int64_t patience_for(const stream_effort& effort) const {
    return std::clamp<int64_t>(effort.microseconds, 0, INT64_MAX >> 20U) /
           std::max<int64_t>(1, effort.steps) * stream_.local_steps.value() / 4;
  }

  // -- A round ------------------------------------------------------------------------------------

  /// Returns whether the round has ended.
  bool merge_open_round() {
    if (training_.divergence() || training_.is_complete())
      return false;
    const int64_t round = training_.round();
    held_.erase(held_.begin(), held_.lower_bound(round));
    follow_exchange();
    seat_pushes();
    follow_exchange();
    const auto merged = replication_.has_lease() && !obstacle_
                            ? gather({.live_workers = attending(), .is_overdue = is_overdue()})
                            : std::nullopt;
    if (!merged)
      return false;
    note_efforts();
    const auto done = exchange_ != nullptr ? apply_exchanged(*merged) : training_.apply(*merged);
    for (auto& [worker, own] : learners_)
      if (training_.records().at(worker.rank).applied_seq == round)
        own.lanes[stream_.index_of(round)].kept_seq = round;
    for (const auto& late : std::exchange(held_[round], {}))
      refuse(late, outcome::stale);
    if (done) {
      announce(*done);
      log_tuning();
    }
    if (training_.steps() == endless && training_.version() > 0 &&
        std::ssize(ended_loops_) > training_.aggregation().faulty())
      training_.end_here();
    return true;
  }

  void follow_exchange() { review_exchange(expected()); }

  // A robust rule may be unable to take more than its quorum.
  void seat_pushes() {
    const auto found = held_.find(training_.round());
    const auto is_full = [&] {
      return training_.aggregation().is_on() && !training_.aggregation().rule().pivot() &&
             std::ssize(training_.rows_by_rank()) >=
                 training_.rule().gradients_per_update(attending());
    };
    while (found != held_.end() && !found->second.empty() && !is_round_closed() && !is_full()) {
      const auto message = std::move(found->second.front());
      found->second.erase(found->second.begin());
      const auto result = admit(message);
      if (result == outcome::accepted)
        efforts_[message.head.from] = message.stream.value();
      conclude(message, result);
    }
  }

  void note_efforts() {
    std::vector<int64_t> clocks;
    for (const auto& [worker, effort] : std::exchange(efforts_, {})) {
      clocks.push_back(std::clamp<int64_t>(effort.clock, 0, saved_state::count_max));
      log_.note(worker, effort);
    }
    // The highest that no liar can have made up.
    std::ranges::sort(clocks, std::greater{});
    if (const auto liars = static_cast<size_t>(training_.aggregation().faulty());
        liars < clocks.size())
      training_.note_clock(clocks[liars]);
  }

  void log_tuning() {
    if (auto news = log_.take_news(); news && !stream_.keys.delay)
      host_.happened({event_kind::tuned, comm_.self(), std::move(*news)});
  }

  stream_settings stream_;
  std::map<member, learner> learners_;
  std::vector<change_maker> changes_;         ///< For each fragment.
  std::map<int64_t, std::vector<push>> held_; ///< By round, in the order of their arrival.
  std::map<member, stream_effort> efforts_;   ///< Of the open round.
  std::set<member> ended_loops_;              ///< It takes more than may lie to end the run.
  stream_log log_;
};

} // namespace

std::unique_ptr<dispatcher> make_stream_dispatcher(std::optional<int64_t> score_every,
                                                   const dispatcher::references& to) {
  return std::make_unique<stream_dispatcher>(score_every, to);
}

} // namespace starling
