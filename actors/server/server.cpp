#include <utility>

#include <fmt/format.h>

#include <starling/actors/protocol/former_members.hpp>
#include <starling/actors/protocol/lifecycle.hpp>
#include <starling/actors/server/dispatcher.hpp>
#include <starling/actors/server/failover.hpp>
#include <starling/actors/server/median_replication.hpp>
#include <starling/actors/server/round_timer.hpp>
#include <starling/actors/server/server.hpp>
#include <starling/actors/server/server_report.hpp>
#include <starling/actors/server/state_exchange.hpp>

namespace starling {
namespace {

/// After Ctrl-C, the user is waiting: a frozen worker gets this long to acknowledge the stop.
constexpr duration hurried_farewell = std::chrono::seconds(1);

/// About one member, so that a liar who keeps coming and going cannot fill the disk.
constexpr int events_in_tick_max = 4;

/// Takes a server through the phases of a run. The dispatcher does the training.
class server : public lifecycle {
public:
  explicit server(server_setup setup)
      : lifecycle(setup.own, setup.host),
        lying_servers_(setup.replication.byzantine),
        is_application_(setup.application.has_value()),
        waits_for_workers_(setup.waits_for_workers),
        training_(setup.training, std::move(setup.start)),
        workers_(comm_.members(),
                 {setup.training.workers + setup.founders, setup.min_workers,
                  setup.training.aggregation.rows_needed()},
                 setup.training.is_open),
        admitted_(setup.admission, comm_, lying_servers_ > 0 ? 0 : setup.servers),
        replication_(make_replication(setup)),
        fragments_(training_.given(), training_.model().parameters.size(), comm_, now()),
        coordinator_(make_coordinator()),
        dispatcher_(make_dispatcher(setup)),
        exchange_(training_, comm_, workers_,
                  setup.application && !setup.application->has_first_values),
        leader_epoch_(replication_->leader_epoch()) {
    if (setup.resume_from)
      checkpoints_.restore(*setup.resume_from);
    enter(leader_epoch_ ? phase::waiting : phase::backup);
  }

private:
  std::unique_ptr<replication> make_replication(const server_setup& setup) {
    comm_.members().add_all(role::server, setup.servers);
    comm_.members().add_all(role::worker, setup.training.workers);
    comm_.expect_liars(role::server, lying_servers_);
    comm_.expect_liars(role::worker, setup.training.aggregation.faulty(), setup.training.is_open);
    if (setup.replication.kind == config::replication_kind::failover)
      return std::make_unique<failover>(
          training_, comm_, workers_, checkpoints_, admitted_, *host_, now(),
          failover::settings{setup.newer_checkpoint, setup.admission.desk, waits_for_workers_});
    if (setup.replication.kind == config::replication_kind::byzantine)
      return std::make_unique<median_replication>(training_, comm_, setup.replication);
    return std::make_unique<replication>(training_, comm_);
  }

  std::unique_ptr<exchange_coordinator> make_coordinator() {
    const bool is_robust =
        training_.given().exchange.has_fragments && training_.aggregation().is_on();
    return (is_robust ? make_robust_coordinator
                      : make_mean_coordinator)({training_, comm_, workers_, fragments_, *host_});
  }

  std::unique_ptr<dispatcher> make_dispatcher(const server_setup& setup) {
    const dispatcher::references parts{
        training_,    *replication_,
        comm_,        workers_,
        checkpoints_, dealer_,
        states_,      *host_,
        now(),        setup.training.exchange.has_fragments ? coordinator_.get() : nullptr};
    if (setup.training.site == update_site::replicas)
      return make_aggregate_dispatcher(setup.may_recover || setup.resume_from, parts);
    const auto& loops = setup.application;
    return make_model_dispatcher(
        {.servers_may_lie = lying_servers_ > 0,
         .score_every = loops ? std::optional(loops->score_every) : std::nullopt},
        parts);
  }

  // -- Members ------------------------------------------------------------------------------------

