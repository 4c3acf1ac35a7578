#include <utility>

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <fmt/format.h>

#include <starling/actors/server/dispatcher.hpp>
#include <starling/actors/server/round_timer.hpp>
#include <starling/actors/server/state_exchange.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

/// After Ctrl-C, the user is waiting: a frozen worker gets this long to acknowledge the stop.
constexpr duration hurried_farewell = std::chrono::seconds(1);

/// About one actor, so that a liar who keeps coming and going cannot fill the disk.
constexpr int events_in_tick_max = 4;

/// Keeps track of who is there and of the run's phase. The dispatcher does the training.
class server : public server_actor::base {
public:
  server(caf::actor_config& config, server_core core, const config::replication_table& settings)
      : server_actor::base(config),
        core_(std::move(core)),
        others_(make_replication(settings, core_)),
        leader_epoch_(others_->leader_epoch()),
        phase_(leader_epoch_ ? phase::gathering : phase::standby) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](const pull& message) { handle(message); },
        [this](const push& message) { handle(message); },
        [this](const heartbeat& message) { handle(message); },
        [this](const leave& message) { handle(message); },
        [this](const verdict& message) { handle(message); },
        [this](const stop& message) { handle(message); },
        [this](const replica& message) { handle(message); },
        [this](const share& message) { handle(message); },
        [this](const state_request& message) { handle(message); },
        [this](const state_reply& message) { handle(message); },
        [this](const user_metrics& message) { handle(message); },
        [this](deadline_alarm) { guarded([&] { round_.ring(); }); },
        [this](tick beat) { guarded([&] { on_tick(beat); }); },
        [this](const halt& order) { guarded([&] { on_halt(order); }); },
        [this](const worker_gone& notice) { guarded([&] { on_gone(notice); }); },
        [this](set_learning_rate order) { guarded([&] { on_rate(order.lr); }); },
        [this](checkpoint_now) { guarded([&] { checkpoint_if_sound(); }); },
        [](const mailbox_token& /*token*/) {},
    };
  }

