#include <utility>

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <fmt/format.h>

#include <starling/actors/peer/catch_up.hpp>
#include <starling/actors/peer/collection.hpp>
#include <starling/actors/peer/mixer.hpp>
#include <starling/actors/peer/state_exchange.hpp>
#include <starling/actors/peer/verdict.hpp>

namespace starling {
namespace {

using namespace gossip;
using namespace std::chrono_literals;

std::unique_ptr<mixer> make_mixer(peer_core& core) {
  if (core.keys.algorithm == config::gossip_kind::adpsgd)
    return make_pairwise_mixer(core);
  return core.keys.algorithm == config::gossip_kind::learn ? make_all_to_all_mixer(core)
                                                           : make_lockstep_mixer(core);
}

/// Takes a peer through its phases. The mixer does the training.
class peer : public peer_actor::base {
public:
  peer(caf::actor_config& config, std::shared_ptr<peer_core> core)
      : peer_actor::base(config),
        state_(std::move(core)),
        seeds_(core_, core_.own.step > 0),
        last_step_(core_.own.step),
        resumed_(core_.own.counters) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](const beacon& message) { handle(message); },
        [this](const transfer& message) { handle(message); },
        [this](const transfer_ack& message) { handle(message); },
        [this](const invitation& message) { handle(message); },
        [this](const snapshot& message) { handle(message); },
        [this](const peer_report& message) { handle(message); },
        [this](const roll_call& message) { handle(message); },
        [this](const heartbeat& message) { handle(message); },
        [this](const stop& message) { handle(message); },
        [this](const starling::leave& message) { handle(message); },
        [this](const state_request& message) { handle(message); },
        [this](const state_reply& message) { handle(message); },
        [this](metrics_record& content) {
          guarded([&] { application_.pass_on(std::move(content)); });
        },
        [this](const contribution& result) { guarded([&] { on_contribution(result); }); },
        [this](tick beat) { guarded([&] { on_tick(beat); }); },
        [this](deadline_alarm) { guarded([] {}); },
        [this](const halt& order) { guarded([&] { on_halt(order); }); },
        [this](set_learning_rate order) { guarded([&] { on_rate(order.lr); }); },
        [this](set_gossip order) { guarded([&] { on_switch(order.is_on); }); },
        [this](checkpoint_now) { guarded([&] { checkpoint_if_sound(); }); },
        [](const mailbox_token& /*token*/) {},
    };
  }