  bool admit(const packet& message) override {
    const auto from = head_of(message).from;
    if (workers_.is_ruled_out(from) || admitted_.is_evicted(from))
      return false;
    // The transport has checked who it is. Its first job depends on what its heartbeat says.
    if (training_.given().is_open && from.kind == role::worker && from.rank >= 0 &&
        !is_from_view(message) && std::holds_alternative<heartbeat>(message)) {
      comm_.members().add(from);
      training_.enrol(from.rank);
    }
    if (!is_from_view(message))
      return false;
    // A worker's first job goes out as soon as it is met, and depends on what its loop can do.
    if (const auto* alive = std::get_if<heartbeat>(&message);
        alive != nullptr && from.kind == role::worker)
      workers_.hear(*alive);
    return true;
  }

  /// A backup sees the same comings and goings as the primary, and leaves it to announce them.
  void announce(event news) {
    if (leader_epoch_ && ++events_in_tick_[news.subject] <= events_in_tick_max)
      host_->happened(std::move(news));
  }

  void on_change(const view_change& change) override {
    const auto who = change.who;
    if (change.now == presence::lost) {
      write_off(who);
      announce(comm_.loss_of(who));
      return;
    }
    announce({event_kind::joined, who, "joined"});
    coordinator_->meet(change);
    fragments_.note(change);
    if (who.kind == role::server) {
      replication_->meet(change);
      admitted_.meet(who);
      send_heartbeat(who);
      return;
    }
    workers_.note_restart(who);
    if (change.has_restarted) {
      exchange_.note_restart(who);
      dealer_.note_restart(who);
    }
    dispatcher_->meet(change);
    if (current() == phase::training)
      dispatcher_->hand_out(who);
    else if (current() == phase::stopping)
      comm_.send(who, final_word());
    else if (leader_epoch_)
      send_heartbeat(who);
  }

  void write_off(member who) {
    dispatcher_->write_off(who);
    if (who.kind == role::worker && current() > phase::waiting)
      training_.write_off(who.rank);
  }

  void forget(member worker) {
    comm_.forget(worker);
    training_.forget(worker.rank);
    workers_.forget(worker);
    dealer_.note_restart(worker);
    states_.forget(worker);
    checkpoints_.forget(worker);
    replication_->forget(worker);
    coordinator_->forget(worker);
    dispatcher_->forget(worker);
    exchange_.forget(worker);
  }

  void evict(member who) {
    if (who == comm_.self()) {
      if (current() < phase::stopping)
        resign({.status = run_status::failed, .reason = registrar::eviction_notice});
      return;
    }
    if (!comm_.members().contains(who))
      return;
    if (comm_.members().is_live(who) && who.kind == role::worker)
      comm_.send(who, stop{.status = run_status::failed, .reason = registrar::eviction_notice});
    if (comm_.age() > 1) // Else it is one from before a restart.
      announce({event_kind::evicted, who, "is evicted"});
    comm_.members().depart(who, presence::left);
    if (who.kind == role::worker)
      workers_.note_eviction(who);
    write_off(who);
  }

  void on(const leave& message) {
    const auto who = message.head.from;
    if (who.kind == role::server)
      replication_->hear(message);
    const bool is_worker = who.kind == role::worker;
    // A newcomer whose loop ends before it has begun is no sign that an open run is over.
    const bool has_quit = message.has_quit && is_worker &&
                          (!waits_for_workers_ || training_.records().at(who.rank).applied > 0);
    // Other servers may have finished the run a little sooner.
    if (current() == phase::stopping ||
        (lying_servers_ > 0 && message.status == run_status::finished && !has_quit)) {
      comm_.members().depart(who, presence::finished);
      return;
    }
    const bool has_failed = message.status == run_status::failed;
    const bool is_lost = has_failed && is_worker && !message.has_quit;
    if (has_quit)
      workers_.note_quitting(message);
    // In a run without a length, the end of the loops is the end that was planned.
    const bool is_done =
        has_quit && message.status == run_status::finished && training_.steps() == endless;
    const auto gone = is_done ? presence::finished : presence::left;
    comm_.members().depart(who, is_lost ? presence::lost : gone);
    const bool is_work_shared = training_.given().site == update_site::replicas ||
                                dealer_.is_used() || training_.given().is_open;
    if (has_quit && message.status == run_status::finished && is_work_shared)
      last_loops_round_ = training_.round();
    write_off(who);
    const event news{.kind = is_lost ? event_kind::lost : event_kind::left,
                     .subject = who,
                     .text = (is_lost ? "is lost: " : "left: ") + config::printable(message.reason),
                     .is_trouble = !has_quit || message.status != run_status::finished};
    if (!leader_epoch_ && !is_worker && has_failed) // It may be the primary itself.
      host_->happened(news);
    announce(news);
  }

