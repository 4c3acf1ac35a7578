#include <utility>

#include <starling/runtime/node/admin/admin_service.hpp>
#include <starling/runtime/node/admin/metrics_server.hpp>
#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/node/hosting/launcher.hpp>
#include <starling/runtime/node/hosting/session.hpp>
#include <starling/runtime/node/progress/console.hpp>
#include <starling/runtime/node/progress/recorder.hpp>
#include <starling/runtime/simulation/simulation.hpp>
#include <starling/runtime/storage/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/storage/checkpoints/worker_checkpoints.hpp>
#include <starling/runtime/storage/folder/shared_results.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

using namespace std::chrono_literals;
using wall_clock = std::chrono::steady_clock;

constexpr duration poll_interval = 50ms;
/// From an interruption until an evaluation, even of the last model, is given up.
constexpr duration evaluation_grace = 2s;
/// How far a simulation runs before signals and the progress line get a turn.
constexpr int events_in_slice = 64;

/// The hosting thread's side of a node: all that its actors must not wait for.
class session {
public:
  session(const plan& run, node_role part, run_folder& folder, const host_options& given)
      : given_(given),
        folder_(folder),
        display_(run.training.steps, given.quiet),
        checkpoints_(run.cluster, run.facts(), run.training.steps, part.hosted, folder.store()),
        worker_checkpoints_(run.cluster, run.facts(), part.hosted, folder.store()),
        // Children of one `run` share a folder, and so can all add to its metrics.
        own_metrics_(given.is_supervised() ? folder.metrics() : folder.own() / "metrics.jsonl"),
        can_be_rejoined_(!part.listeners.empty() && !given.is_supervised()),
        shows_progress_(!given.is_supervised() || part.hosted.front().peers.first == 0) {
    for (const fault_schedules faults(run.faults); const auto& spec : part.hosted)
      take_stock(run, spec, faults);
    monitor::settings watching{
        .steps = run.training.steps,
        .eval_every = run.eval_every,
        .checkpoint_every = given.simulated ? checkpoint_interval::of_simulation(run)
                                            : checkpoint_interval::of_process(
                                                  run, part.hosted,
                                                  given.is_supervised() || is_on_one_machine(run)),
        .evaluates = run.task.data != nullptr,
        .logs_pushes = given.simulated && run.cluster.simulation.log_pushes,
        .clock =
            [this] { return virtual_ ? virtual_->now() : wall_clock::now().time_since_epoch(); },
        .servers = owners_running_,
        .has_rivals = folder.has_rivals(),
        .servers_echo = run.cluster.replication.byzantine > 0 || run.gossip,
        .attackers = attackers_in(run.faults),
        .gossip = run.gossip};
    if (given.watcher)
      watching.on_step = std::bind_front(&node_watcher::stepped, given.watcher);
    if (recorder_ && !given.simulated)
      watching.on_status = open_desk(run, part);
    monitor_ = std::make_shared<monitor>(std::move(watching));
    if (recorder_ && (given.resume || given.joins_live_run))
      resume(run, given.resume);
    part.loop = given.loop;
    part.identity = folder.store()->identity();
    const checkpoint_source saved{
        .newest = std::bind_front(&owner_checkpoints::take, &checkpoints_),
        .recall = std::bind_front(&worker_checkpoints::recall, &worker_checkpoints_),
        .newer = std::bind_front(&owner_checkpoints::newer_than, &checkpoints_)};
    if (given.simulated)
      actors_ = &simulation_.emplace(virtual_.emplace(), run, monitor_, saved).actors();
    else
      actors_ = &node_
                     .emplace(given.system != nullptr ? *given.system : real_.emplace().get(), run,
                              std::move(part), monitor_, saved)
                     .actors();
    if (given.watcher)
      given.watcher->started(*actors_);
  }

