#include <utility>

#include <spdlog/spdlog.h>

#include <starling/runtime/actor_system.hpp>
#include <starling/runtime/output/recorder.hpp>
#include <starling/tools/cli/console.hpp>
#include <starling/tools/cli/host.hpp>
#include <starling/tools/cli/signals.hpp>
#include <starling/tools/cli/supervisor.hpp>

namespace starling::cli {
namespace {

using namespace std::chrono_literals;

constexpr duration poll_interval = 50ms;
constexpr duration shutdown_limit = 3s;

exit_code code_of(run_status status) {
  if (status == run_status::finished)
    return exit_finished;
  return status == run_status::interrupted ? exit_interrupted : exit_failed;
}

/// The main thread's side of a node: all that its actors must not wait for.
class session {
public:
  session(const plan& run, node_role part, const run_folder& folder, const options& given)
      : folder_(folder),
        display_(run.training.steps, given.quiet),
        monitor_(std::make_shared<monitor>(monitor::settings{
            .steps = run.training.steps,
            .eval_every = run.eval_every,
            .evaluates = run.task.data != nullptr,
            .clock = [] { return std::chrono::steady_clock::now().time_since_epoch(); }})) {
    for (const auto& spec : part.hosted) {
      workers_running_ += spec.workers.count;
      if (spec.servers.count > 0)
        recorder_.emplace(run, folder);
    }
    if (given.supervised_port)
      parent_.emplace();
    node_.emplace(system_.get(), run, std::move(part), monitor_);
  }

  int run() {
    while (!is_over_) {
      attend_to_signals();
      auto item = monitor_->next(poll_interval);
      try {
        if (item)
          std::visit([&](auto& typed) { on(typed); }, *item);
      } catch (const std::exception& failure) {
        // Say, the disk is full. The server is stopped in good order, so that its model is tried.
        if (is_over_)
          throw;
        halt({.status = run_status::failed, .reason = failure.what()});
      }
      if (!is_over_)
        display_.refresh(monitor_->latest());
    }
    // A supervised worker has told the server why it left, and the user hears it from there.
    if (end_.status == run_status::failed && (recorder_ || !parent_))
      spdlog::error("{}", end_.reason);
    else if (!recorder_)
      spdlog::info("{}", name_of(end_.status));
    exit_within(shutdown_limit, code_of(end_.status));
    return code_of(end_.status);
  }

private:
  void attend_to_signals() {
    if (parent_)
      for (const auto& notice : parent_->take_notices())
        node_->report_gone(notice);
    if (is_interrupted() || (parent_ && parent_->has_died()))
      halt({.status = run_status::interrupted});
  }

  void halt(const ending& end) {
    monitor_->hurry();
    if (!std::exchange(is_halting_, true))
      node_->halt(end);
  }

  void on(const timed_event& item) {
    const auto& news = item.news;
    // Under a supervisor the server's node does the talking, and a crowd joining at once is no
    // news.
    const bool is_routine = (parent_ && !recorder_) || (news.kind == "joined" && item.step == 0);
    const auto level = news.is_trouble ? spdlog::level::warn : spdlog::level::info;
    spdlog::log(is_routine ? spdlog::level::debug : level, "{} {}", to_string(news.subject),
                news.text);
    if (recorder_)
      recorder_->record(item);
  }

  void on(measurement& point) { display_.measured(recorder_.value().record(std::move(point))); }

  void on(server_result& result) {
    is_over_ = true;
    const auto summary = recorder_.value().finish(std::move(result));
    display_.finish(summary, folder_.root());
    end_ = summary.result.end;
  }

  void on(const worker_result& result) {
    if (recorder_) {
      if (result.end.status == run_status::failed)
        node_->report_gone({.rank = result.worker.rank, .reason = result.end.reason});
      return;
    }
    if (end_.status == run_status::finished)
      end_ = result.end;
    is_over_ = --workers_running_ == 0;
    if (const auto failure = node_->dial_failure(); is_over_ && !failure.empty())
      end_.reason += " (" + failure + ")";
  }

  const run_folder& folder_;
  progress_display display_;
  std::shared_ptr<monitor> monitor_;
  std::optional<recorder> recorder_; ///< If the server is here.
  std::optional<parent_process> parent_;
  own_actor_system system_;
  std::optional<node> node_;
  int workers_running_ = 0;
  bool is_halting_ = false;
  bool is_over_ = false;
  ending end_;
};

} // namespace

int host(const plan& run, node_role part, const run_folder& folder, const options& given) {
  return session(run, std::move(part), folder, given).run();
}

} // namespace starling::cli