  void on(const worker_gone& notice) {
    const auto who = member::worker(notice.rank);
    if (current() == phase::stopping && end_.status == run_status::failed) {
      failing_workers_.insert(
          who); // It may only be obeying the stop, which its farewell will show.
      return;
    }
    workers_.rule_out(who);
    if (comm_.members().is_live(who)) {
      comm_.members().depart(who, presence::lost);
      write_off(who);
      announce({event_kind::lost, who, "is lost: " + notice.reason, true});
    }
    if (leader_epoch_ && !workers_.is_deserted() &&
        workers_.possible() < workers_.needed(has_started_ || training_.aggregation().is_on()))
      fail(fmt::format("too few workers are left to go on without {}: {}", to_string(who),
                       notice.reason));
  }

  // -- Inputs -------------------------------------------------------------------------------------

  void on_message(packet& message) override {
    const auto from = head_of(message).from;
    if (from.kind == role::worker)
      checkpoints_.count_upload(message);
    if (comm_.members().entry_of(from).has_departed)
      return;
    if (const auto* farewell = std::get_if<leave>(&message)) {
      on(*farewell);
    } else if (const auto* copy = std::get_if<admissions_copy>(&message)) {
      admitted_.hear(*copy);
    } else if (std::holds_alternative<exchange_report>(message) ||
               std::holds_alternative<slice_report>(message)) {
      coordinator_->hear(message);
    } else if (std::holds_alternative<fragment>(message) ||
               std::holds_alternative<slice_order>(message) ||
               std::holds_alternative<exchange_plan>(message)) {
      if (from.kind == role::server)
        replication_->hear(message); // It may be of a new epoch.
      if (training_.given().exchange.has_fragments)
        fragments_.hear(message);
    } else if (from.kind == role::worker) {
      std::visit([this](const auto& typed) { this->from_worker(typed); }, message);
    } else if (current() != phase::stopping || std::holds_alternative<catch_up_request>(message)) {
      replication_->hear(message);
    } else if (std::holds_alternative<stop>(message)) {
      comm_.members().depart(from, presence::finished);
      comm_.send(from, leave{});
    }
  }

  void from_worker(const auto& /*message*/) {}

  void from_worker(const heartbeat& message) {
    if (current() != phase::stopping)
      replication_->hear(message);
  }

  void from_worker(const push& message) {
    if (!leader_epoch_ || !coordinator_->holds_back(message))
      pass_on(message);
  }

  void pass_on(const push& message) {
    if (current() == phase::training)
      dispatcher_->take(message);
    else if (current() == phase::paused || current() == phase::waiting)
      dispatcher_->hold(message);
  }

  void from_worker(const pull& message) {
    dispatcher_->take(message);
    if (current() == phase::training && (message.lacks_model || !replication_->is_busy()))
      dispatcher_->hand_out(message.head.from);
  }

  void from_worker(const state_reply& message) {
    if (const auto obstacle = exchange_.take(message))
      fail(*obstacle);
  }

  void from_worker(const state_request& message) {
    if (current() == phase::stopping && is_application_ && message.is_final)
      exchange_.send_final_weights(message.head.from,
                                   dispatcher_->last_brief_for(message.head.from));
  }

  void from_worker(const loop_state_reply& message) {
    comm_.acknowledge(message.head.from); // It may be waiting to leave.
    if (leader_epoch_ && is_application_)
      dispatcher_->take(message);
  }

  void from_worker(const deal_request& message) {
    // A liar could use up the examples of the honest workers.
    if (has_started_ && !training_.aggregation().is_on() &&
        (current() == phase::training || current() == phase::paused))
      dealer_.take(message, current() == phase::paused);
  }

  void from_worker(const user_metrics& message) {
    if (leader_epoch_ && is_application_)
      metrics_.pass_on(message);
  }

  void on_repeat(const packet& transfer) override {
    if (const auto* message = std::get_if<push>(&transfer);
        message != nullptr && message->head.from.kind == role::worker &&
        current() == phase::training)
      dispatcher_->count_repeat(*message);
  }