  ending run() {
    while (!is_over()) {
      if (shows_progress_)
        display_.refresh(monitor_->latest());
      attend_to_the_outside();
      auto item = next_report();
      try {
        if (item)
          std::visit([&](auto& typed) { on(typed); }, *item);
      } catch (const std::exception& failure) {
        if (owners_running_ == 0 && recorder_)
          throw;
        // Say, the disk is full. The server is stopped in good order, so that its model is tried.
        own_failure_ = own_failure_.value_or(
            ending{.status = run_status::failed, .reason = explained(failure)});
        halt({.end = *own_failure_, .spares_workers = folder_.has_rivals()});
      }
    }
    if (const auto missed = faults_to_come_.begin();
        missed != faults_to_come_.end() && end_.status == run_status::finished)
      logger().warn("the run was over before the planned {} of {}; lower that fault's `at`",
                    missed->first.first, to_string(missed->first.second));
    if (given_.prints_the_end)
      tell_of_the_end();
    given_.on_end(end_);
    return end_;
  }

private:
  // Under a supervisor, the user hears of a failure from the server that has the result.
  void tell_of_the_end() const {
    if (end_.status == run_status::failed && (has_result_ || own_failure_ || !given_.parent))
      logger().error("{}", end_.reason);
    else if (!has_result_ && !given_.parent)
      logger().info("{}", name_of(end_.status));
  }

  void take_stock(const plan& run, const config::node& spec, const fault_schedules& faults) {
    owners_running_ += spec.owners().count;
    workers_running_ += spec.workers.count;
    for (const auto who : members_of(spec))
      for (const auto& [kind, count] : faults.of(who)->counts)
        faults_to_come_[{name_of(kind), who}] = count;
    // Where all servers train at once, the first keeps the run's log and each other its own.
    const auto metrics = run.cluster.replication.byzantine > 0 && spec.servers.first > 0
                             ? folder_.own() / "metrics.jsonl"
                             : folder_.metrics();
    if (spec.owners().count > 0 && !recorder_)
      recorder_.emplace(run, run.place(spec), folder_, metrics,
                        [this] { return gives_up_evaluating(); });
  }

  std::function<void(const status_report&)> open_desk(const plan& run, node_role& part) {
    admin_ = std::make_shared<admin_service>(
        run, part.hosted, given_.is_supervised() || part.hosted.size() == run.cluster.nodes.size());
    part.answer = std::bind_front(&admin_service::answer, admin_);
    const auto first = std::ranges::find_if(
        part.hosted, [](const config::node& spec) { return spec.owners().count > 0; });
    first_owner_ = {.kind = run.gossip ? role::peer : role::server, .rank = first->owners().first};
    if (!given_.is_supervised() || first_owner_.rank == 0)
      scraped_ = serve_metrics(run, admin_->board, folder_.has_rivals());
    return [own = admin_](const status_report& status) { own->board.note(status); };
  }

  void obey(const operator_order& order) {
    monitor_->happened({.kind = event_kind::ordered,
                        .subject = first_owner_,
                        .text = "is told " + to_string(order)});
    std::visit(
        [&]<class Order>(const Order& typed) {
          if constexpr (std::is_same_v<Order, stop_order>)
            halt({.end = stop_request{}.end});
          else
            actors_->tell_owners(caf::make_message(typed));
        },
        order);
    if (std::holds_alternative<set_learning_rate>(order)) // Or a restart would forget it.
      actors_->tell_owners(caf::make_message(checkpoint_now{}));
  }

  /// Workers outlive the servers of their node as long as there are others to work for.
  bool is_over() const {
    return owners_running_ == 0 && (workers_running_ == 0 || !folder_.has_rivals());
  }

  void resume(const plan& run, bool is_asked_for) {
    const int64_t steps = run.training.steps;
    const auto resumed = checkpoints_.resume();
    if (!resumed) {
      if (is_asked_for)
        logger().warn("there is no checkpoint in {}, so the run starts afresh{}",
                      folder_.own().string(),
                      folder_.has_rivals() ? ", unless another node has one" : "");
      return;
    }
    logger().info("resuming from step {}", resumed->number("step"));
    if (const auto planned = resumed->number("last_step"); planned != steps)
      logger().warn("the run now ends at step {}, not {}, and its schedule follows{}", steps,
                    planned, run.cluster.run.steps ? "" : "; to keep the length, set run.steps");
    monitor_->resume_from(*resumed);
  }

  /// Virtual time stands still while a report is dealt with, so none is ever skipped or late.
  std::optional<report> next_report() {
    if (!virtual_)
      return monitor_->next(poll_interval);
    for (int count = 0; count < events_in_slice && !monitor_->has_reports(); ++count)
      virtual_->step();
    return monitor_->has_reports() ? monitor_->next({}) : std::nullopt;
  }