private:
  enum class phase : uint8_t { standby, gathering, training, paused, stopping, ended };

  /// A kernel that fails, say for lack of memory, fails this server. Left to CAF, it would silently
  /// kill the actor.
  template <class Handler>
  void guarded(Handler handler) {
    if (phase_ == phase::ended)
      return;
    try {
      handler();
      review();
    } catch (const std::exception& failure) {
      is_sound_ = false;
      ending end{.status = run_status::failed,
                 .reason = fmt::format("{}: {}", to_string(core_.out.self()), failure.what())};
      if (core_.servers.live() > 1)
        resign(std::move(end));
      else
        stop_run(std::move(end));
    }
  }

  template <class Message>
  void handle(const Message& message) {
    guarded([&] {
      const auto from = message.head.from;
      if (core_.servers.expects(from))
        hear_server(message);
      else if (core_.workers.expects(from) && hear_worker(message))
        on(message);
    });
  }

  // -- Membership ---------------------------------------------------------------------------------

  roster& roster_of(member who) { return who.kind == role::server ? core_.servers : core_.workers; }

  /// A backup sees the same comings and goings as the primary, and leaves them to it.
  void announce(member subject, event_kind kind, std::string text, bool is_trouble = false) {
    if (leader_epoch_ && ++events_in_tick_[subject] <= events_in_tick_max)
      core_.announce(subject, kind, std::move(text), is_trouble);
  }

  /// Any message shows that its sender is alive. Returns whether to act on it too.
  template <class Message>
  bool hear_worker(const Message& message) {
    const auto& head = message.head;
    std::optional<uint64_t> size;
    if (core_.training.guard().is_on())
      size = std::is_same_v<Message, heartbeat> ? 0 : encoded_size(message);
    const auto news = core_.workers.hear(head, size);
    if (news == roster::news::joined) {
      announce(head.from, event_kind::joined, "joined");
      work_.start_over(head.from.rank);
      if (phase_ == phase::training)
        work_.hand_out(head.from.rank);
    }
    return news != roster::news::ignored;
  }

  void hear_server(const packet& message) {
    const auto from = head_of(message).from;
    const auto news = core_.servers.hear(head_of(message));
    if (news == roster::news::ignored)
      return;
    if (news == roster::news::joined) {
      announce(from, event_kind::joined, "joined");
      others_->meet(from.rank);
      core_.out.send(from, heartbeat{.version = core_.training.version()});
    }
    if (const auto* farewell = std::get_if<leave>(&message)) {
      on(*farewell);
    } else if (const auto* question = std::get_if<pull>(&message)) {
      others_->answer(*question);
    } else if (phase_ != phase::stopping) {
      others_->hear(message);
    } else if (std::holds_alternative<stop>(message)) {
      core_.servers.dismiss(from.rank, presence::finished);
      core_.out.send(from, leave{});
    }
  }

  /// What only servers tell each other.
  void on(const auto& /*message*/) {}

  void on(const heartbeat& message) {
    if (message.can_score)
      core_.scorers.insert(message.head.from.rank);
    else
      core_.scorers.erase(message.head.from.rank);
    if (phase_ != phase::stopping)
      others_->overhear(message);
  }

  /// From a worker, or from another server.
  void on(const leave& message) {
    const auto who = message.head.from;
    const bool has_quit = message.has_quit && who.kind == role::worker;
    // Other servers may have finished the run a little sooner.
    if (phase_ == phase::stopping ||
        (others_->has_rivals() && message.status == run_status::finished && !has_quit)) {
      roster_of(who).dismiss(who.rank, presence::finished);
      return;
    }
    const bool has_failed =
        message.status == run_status::failed && who.kind == role::worker && !has_quit;
    if (has_quit)
      note_quitting(message);
    const auto state = has_failed ? presence::lost : presence::left;
    drop(who, state, (has_failed ? "is lost: " : "left: ") + config::printable(message.reason),
         !has_quit || message.status != run_status::finished);
    roster_of(who).dismiss(who.rank, state);
    if (!leader_epoch_ && who.kind == role::server && message.status == run_status::failed)
      core_.announce(who, event_kind::left, "left: " + config::printable(message.reason), true);
  }

  void note_quitting(const leave& message) {
    const auto who = message.head.from;
    core_.workers.note_quitting(who.rank);
    if (message.status == run_status::finished)
      early_end_ = ending{};
    else if (!early_end_ || early_end_->status != run_status::finished)
      early_end_ = {.status = run_status::failed,
                    .reason = fmt::format("no worker is left to go on, and {} left since {}",
                                          to_string(who), config::printable(message.reason))};
  }

  void on_gone(const worker_gone& notice) {
    const auto who = member::worker(notice.rank);
    if (phase_ == phase::stopping && notice.reason == end_.reason) // It only obeys the stop.
      return;
    core_.workers.rule_out(who.rank);
    if (core_.workers.is_live(who.rank))
      drop(who, presence::lost, "is lost: " + notice.reason);
    if (leader_epoch_ && !core_.workers.is_deserted() &&
        core_.workers.possible() < core_.workers.needed(has_started_ || has_liars()))
      fail(fmt::format("too few workers are left to go on without {}: {}", to_string(who),
                       notice.reason));
  }

  void drop(member who, presence state, std::string text, bool is_trouble = true) {
    roster_of(who).set(who.rank, state);
    if (who.kind == role::worker && phase_ != phase::gathering && phase_ != phase::standby)
      work_.write_off(who.rank);
    announce(who, state == presence::lost ? event_kind::lost : event_kind::left, std::move(text),
             is_trouble);
  }

  void on_tick(tick beat) {
    const auto& timing = core_.timing;
    if (beat.repeats)
      delayed_anon_send(server_actor(this), timing.tick, beat);
    for (const auto kind : {role::server, role::worker})
      for (const int rank : roster_of({.kind = kind}).tick())
        drop({.kind = kind, .rank = rank}, presence::lost,
             "is lost: silent for " + config::to_string(timing.timeout));
    ++core_.age;
    ++ticks_in_phase_;
    events_in_tick_.clear();
    applications_.tick();
    if (core_.host->is_watched())
      core_.host->reported(core_.status(phase_name(), !leader_epoch_));
    if (phase_ == phase::stopping) {
      core_.tell_live(core_.workers, final_word());
      core_.tell_live(core_.servers, final_word());
      return;
    }
    const heartbeat alive{.version = core_.training.version(), .checkpoint = core_.checkpoint_step};
    tell_other_servers(alive);
    if (leader_epoch_)
      core_.tell_live(core_.workers, alive);
    others_->tick();
    if (phase_ == phase::gathering)
      applications_.ask_for_first_values(true);
    if (phase_ == phase::gathering && ticks_in_phase_ == std::chrono::seconds(5) / timing.tick + 1)
      announce(core_.out.self(), event_kind::waiting, "is waiting for " + awaited());
    review(); // A wait that has just come to a good end is not to fail.
    limit_waits();
  }

  void limit_waits() {
    const auto& timing = core_.timing;
    const bool is_overdue = (phase_ == phase::gathering || phase_ == phase::paused) &&
                            timing.outlasts(ticks_in_phase_, timing.join_timeout);
    if (is_overdue && has_started_ && early_end_ && core_.workers.live() == 0)
      end_early(*early_end_);
    else if (is_overdue)
      fail(fmt::format(
          "waited {} for {}; start the missing nodes sooner, or raise network.join_timeout",
          config::to_string(timing.join_timeout), awaited()));
    // An honest worker may be busy for as long as it likes. A liar could only pretend to be.
    if ((has_liars() || others_->has_rivals()) && has_started_ && leader_epoch_ &&
        (!core_.training.is_complete() || others_->is_busy()) &&
        timing.outlasts(round_.tick(), timing.timeout + timing.join_timeout))
      fail(fmt::format(
          "step {} has waited {} for {}; if they are only slow, raise network.join_timeout",
          core_.training.version() + 1, config::to_string(timing.timeout + timing.join_timeout),
          unanswered()));
  }

  bool has_liars() const { return core_.training.guard().is_on(); }

  std::string awaited() const {
    const bool lacks_workers = core_.workers.live() < core_.workers.needed(is_under_way());
    if (!lacks_workers && applications_.lacks_first_values())
      return "the model's first values";
    return (lacks_workers ? core_.workers : core_.servers).missing();
  }

  std::string unanswered() const {
    if (!others_->has_enough_servers())
      return core_.servers.missing();
    std::vector<std::string> names;
    for (const auto other : others_->awaited())
      names.push_back(to_string(other));
    for (int rank = 0; !others_->is_busy() && rank < core_.workers.size(); ++rank)
      if (work_.is_asked(rank) && !core_.training.is_seated(rank))
        names.push_back(to_string(member::worker(rank)));
    return config::listed(names, "and");
  }

  void tell_other_servers(const packet& message) {
    for (int rank = 0; rank < core_.servers.size(); ++rank)
      if (rank != core_.rank())
        core_.out.send(member::server(rank), message);
  }

  // -- Phases -------------------------------------------------------------------------------------

  std::string_view phase_name() const {
    constexpr std::array names{"backup", "waiting", "training", "paused", "finishing", "finished"};
    return names.at(static_cast<size_t>(phase_));
  }

  void enter(phase next) {
    phase_ = next;
    ticks_in_phase_ = 0;
  }

  /// Whether the run can do without some workers. A resumed one gives all a timeout to come back,
  /// but may have lost some before. And liars must not be able to prevent the start by staying
  /// away.
  bool is_under_way() const {
    const auto& workers = core_.workers;
    return has_started_ || (core_.training.version() > 0 && core_.has_listened()) ||
           (core_.timing.outlasts(core_.age, core_.timing.join_timeout) &&
            workers.live() >= workers.size() - core_.training.guard().faulty());
  }

  /// Moves on to whichever phase the last message has made due.
  void review() {
    if (phase_ < phase::stopping)
      review_succession();
    if (phase_ == phase::gathering)
      applications_.ask_for_first_values(false);
    if (phase_ < phase::stopping && leader_epoch_ && early_end_ && core_.workers.is_deserted())
      end_early(*early_end_);
    const auto& workers = core_.workers;
    const int needed = workers.needed(is_under_way());
    const bool enough = (workers.live() >= needed && others_->has_enough_servers()) ||
                        (is_under_way() && core_.training.is_complete());
    if (phase_ == phase::training && !enough) {
      enter(phase::paused);
      announce(core_.out.self(), event_kind::paused,
               fmt::format("paused at step {} with {} of {} workers needed; waiting {} for {}",
                           core_.training.version(), workers.live(), needed,
                           config::to_string(core_.timing.join_timeout), awaited()),
               true);
    } else if ((phase_ == phase::gathering || phase_ == phase::paused) && enough &&
               others_->is_ready() && !applications_.lacks_first_values()) {
      const auto kind =
          std::exchange(has_started_, true) ? event_kind::resumed : event_kind::started;
      announce(core_.out.self(), kind,
               fmt::format("{} with {} workers", name_of(event{kind}), workers.live()));
      enter(phase::training);
      round_.restart_deadline(now());
      work_.begin();
    }
    if (phase_ == phase::training)
      review_training();
    if (phase_ == phase::stopping && has_said_farewell())
      report_result();
  }

  /// Applications take longer than others: they fetch the final model, and one of them scores it.
  bool has_said_farewell() const {
    const auto& timing = core_.timing;
    const bool has_workers = core_.workers.live() > 0;
    const bool is_patient = has_workers && core_.application && end_.status == run_status::finished;
    return (!has_workers && core_.servers.live() == 1) ||
           timing.outlasts(ticks_in_phase_, is_patient ? timing.join_timeout : timing.timeout);
  }

  void review_succession() {
    others_->review();
    if (const auto& end = others_->outcome()) {
      resign(*end);
    } else if (const auto leader_epoch = others_->leader_epoch(); leader_epoch != leader_epoch_) {
      if (!leader_epoch && has_started_)
        announce(core_.out.self(), event_kind::stood_down, "is a backup from now on");
      leader_epoch_ = leader_epoch;
      enter(leader_epoch ? phase::gathering : phase::standby);
      work_.start_over();
    }
  }

  void review_training() {
    if (round_.is_overdue(core_.training.round(), now()))
      work_.pass_deadline();
    work_.advance(); // One worker fewer can complete a round.
    if (const auto pause = round_.watch(core_.training.round(), now()))
      delayed_anon_send(server_actor(this), *pause, deadline_alarm{});
    if (const auto& reason = core_.training.divergence())
      stop_run({.status = run_status::failed, .reason = *reason, .has_diverged = true});
    else if (core_.training.is_complete() && others_->is_settled())
      stop_run({});
  }

  duration now() { return clock().now().time_since_epoch(); }

  // -- Training -----------------------------------------------------------------------------------

  void on(const pull& message) {
    if (phase_ == phase::training)
      work_.answer(message);
    else if (phase_ == phase::stopping)
      core_.out.send(message.head.from, final_word());
    else
      core_.out.send(message.head.from, heartbeat{});
  }

  void on(const push& message) {
    if (phase_ == phase::training)
      work_.take(message);
    else if (phase_ == phase::paused)
      work_.hold(message);
  }

  void on_rate(double lr) {
    if (const auto reason = objection_to_lr(lr, core_.training.given().parts))
      core_.announce(core_.out.self(), event_kind::refused, *reason, true);
    else
      core_.training.fix_learning_rate(lr);
  }

  void on(const state_reply& message) {
    if (const auto obstacle = applications_.take(message))
      fail(*obstacle);
  }

  void on(const state_request& message) {
    if (phase_ == phase::stopping && core_.application && message.is_final)
      applications_.lend_final_model(message);
  }

  void on(const user_metrics& message) {
    if (leader_epoch_)
      applications_.take(message);
  }

  // -- The end ------------------------------------------------------------------------------------

  stop final_word() const { return {.status = end_.status, .reason = end_.reason}; }

  void fail(std::string reason) {
    stop_run({.status = run_status::failed, .reason = std::move(reason)});
  }

  void end_early(ending end) {
    if (end.status == run_status::finished && !core_.training.is_complete()) {
      announce(core_.out.self(), event_kind::ended_early,
               fmt::format("ends the run at step {} of {}, since the workers' loops have ended",
                           core_.training.version(), core_.training.steps()));
      core_.training.end_here();
    }
    stop_run(std::move(end));
  }

  void on_halt(const halt& order) {
    if (phase_ == phase::stopping) {
      report_result();
    } else if (order.spares_workers || !leader_epoch_) {
      resign(order.end);
    } else {
      stop_run(order.end);
      delayed_anon_send(server_actor(this), hurried_farewell, order);
    }
  }

  /// Ends the run for everyone.
  void stop_run(ending end) {
    if (phase_ >= phase::stopping)
      return;
    const bool is_at_the_end = end.status == run_status::finished;
    end_ = is_at_the_end ? core_.host->judge_end(core_.training.version()) : std::move(end);
    enter(phase::stopping);
    tell_other_servers(final_word());
    // A worker that was given up as lost may yet read this, and then need not wait for us.
    for (int rank = 0; rank < core_.workers.size(); ++rank)
      if (core_.workers.is_live(rank) || core_.workers.state(rank) == presence::lost)
        core_.out.send(member::worker(rank), final_word());
  }

  /// Ends it for this server alone.
  void resign(ending end) {
    end_ = std::move(end);
    tell_other_servers(leave{.status = end_.status, .reason = end_.reason_or_status()});
    report_result();
  }

  void checkpoint_if_sound() {
    if (is_sound_ && !core_.training.divergence() && core_.training.version() > 0)
      core_.checkpoint();
  }

  void report_result() {
    const auto& training = core_.training;
    checkpoint_if_sound();
    const bool has_missed_the_end =
        end_.status == run_status::finished &&
        (!leader_epoch_ || !training.is_complete() || others_->is_busy());
    enter(phase::ended);
    core_.host->concluded(
        {.end = end_,
         .server = core_.rank(),
         .is_spare = (!leader_epoch_ && others_->is_overruled()) || has_missed_the_end,
         .is_backup = !leader_epoch_,
         .final_model = training.model(),
         .steps = training.version(),
         .examples = training.examples(),
         .bytes_up = core_.workers.bytes_sent(),
         .bytes_down = core_.bytes_down(),
         .staleness_bound = training.rule().bound(),
         .records = training.records(),
         .states = core_.workers.final_states(),
         .server_states = core_.servers.final_states(),
         .drifts = others_->drifts()});
  }

  server_core core_;
  std::unique_ptr<replication> others_;
  dispatcher work_{core_, *others_};
  server_handover applications_{core_};
  std::optional<int64_t> leader_epoch_;
  phase phase_;
  int64_t ticks_in_phase_ = 0;
  std::map<member, int> events_in_tick_;
  round_timer round_{core_.training.rule().deadline()};
  bool has_started_ = false;
  bool is_sound_ = true; ///< False after an exception, which may have left an update half done.
  ending end_;
  /// How the run ends if all workers quit: as finished if any has come to the end of its loop.
  std::optional<ending> early_end_;
};

} // namespace

server_actor spawn_server(caf::actor_system& system, server_setup setup) {
  const auto settings = setup.replication;
  return system.spawn<server>(server_core(std::move(setup)), settings);
}

} // namespace starling