private:
  enum class phase : uint8_t { waiting, training, draining, reported, stopping, ended };

  template <class Handler>
  void guarded(Handler handler) {
    if (phase_ == phase::ended)
      return;
    try {
      core_.now = clock().now().time_since_epoch();
      handler();
      if (phase_ != phase::ended)
        review();
    } catch (const std::exception& failure) {
      is_sound_ = false;
      fail(failure.what());
    }
  }

  // -- Messages -----------------------------------------------------------------------------------

  template <class Message>
  void handle(const Message& message) {
    const auto from = message.head.from;
    if (from.kind != role::peer || from.rank < 0 || from.rank >= core_.keys.graph.size() ||
        from.rank == core_.rank())
      return;
    if (farewell_ && std::is_same_v<Message, stop>) // Ours was lost.
      core_.send(from.rank, *farewell_);
    application_.overhear(from.rank);
    guarded([&] { on(message); });
  }

  void on(const beacon& message) { core_.others.hear(message); }
  void on(const transfer_ack& message) { core_.others.hear(message); }
  void on(const transfer& message) {
    core_.own.counters.duplicate += core_.others.hear(message) ? 0 : 1;
  }
  void on(const heartbeat& message) { core_.others.hear(message.head); }

  template <class Message>
    requires std::same_as<Message, peer_report> || std::same_as<Message, roll_call>
  void on(const Message& message) {
    core_.others.hear(message.head);
    reports_.hear(message);
  }

  void on(const state_request& message) { application_.hear(message); }

  void on(const state_reply& message) {
    application_.hear(message);
    if (phase_ == phase::reported && application_.has_result())
      obey(message.head.from.rank);
  }

  /// An invitation or a snapshot.
  void on(const auto& message) {
    if (core_.others.hear(message.head) == nullptr || !takes_part())
      return;
    note_changes();
    work_->hear(message);
  }

  // Only its collector can dismiss a peer, and only once that has reported.
  void on(const stop& message) {
    const int from = message.head.from.rank;
    if (phase_ != phase::reported || from != reports_.collector())
      return;
    if (message.status == run_status::failed)
      verdict_ = ending_of(message);
    if (own_end().status != run_status::finished || application_.fetch_result(from))
      obey(from);
  }

  void obey(int collector) {
    is_dismissed_ = true;
    depart(own_end());
    core_.send(collector, farewell_.value());
  }

  /// For a peer that has taken part in the merge.
  ending own_end() const { return interruption_.value_or(verdict_); }
  stop final_word() const { return {.status = verdict_.status, .reason = verdict_.reason}; }

  void on_halt(const halt& order) {
    const auto& end = order.end;
    // If the whole run is being stopped, the peers merge their models as they do at its end.
    if (end.status != run_status::finished && !end.has_quit && !order.spares_workers &&
        !interruption_ && phase_ > phase::waiting && phase_ < phase::stopping) {
      checkpoint_if_sound();
      interruption_ = end;
      enter(phase::reported);
      reports_.submit(report(peer_report::final_mark));
    } else if (!end.has_quit || end.status != run_status::finished || phase_ == phase::waiting) {
      depart(end);
    } else if (phase_ == phase::training) {
      has_retired_ = true;
      enter(phase::draining);
    }
  }

  void on(const starling::leave& message) {
    const bool is_finished = message.status == run_status::finished;
    unstopped_.erase(message.head.from.rank);
    farewell_reasons_[message.head.from.rank] = config::printable(message.reason, 300);
    core_.others.hear_farewell(message.head, is_finished ? presence::finished : presence::left);
  }

  void on_contribution(const contribution& result) {
    if (phase_ != phase::training || result.id != core_.assignment_id)
      return;
    core_.step_time = result.took;
    core_.own.age += core_.others.attendance();
    work_->take(core_.own.accept(result));
  }

  void on_switch(bool is_on) {
    core_.is_mixing = is_on;
    had_gossip_off_ |= !is_on;
  }

  void on_rate(double lr) {
    if (const auto reason = objection_to_lr(lr, core_.setup.training.parts))
      core_.announce(self(), event_kind::refused, *reason, true);
    else
      core_.own.fixed_lr = lr;
  }

  void on_tick(tick beat) {
    const auto& timing = core_.setup.timing;
    if (beat.repeats)
      delayed_anon_send(peer_actor(this), timing.tick, beat);
    ++ticks_in_phase_;
    core_.others.tick();
    seeds_.tick();
    reports_.tick();
    application_.tick();
    if (phase_ == phase::waiting && ticks_in_phase_ == 5s / timing.tick + 1)
      core_.announce(self(), event_kind::waiting, "is waiting for " + core_.others.missing());
    if (takes_part())
      work_->tick();
    for (const int rank : unstopped_)
      core_.send(rank, final_word());
    if (core_.setup.host->is_watched()) {
      count_bytes();
      core_.setup.host->reported(core_.status(phase_name()));
    }
  }

  // -- Phases -------------------------------------------------------------------------------------

  member self() const { return core_.setup.out.self(); }

  std::string_view phase_name() const {
    if (phase_ > phase::training)
      return "finishing";
    return phase_ == phase::training ? "training" : "waiting";
  }

  bool takes_part() const { return phase_ != phase::waiting && !has_retired_ && !interruption_; }

  beacon::stage stage() const {
    if (phase_ == phase::waiting)
      return beacon::stage::waiting;
    if (has_retired_)
      return beacon::stage::retired;
    // Neighbours would take `done` for the end of the run.
    return phase_ == phase::training || interruption_ ? beacon::stage::training
                                                      : beacon::stage::done;
  }

  void enter(phase next) {
    phase_ = next;
    ticks_in_phase_ = 0;
  }

  bool has_lasted(duration limit) const {
    return core_.setup.timing.outlasts(ticks_in_phase_, limit);
  }

  void note_changes() {
    for (const auto& change : core_.others.take_changes()) {
      const auto who = member::peer(change.rank);
      if (!takes_part())
        continue;
      work_->note(change);
      if (change.now == presence::lost)
        core_.announce(who, event_kind::lost,
                       "is lost: silent for " + config::to_string(core_.setup.timing.timeout),
                       true);
      else if (core_.others[change.rank].has_retired)
        core_.announce(who, event_kind::left, "left: its loop has ended");
      else if (change.now == presence::left)
        core_.announce(who, event_kind::left, "left: " + farewell_reasons_[change.rank], true);
      else if (change.now == presence::live && core_.others[change.rank].is_in_graph)
        core_.announce(who, event_kind::joined, "joined");
    }
  }

  /// Does whatever the last message has made due.
  void review() {
    note_changes();
    review_copying();
    if (phase_ == phase::waiting)
      review_start();
    if (takes_part() && phase_ != phase::ended)
      review_training();
    reports_.advance();
    if (phase_ > phase::training && phase_ != phase::ended)
      review_end();
    if (phase_ == phase::ended)
      return;
    core_.others.speak({.phase = stage(),
                        .step = core_.own.step,
                        .age = core_.own.age,
                        .model_request = seeds_.request(),
                        .lacks_first_values = application_.lacks_first_values()});
  }

  void review_copying() {
    using enum catch_up::occasion;
    if (phase_ == phase::waiting)
      seeds_.advance(start);
    else if (seeds_.advance(takes_part() && phase_ < phase::reported ? training : none))
      work_->note_copy();
  }

  void review_start() {
    const auto& limit = core_.setup.timing.join_timeout;
    if (core_.keys.algorithm != config::gossip_kind::adpsgd && !core_.wants_model &&
        !seeds_.has_given_up())
      core_.skip_to(core_.others.vouched(&beacon::anchor));
    const bool is_ready =
        core_.others.is_ready(ticks_in_phase_ > 2) && !application_.expects_first_values();
    // Alone, or unaware of a run that is under way, it would only train a model of its own.
    const auto may_go_without = [&] {
      return !core_.others.partners().empty() &&
             std::ranges::none_of(core_.others.all(),
                                  [](const auto& item) { return item.second.said.is_late; });
    };
    if (!core_.wants_model && (is_ready || (has_lasted(limit) && may_go_without()))) {
      application_.do_without_first_values();
      core_.others.anchor_all(core_.own.step);
      core_.announce(self(), event_kind::started,
                     is_ready ? "started" : "started without " + core_.others.missing(), !is_ready);
      enter(phase::training);
      work_->begin();
    } else if (has_lasted(limit)) {
      fail(
          fmt::format("waited {} for {}; start the missing nodes sooner, check their addresses, or "
                      "raise network.join_timeout",
                      config::to_string(limit),
                      core_.wants_model ? "a model to copy" : core_.others.missing()));
    }
  }

  void review_training() {
    const auto& timing = core_.setup.timing;
    if (core_.now >= next_nudge_) {
      core_.others.nudge();
      work_->nudge();
      next_nudge_ = core_.now + core_.keys.resend_interval.value_or(std::min<duration>(
                                    std::max<duration>(core_.step_time, 5ms), timing.tick));
    }
    work_->advance();
    if (const auto& reason = core_.own.divergence()) {
      is_sound_ = false;
      depart({.status = run_status::failed,
              .reason = to_string(self()) + ": " + *reason,
              .has_diverged = true});
      return;
    }
    note_progress();
    if (phase_ == phase::training && work_->is_done())
      enter(phase::draining);
    const auto due = std::min(next_nudge_, work_->alarm().value_or(next_nudge_));
    if (alarm_at_ <= core_.now || due < alarm_at_) {
      alarm_at_ = due;
      delayed_anon_send(peer_actor(this), due - core_.now, deadline_alarm{});
    }
  }

  void note_progress() {
    const auto& own = core_.own;
    const int64_t before = std::exchange(last_step_, own.step);
    if (before == own.step)
      return;
    const int64_t every = core_.setup.eval_every;
    if (own.step < core_.steps() && own.step / every > before / every && !core_.wants_model)
      reports_.submit(report(own.step / every * every));
    // A peer that has only followed the others so far has no loss to tell of.
    if (own.counters.steps == 0 && own.step < core_.steps())
      return;
    if (core_.setup.host->stepped({.server = core_.rank(),
                                   .step = own.step,
                                   .examples = own.counters.examples * core_.keys.graph.size(),
                                   .loss = own.last_loss(),
                                   .lr = own.lr()},
                                  own.values) &&
        own.step < core_.steps())
      checkpoint();
  }

  void review_end() {
    const auto& timing = core_.setup.timing;
    if (phase_ == phase::draining &&
        (has_retired_ || is_drained() || has_lasted(core_.keys.timeout))) {
      enter(phase::reported);
      reports_.submit(report(peer_report::final_mark));
      reports_.advance();
    }
    if (auto reports = phase_ == phase::reported ? reports_.final_reports() : std::nullopt) {
      enter(phase::stopping);
      collected_ = std::move(*reports);
      if (!interruption_)
        verdict_ = verdict_on(collected_, core_.keys.graph.size(), *core_.setup.host);
      if (own_end().status == run_status::finished)
        application_.offer_result(collected_);
      // Peers that have finished and were not told to stop go on to the next collector.
      for (const auto& [rank, theirs] : collected_)
        if (rank != core_.rank() && !core_.others.has_vanished(rank) &&
            (!interruption_ || theirs.is_interrupted) && unstopped_.insert(rank).second)
          core_.send(rank, final_word());
    }
    const bool is_forgotten = phase_ == phase::reported && !reports_.is_concluding() &&
                              core_.keys.distrusts() && has_lasted(2 * timing.join_timeout);
    if ((is_forgotten && !has_retired_) || (phase_ == phase::stopping && has_said_farewell()) ||
        (phase_ == phase::reported && reports_.is_stop_unanswered()))
      depart(own_end());
  }

  bool has_said_farewell() const {
    const auto& timing = core_.setup.timing;
    if (application_.awaits_score() || (!unstopped_.empty() && application_.is_asked()))
      return has_lasted(timing.join_timeout);
    return unstopped_.empty() || has_lasted(timing.timeout);
  }

  bool is_drained() const {
    return work_->is_settled() && !core_.wants_model &&
           std::ranges::all_of(core_.others.all(), [](const auto& item) {
             return item.second.state != presence::live || item.second.transfers.open() == 0;
           });
  }

  // -- Reporting ----------------------------------------------------------------------------------

  void count_bytes() {
    auto& counters = core_.own.counters;
    counters.bytes = resumed_.bytes + static_cast<int64_t>(core_.setup.out.bytes_sent());
    counters.liveness_bytes =
        resumed_.liveness_bytes + static_cast<int64_t>(core_.setup.out.liveness_bytes());
  }

  peer_report report(int64_t mark) {
    auto& own = core_.own;
    count_bytes();
    return {.head = {.from = self()},
            .mark = mark,
            .step = own.step,
            .values = own.values,
            .weight = {own.weight},
            .loss = {own.take_loss()},
            .counters = own.counters,
            .has_retired = has_retired_,
            .is_interrupted = interruption_.has_value(),
            .had_gossip_off = had_gossip_off_,
            .age = {own.age},
            .buffers_age = {own.buffers_age}};
  }

  void checkpoint() {
    count_bytes();
    ++core_.checkpoints;
    auto state = core_.own.save();
    core_.setup.host->stamp(core_.rank(), state);
    core_.setup.host->checkpointed(self(), std::move(state));
  }

  void checkpoint_if_sound() {
    if (is_sound_ && core_.own.step > 0)
      checkpoint();
  }

  void fail(const std::string& reason) {
    depart({.status = run_status::failed, .reason = to_string(self()) + ": " + reason});
  }

  void depart(ending end) {
    const bool has_result = phase_ == phase::stopping;
    if (has_result)
      end = own_end();
    enter(phase::ended);
    // A verdict is the collector's to tell. To its neighbours, this peer has simply finished.
    const auto told = verdict_.status == run_status::failed ? ending{} : end;
    farewell_ = {.status = told.status, .reason = told.reason_or_status()};
    if (const auto name = to_string(self()) + ": "; farewell_->reason.starts_with(name))
      farewell_->reason.erase(0, name.size());
    for (const auto& [rank, other] : core_.others.all())
      core_.send(rank, *farewell_);
    if (!interruption_) // Which has taken one already.
      checkpoint_if_sound();
    run_result result{.is_spare =
                          is_dismissed_ || (end.status == run_status::finished && !has_result)};
    result.end = std::move(end);
    result.server = core_.rank();
    result.is_backup = !has_result;
    result.steps = core_.own.step;
    result.peers =
        has_result ? std::move(collected_) : std::map<int, peer_report>{{core_.rank(), report(0)}};
    for (int rank = 0; rank < core_.keys.graph.size(); ++rank)
      result.states.push_back(state_of(rank, result));
    core_.setup.host->concluded(std::move(result));
  }

  presence state_of(int rank, const run_result& result) const {
    if (result.peers.contains(rank))
      return presence::finished;
    const auto other = core_.others.all().find(rank);
    if (other != core_.others.all().end() && other->second.incarnation == 0)
      return presence::absent;
    return other != core_.others.all().end() && other->second.state == presence::left
               ? presence::left
               : presence::lost;
  }

  std::shared_ptr<peer_core> state_;
  peer_core& core_ = *state_;
  std::unique_ptr<mixer> work_ = make_mixer(core_);
  catch_up seeds_;
  collection reports_{core_};
  peer_handover application_{core_};
  phase phase_ = phase::waiting;
  bool has_retired_ = false;
  bool had_gossip_off_ = !core_.is_mixing;
  std::optional<ending> interruption_; ///< Once it has been told to stop, and is merging first.
  ending verdict_;                     ///< On the whole run, from its collector.
  bool is_dismissed_ = false;          ///< By its collector, which has the result.
  int64_t ticks_in_phase_ = 0;
  int64_t last_step_;
  peer_counters resumed_;
  duration next_nudge_{};
  duration alarm_at_{};
  bool is_sound_ = true; ///< False after a failure, which may have left an update half done.
  std::map<int, std::string> farewell_reasons_;
  std::map<int, peer_report> collected_;
  std::set<int> unstopped_;
  std::optional<starling::leave> farewell_;
};

} // namespace

peer_actor spawn_peer(caf::actor_system& system, peer_setup setup) {
  return system.spawn<peer>(std::make_shared<peer_core>(std::move(setup)));
}

} // namespace starling