  void attend_to_the_outside() {
    if (admin_) {
      admin_->board.note(monitor_->latest());
      for (const auto& order : admin_->take_orders())
        obey(order);
    }
    auto request = given_.stop_requested();
    if (const auto& parent = given_.parent) {
      for (const auto& all = parent->notices(); notices_passed_ < all.size(); ++notices_passed_)
        actors_->report_gone(all[notices_passed_]);
      if (const auto& end = parent->end(); end && !request)
        request = {.end = *end};
    }
    if (!halted_at_ && request) {
      logger().info("stopping");
      halt({.end = request->end, .spares_workers = can_be_rejoined_ && request->may_be_back});
    }
    // A server that was frozen or cut off at the end would otherwise wait for a run that is over.
    if (folder_.has_rivals() && owners_running_ > 0 && !halted_at_ &&
        recorded_status(folder_.summary()) == run_status::finished)
      halt({.spares_workers = true});
    const auto dialling = node_ ? node_->dialling() : wire::dial_status{};
    if (dialling.is_name_taken)
      throw name_taken(dialling.failure);
    if (dialling.is_refused)
      halt({.end = {.status = run_status::failed, .reason = dialling.failure},
            .spares_workers = true});
  }

  void halt(const starling::halt& order) {
    if (halted_at_)
      return;
    halted_at_ = wall_clock::now();
    if (owners_running_ > 0)
      actors_->halt_owners(order);
    else
      actors_->halt_workers(order.end);
  }

  bool gives_up_evaluating() const {
    return given_.stop_requested() &&
           (!halted_at_ || wall_clock::now() - *halted_at_ > evaluation_grace);
  }

  void on(const timed_event& item) {
    const auto& news = item.news;
    if (const auto planned = faults_to_come_.find({name_of(news), news.subject});
        planned != faults_to_come_.end()) {
      if (--planned->second == 0)
        faults_to_come_.erase(planned);
    }
    if (given_.watcher)
      given_.watcher->happened(news);
    if (news.kind ==
        (recorder_ ? event_kind::started : event_kind::found)) // By now the nodes agree on the id.
      logger().debug("this is run {}", wire::to_hex(folder_.store()->run()));
    if (recorder_ && news.kind == event_kind::found)
      return; // The server, being here, speaks for itself.
    // A crowd that joins at the start is no news.
    has_started_ |= news.kind == event_kind::started;
    const bool is_routine =
        !news.is_trouble &&
        (news.kind == event_kind::joined ? !has_started_
                                         : news.kind == event_kind::started && !shows_progress_);
    const auto level = news.is_trouble ? spdlog::level::warn : spdlog::level::info;
    logger().log(is_routine ? spdlog::level::debug : level, "{} {}", to_string(news.subject),
                 news.text);
    if (recorder_)
      recorder_->record(item);
    else if (news.planned)
      own_metrics_.append(to_json(item));
  }

  void on(const timed_push& item) { recorder_.value().record(item); }
  void on(const timed_note& item) {
    const auto score = recorder_.value().record(item);
    if (score)
      display_.scored(item.content.step, *score);
    post(score);
  }
  void on(measurement& point) {
    const auto& scored = recorder_.value().record(std::move(point));
    if (scored.is_logged)
      display_.measured(scored);
    post(scored.score);
  }
  void post(const std::optional<test_score>& score) {
    if (admin_ && score)
      admin_->board.note(*score);
  }
  void on(checkpoint_due& due) {
    if (due.who.kind == role::worker) {
      worker_checkpoints_.save(due.who.rank, std::move(due.state));
      return;
    }
    const int64_t step = due.state.number("step");
    const auto began = wall_clock::now();
    checkpoints_.save(due.who.rank, due.state);
    monitor_->note_checkpoint_cost(virtual_ ? checkpoint_interval::modelled_cost(due.state)
                                            : wall_clock::now() - began);
    if (admin_)
      admin_->board.note_checkpoint(due.who, step);
  }
  void on(const final_model& trained) { recorder_.value().record(trained); }

  void on(run_finished /*notice*/) {
    actors_->halt_owners({.end = {.status = run_status::interrupted}, .spares_workers = true});
  }