  void on_local(input& next) override {
    if (const auto* order = std::get_if<halt>(&next))
      on(*order);
    else if (const auto* notice = std::get_if<worker_gone>(&next))
      on(*notice);
    else if (const auto* rate = std::get_if<lr_order>(&next))
      on(*rate);
    else if (auto* request = std::get_if<admission_order>(&next))
      admitted_.take(std::move(*request));
    else if (std::holds_alternative<checkpoint_now>(next) && can_checkpoint())
      dispatcher_->checkpoint();
  }

  void on(lr_order order) {
    if (const auto reason = objection_to_lr(order.lr, training_.given().parts))
      host_->happened({event_kind::refused, comm_.self(), *reason, true});
    else
      training_.fix_learning_rate(order.lr);
  }

  void send_heartbeat(member to) {
    comm_.send(to, replication_->signed_for(to, {.version = training_.version(),
                                                 .checkpoint = checkpoints_.last_step()}));
  }

  void on_tick() override {
    events_in_tick_.clear();
    metrics_.tick();
    idle_ticks_since_halt_ =
        halt_order_ && !comm_.is_progressing() ? idle_ticks_since_halt_ + 1 : 0;
    if (host_->is_watched()) {
      auto status = server_status(training_, comm_, checkpoints_);
      status.own.state = phase_name();
      status.is_backup = !leader_epoch_;
      host_->reported(status);
    }
    if (current() == phase::stopping) {
      comm_.send_to_live(role::worker, final_word());
      comm_.send_to_live(role::server, final_word());
      return;
    }
    for (const auto who : former_.take_overdue(comm_, role::worker, training_.given().workers))
      if (!training_.has_row_of(who.rank))
        forget(who);
    for (const auto& [who, known] : comm_.members().entries())
      if (who.kind == role::server ? who != comm_.self()
                                   : leader_epoch_ && known.state == presence::live)
        send_heartbeat(who);
    replication_->tick();
    fragments_.tick();
    // The default deadline guards against liars. Any other is there to cut off slow workers.
    if (comm_.is_progressing(role::worker) && training_.aggregation().faulty() > 0 &&
        training_.rule().deadline() == comm_.timing().timeout)
      round_.restart_deadline(now());
    if (current() == phase::waiting && is_time_to_tell_of_wait())
      announce({event_kind::waiting, comm_.self(), "is waiting for " + awaited()});
    review(); // A wait that has just come to a good end is not to fail.
    limit_waits();
  }

  // -- Time limits --------------------------------------------------------------------------------

  void limit_waits() {
    const auto& timing = comm_.timing();
    const bool is_idle = current() == phase::waiting || current() == phase::paused;
    if (is_idle && waits_for_workers_) {
      round_.tick(true);
      return;
    }
    const bool is_overdue = is_idle && has_lasted(timing.join_timeout);
    if (const auto& end = workers_.early_end();
        is_overdue && has_started_ && end && workers_.live() == 0)
      end_early(*end);
    else if (is_overdue)
      fail(fmt::format(
          "waited {} for {}; start the missing nodes sooner, or raise network.join_timeout",
          config::to_string(timing.join_timeout), awaited()));
    // An honest worker may be busy for as long as it likes. A liar could only pretend to be.
    const auto limit = timing.timeout + timing.join_timeout;
    if ((training_.aggregation().is_on() || lying_servers_ > 0) && has_started_ && leader_epoch_ &&
        (!training_.is_complete() || replication_->is_busy()) &&
        timing.outlasts(round_.tick(comm_.is_progressing()), limit))
      fail(fmt::format(
          "step {} has waited {} for {}; if they are only slow, raise network.join_timeout",
          training_.progress() + 1, config::to_string(limit), unanswered()));
  }

  std::string awaited() const {
    const bool lacks_workers = workers_.live() < workers_.needed(is_under_way());
    if (lacks_workers && training_.given().is_open)
      return "workers to join";
    if (!lacks_workers && exchange_.lacks_first_weights())
      return "the model's first values";
    if (!lacks_workers && replication_->is_ready() && !replication_->has_lease())
      return replication_->missing_votes();
    const auto names = comm_.members().missing(lacks_workers ? role::worker : role::server);
    return names.empty() ? "the workers that it had, for network.timeout" : names;
  }

  std::string unanswered() const {
    if (!has_enough_servers())
      return comm_.members().missing(role::server);
    std::vector<std::string> names;
    for (const auto other :
         replication_->is_busy() ? replication_->awaited() : dispatcher_->awaited())
      names.push_back(to_string(other));
    return config::listed(names, "and");
  }