  void on(run_result& result) {
    owners_running_ = 0;
    // A server that crashes for good as planned is no failure, if there are others.
    if (result.is_known() || !result.is_spare)
      end_ = result.end;
    end_ = own_failure_.value_or(end_);
    if (!result.peers.empty() && result.steps == 0)
      explain_failed_dials();
    // An application's worker may still be fetching the final model from another server.
    if (halted_at_ || (result.is_known() && end_.status == run_status::finished && !given_.loop))
      actors_->halt_workers(end_);
    if (given_.loop && end_.status == run_status::finished && result.steps > 0 &&
        (!result.is_spare || workers_running_ == 0))
      given_.loop->mailbox->assign({.values = result.final_model,
                                    .step = result.steps,
                                    .what = assignment::purpose::finish});
    if (!result.is_spare) {
      result.end = end_;
      conclude(std::move(result));
    } else if (folder_.has_rivals()) {
      publish_best_result(folder_);
    }
  }

  void conclude(run_result result) {
    const auto summary = recorder_.value().finish(
        std::move(result), simulation_ ? std::optional(simulation_->trace()) : std::nullopt);
    end_ = summary.result.end;
    has_result_ = true;
    if (end_.status == run_status::finished && summary.result.is_of_few_peers())
      logger().warn(
          "only {} of {} peers reported here; if the others are only cut off, their result is the "
          "better",
          summary.result.peers.size(), summary.result.states.size());
    if (folder_.has_rivals())
      publish_best_result(folder_);
    const bool is_outdone =
        end_.status != run_status::finished && folder_.has_rivals() &&
        (summary.result.is_backup || recorded_status(folder_.summary()) == run_status::finished);
    const bool is_published = !exists(folder_.own() / folder_.summary().filename());
    if (!is_outdone || is_published)
      display_.finish(summary, is_published || given_.parent ? folder_.root() : folder_.own());
    else if (summary.result.steps > 0)
      logger().info("left the run at step {}; its model is in {}, and the best will be moved to {}",
                    summary.result.steps, folder_.own().string(), folder_.root().string());
  }

  void on(const worker_result& result) {
    --workers_running_;
    if (result.end.status == run_status::failed)
      actors_->report_gone({.rank = result.worker.rank, .reason = result.end.reason});
    if (owners_running_ > 0 || has_result_)
      return;
    if (end_.status == run_status::finished)
      end_ = result.end;
    if (is_over())
      explain_failed_dials();
  }

  void explain_failed_dials() {
    if (const auto dialling = node_ ? node_->dialling() : wire::dial_status{};
        !dialling.is_refused && !dialling.failure.empty())
      end_.reason += " (" + dialling.failure + ")";
  }

  const host_options& given_;
  run_folder& folder_;
  progress_display display_;
  owner_checkpoints checkpoints_;
  worker_checkpoints worker_checkpoints_;
  line_log own_metrics_; ///< For the faults of a node without a server.
  std::shared_ptr<monitor> monitor_;
  std::optional<recorder> recorder_;     ///< If a server is here.
  std::shared_ptr<admin_service> admin_; ///< The same, unless it is simulated.
  std::unique_ptr<metrics_server> scraped_;
  member first_owner_;
  size_t notices_passed_ = 0;

  // One pair or the other.
  std::optional<own_actor_system> real_;
  std::optional<node> node_;
  std::optional<virtual_system> virtual_;
  std::optional<simulation> simulation_;
  const local_actors* actors_ = nullptr;

  std::map<std::pair<std::string, member>, int> faults_to_come_; ///< How many of each kind.
  int owners_running_ = 0;                                       ///< Until all have ended.
  int workers_running_ = 0;
  bool can_be_rejoined_;
  bool shows_progress_; ///< Processes of peers share a terminal, and any may have the result to
                        ///< print.
  bool has_started_ = false;
  bool has_result_ = false;
  std::optional<wall_clock::time_point> halted_at_;
  std::optional<ending> own_failure_;
  ending end_;
};

} // namespace

ending host(const plan& run, node_role part, run_folder& folder, const host_options& given) {
  const bool writes_results =
      std::ranges::any_of(part.hosted, [](const auto& spec) { return spec.owners().count > 0; });
  try {
    return session(run, std::move(part), folder, given).run();
  } catch (const std::exception& failure) {
    if (writes_results)
      record_failure(folder, explained(failure));
    throw;
  }
}

} // namespace starling