  // -- Phases -------------------------------------------------------------------------------------

  bool has_enough_servers() const {
    const auto& members = comm_.members();
    return lying_servers_ == 0 ||
           members.live(role::server) >= members.size(role::server) - lying_servers_;
  }

  /// Whether the run can do without some workers. A resumed run gives them all a timeout to come
  /// back, but may have lost some before. And liars must not be able to prevent the start by
  /// staying away.
  bool is_under_way() const {
    return has_started_ || (training_.version() > 0 && comm_.has_listened()) ||
           (!training_.given().is_open &&
            comm_.timing().outlasts(comm_.age(), comm_.timing().join_timeout) &&
            workers_.live() >= workers_.size() - training_.aggregation().faulty());
  }

  void review() override {
    for (const auto who : admitted_.take_evicted())
      evict(who);
    if (current() < phase::stopping)
      review_succession();
    admitted_.review(current() < phase::stopping && leader_epoch_ && replication_->has_lease(),
                     replication_->successors());
    if (current() == phase::waiting)
      exchange_.request_first_weights();
    // A loop that has ended has done the work of those that are missing, so none need come back.
    if (workers_.live() == 0 && last_loops_round_ && training_.round() <= *last_loops_round_ + 1)
      workers_.rule_out_all();
    if (const auto& end = workers_.early_end();
        current() < phase::stopping && leader_epoch_ && end && workers_.is_deserted())
      end_early(*end);
    review_attendance();
    if (current() == phase::training)
      review_training();
    if (halt_order_)
      review_halt();
    if (current() == phase::stopping && has_said_farewell())
      report_result();
  }

  void review_succession() {
    replication_->review();
    if (const auto& end = replication_->decision()) {
      resign(*end);
    } else if (const auto epoch = replication_->leader_epoch(); epoch != leader_epoch_) {
      if (!epoch && has_started_)
        announce({event_kind::stood_down, comm_.self(), "is a backup from now on"});
      leader_epoch_ = epoch;
      enter(epoch ? phase::waiting : phase::backup);
      coordinator_->start_over();
      dispatcher_->start_over();
    }
  }

  /// After a restart, the first worker of an open run may be a newcomer, which has no state.
  bool may_miss_replicas() const {
    const auto has_replica = [&](member worker) { return workers_.replica_of(worker).has_value(); };
    return training_.given().is_open && training_.given().site == update_site::replicas &&
           training_.version() > 0 && !has_started_ && !comm_.has_listened() &&
           std::ranges::none_of(comm_.members().live_others(role::worker), has_replica);
  }

  void review_attendance() {
    const int needed = workers_.needed(is_under_way());
    const bool has_workers = workers_.live() >= needed;
    const bool are_enough = (has_workers && has_enough_servers() && replication_->has_lease()) ||
                            (is_under_way() && training_.is_complete());
    if (current() == phase::training && !are_enough) {
      enter(phase::paused);
      const auto limit = config::to_string(comm_.timing().join_timeout);
      announce({event_kind::paused, comm_.self(),
                fmt::format("paused at step {} with {} of {} workers needed; waiting {} for {}",
                            training_.progress(), workers_.live(), needed,
                            waits_for_workers_ ? "without limit" : limit, awaited()),
                true});
    } else if ((current() == phase::waiting || current() == phase::paused) && are_enough &&
               replication_->is_ready() && !exchange_.lacks_first_weights() &&
               !may_miss_replicas()) {
      event news{std::exchange(has_started_, true) ? event_kind::resumed : event_kind::started,
                 comm_.self()};
      news.text = fmt::format("{} with {} workers", name_of(news), workers_.live());
      announce(std::move(news));
      enter(phase::training);
      round_.restart_deadline(now());
      dispatcher_->begin();
    }
  }

  void review_training() {
    if (round_.is_overdue(training_.round(), now()))
      dispatcher_->pass_deadline();
    dispatcher_->advance(); // One worker fewer can complete a round.
    while (const auto message = coordinator_->take_released()) {
      dispatcher_->take(*message);
      dispatcher_->advance();
    }
    if (const auto due = round_.watch(training_.round(), now()))
      wake_at(*due);
    if (const auto& reason = training_.divergence())
      stop_run({.status = run_status::failed, .reason = *reason, .has_diverged = true});
    else if (const auto& obstacle = dispatcher_->obstacle())
      fail(*obstacle);
    else if (training_.is_complete() && replication_->is_settled())
      stop_run({});
  }

  // -- The end ------------------------------------------------------------------------------------

  stop final_word() const { return {.status = end_.status, .reason = end_.reason}; }

  /// Applications take longer than others: they fetch the final model, and one of them scores it.
  bool has_said_farewell() const {
    const auto is_failing = [&](member worker) { return failing_workers_.contains(worker); };
    const bool has_workers =
        has_lasted(comm_.timing().tick)
            ? !std::ranges::all_of(comm_.members().live_others(role::worker), is_failing)
            : workers_.live() > 0;
    const bool is_patient = has_workers && is_application_ && end_.status == run_status::finished;
    return (!has_workers && comm_.members().live(role::server) == 1) || now() >= hurried_until_ ||
           has_lasted(is_patient ? comm_.timing().join_timeout : comm_.timing().timeout);
  }

  void fail(std::string reason) {
    stop_run({.status = run_status::failed, .reason = std::move(reason)});
  }

  void on_failure(const std::string& reason) override {
    is_sound_ = false;
    ending end{.status = run_status::failed, .reason = to_string(comm_.self()) + ": " + reason};
    if (comm_.members().live(role::server) > 1)
      resign(std::move(end));
    else
      stop_run(std::move(end));
  }

  void end_early(ending end) {
    if (end.status == run_status::finished && !training_.is_complete()) {
      if (training_.steps() != endless)
        announce({event_kind::ended_early, comm_.self(),
                  fmt::format("ends the run at step {} of {}, since the workers' loops have ended",
                              training_.version(), training_.steps())});
      training_.end_here();
    }
    stop_run(std::move(end));
  }

  void on(const halt& order) {
    const bool may_train = current() == phase::training || current() == phase::paused;
    if (may_train && !halt_order_ && !dispatcher_->wind_down())
      halt_order_ = order;
    else
      obey(order);
  }

  /// A replica that is busy or frozen gets a timeout to send the state for the last checkpoint.
  void review_halt() {
    if (current() >= phase::stopping || dispatcher_->wind_down() ||
        comm_.timing().outlasts(idle_ticks_since_halt_, comm_.timing().timeout))
      obey(std::exchange(halt_order_, std::nullopt).value());
  }

  void obey(const halt& order) {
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
  void stop_run(ending end) {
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
  void resign(ending end) {
    end_ = std::move(end);
    replication_->retire();
    comm_.send_to_all(role::server,
                      leave{.status = end_.status, .reason = end_.reason_or_status()});
    report_result();
  }

  bool can_checkpoint() const {
    return is_sound_ && !training_.divergence() && training_.progress() > 0;
  }

  void report_result() {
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

  int lying_servers_;
  bool is_application_;
  bool waits_for_workers_;
  pipeline training_;
  worker_roster workers_;
  registrar admitted_;
  former_members former_;
  data_dealer dealer_{
      comm_, training_.given().workers,
      training_.rule().runs_in_rounds() && !training_.given().sample && !training_.given().is_open};
  state_keeper states_{comm_, training_.aggregation().faulty() + 1};
  checkpointer checkpoints_{training_, dealer_, states_, comm_, *host_};
  std::unique_ptr<replication> replication_;
  fragment_exchange fragments_;
  std::unique_ptr<exchange_coordinator> coordinator_;
  std::unique_ptr<dispatcher> dispatcher_;
  server_state_exchange exchange_;
  metrics_relay metrics_{training_, *host_};
  round_timer round_{training_.rule().deadline()};
  std::optional<int64_t> leader_epoch_;
  std::map<member, int> events_in_tick_;
  std::set<member> failing_workers_;
  std::optional<halt> halt_order_; ///< While the server waits for a replica's state.
  int64_t idle_ticks_since_halt_ = 0;
  std::optional<int64_t> last_loops_round_; ///< In which a loop last came to its end.
  bool has_started_ = false;
  bool is_sound_ = true; ///< False after a failure, which may have left an update half done.
  duration hurried_until_ = duration::max();
  ending end_;
};

} // namespace

std::unique_ptr<state_machine> make_server(server_setup setup) {
  return std::make_unique<server>(std::move(setup));
}

} // namespace starling
