#pragma once

#include <ranges>

#include <fmt/format.h>

#include <starling/actors/worker/ledger.hpp>
#include <starling/kernels/row_math.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/runtime/node/progress/run_results.hpp>
#include <starling/runtime/simulation/simulation.hpp>
#include <starling/runtime/training/libtorch_backend.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/least_squares.hpp>

namespace starling::test {

/// Simulates a cluster file to its end, and checks on the way what must hold in any run.
class simulated_run {
public:
  /// With `interrupt_at`, it gets Ctrl-C at that time, and is then resumed.
  explicit simulated_run(const std::string& text, const std::vector<std::string>& assignments = {},
                         std::optional<duration> interrupt_at = {})
      : run(make_plan(document_of(text, assignments), libtorch_backend)) {
    least_squares_learner::adopt_for(run.task);
    const auto seen = std::make_shared<watcher>(*this);
    play(seen, interrupt_at);
    if (interrupt_at && result.end.status == run_status::interrupted)
      play(seen, std::nullopt);
  }

  floats theta() const { return values_of(result.final_model.parameters); }

  /// When each event of a kind happened to an actor, in virtual seconds.
  std::vector<double> times_of(const std::string& kind, member who) const {
    std::vector<double> times;
    for (const auto& [time, news] : events)
      if (name_of(news) == kind && news.subject == who)
        times.push_back(time);
    return times;
  }

  plan run;
  run_result result;
  std::string trace;
  int64_t updates = 0; ///< By all servers, those that were done again included.
  /// The furthest that two honest servers were apart after the same step, as a share of the norm.
  double spread = 0;
  double seconds = 0; ///< Until the last update.
  std::vector<std::pair<double, event>> events;
  std::vector<merged_model> surveys;
  std::vector<std::string> violations;
  int64_t joins = 0;             ///< Of machines that have replaced others.
  size_t checkpoint_tensors = 0; ///< In the largest checkpoint of a server.
  std::vector<update_record> steps;
  std::vector<double> step_seconds;

private:
  class watcher : public observer {
  public:
    explicit watcher(simulated_run& owner) : owner_(owner) {}

    /// A restarted server goes back to its checkpoint, and does the steps since then again.
    std::optional<saved_state> restart(int server) {
      histories_[server] = {};
      if (!checkpoints_.contains(server))
        return std::nullopt;
      copied(server, checkpoints_.at(server));
      return checkpoints_.at(server);
    }

    void happened(event news) override {
      owner_.events.emplace_back(seconds_in(clock->now()), std::move(news));
    }

    void judged(const push_record& record) override {
      if (record.result == outcome::accepted &&
          !histories_[record.server].accepted.emplace(record.worker, record.seq).second)
        owner_.violations.push_back(
            fmt::format("gradient {} of worker-{} was accepted twice", record.seq, record.worker));
    }

    bool stepped(const update_record& update, const weights& snapshot) override {
      // A server that only takes the others' model may skip steps.
      const int64_t before = std::exchange(histories_[update.rank].step, update.step);
      if (update.lr && !owner_.run.gossip ? update.step != before + 1 : update.step <= before)
        owner_.violations.push_back(fmt::format("step {} came out of turn", update.step));
      if (!kernels::all_finite(snapshot.parameters))
        owner_.violations.push_back(fmt::format("the model is not finite at step {}", update.step));
      owner_.seconds = seconds_in(clock->now());
      ++owner_.updates;
      owner_.steps.push_back(update);
      owner_.step_seconds.push_back(owner_.seconds);
      if (owner_.run.cluster.replication.byzantine > 0)
        compare_servers(update, snapshot.parameters);
      return is_checkpoint_due(update.step);
    }

    void models_merged(merged_model next, duration /*ago*/) override {
      owner_.surveys.push_back(std::move(next));
    }

    void stamp(int server, saved_state& state) override {
      state.put("history", {std::ssize(saved_histories_)});
      saved_histories_.push_back(histories_[server]);
      // Fragments are not saved, so the open round's gradients are asked for again.
      if (owner_.run.training.exchange.has_fragments)
        std::erase_if(saved_histories_.back().accepted,
                      [&](const auto& push) { return push.second >= state.number("round"); });
      // A step is reported once its models are merged, but is saved from when it is applied.
      if (owner_.run.cluster.replication.byzantine > 0)
        saved_histories_.back().step = state.number("step");
    }

    bool copied(int server, const saved_state& state) override {
      if (!state.any("history").empty()) // A peer copies only the step and the time.
        histories_[server] = saved_histories_.at(state.number("history"));
      return is_checkpoint_due(state.number("step"));
    }

    void checkpointed(member who, saved_state state) override {
      owner_.checkpoint_tensors = std::max(owner_.checkpoint_tensors, state.tensors().size());
      if (who.kind != role::worker)
        checkpoints_[who.rank] = std::move(state);
      else
        worker_checkpoints_[who.rank].push_back(std::move(state));
    }

    std::optional<saved_state> recall(int worker, int64_t kept_seq) {
      for (const auto& state : std::views::reverse(worker_checkpoints_[worker]))
        if (ledger::saved_matches(state, kept_seq))
          return state;
      return std::nullopt;
    }

    void concluded(run_result last) override { results.add(std::move(last)); }
    void metrics_logged(member /*who*/, metrics_record /*content*/) override {}
    void worker_ended(member /*worker*/, ending /*end*/) override {}

    run_results results{0};
    virtual_system* clock = nullptr;

  private:
    /// What went into a server's model. It follows the state into checkpoints and backups.
    struct history {
      int64_t step = 0;
      std::set<std::pair<int, int64_t>> accepted;
    };

    void compare_servers(const update_record& update, const tensor& model) {
      if (attackers_in(owner_.run.faults).contains(member::server(update.rank)))
        return;
      auto& others = models_by_step_[update.step];
      if (!others.empty())
        owner_.spread =
            std::max(owner_.spread,
                     std::sqrt(std::ranges::max(kernels::squared_distances_to(others, model))) /
                         kernels::norm(model));
      others.push_back(model);
      models_by_step_.erase(update.step - 50);
    }

    bool is_checkpoint_due(int64_t step) const {
      const auto every = owner_.run.cluster.run.checkpoint_every.steps;
      return every > 0 && step % every == 0;
    }

    simulated_run& owner_;
    std::map<int64_t, std::vector<tensor>> models_by_step_;
    std::map<int, history> histories_;
    std::vector<history> saved_histories_;
    std::map<int, saved_state> checkpoints_;
    std::map<int, std::vector<saved_state>> worker_checkpoints_;
  };

  void play(const std::shared_ptr<watcher>& seen, std::optional<duration> interrupt_at) {
    const int servers = run.cluster.owners();
    virtual_system clock;
    seen->clock = &clock;
    seen->results = run_results(servers, attackers_in(run.faults), run.gossip);
    const simulation cluster(clock, run, seen,
                             {.newest = std::bind_front(&watcher::restart, seen.get()),
                              .recall = std::bind_front(&watcher::recall, seen.get())});
    if (interrupt_at)
      clock.after(*interrupt_at,
                  [&] { cluster.actors().halt_owners({{run_status::interrupted}}); });
    while (!seen->results.is_complete() && clock.step(std::chrono::hours(4)))
      if (seen->results.has_finished())
        cluster.actors().halt_owners({{run_status::interrupted}, true});
    if (seen->results.is_complete())
      result = seen->results.take();
    else
      violations.emplace_back("the run hung");
    // A queue holds at most one message of each type for each pair of actors.
    const size_t hubs =
        servers + (run.training.exchange.is_partitioned ? run.cluster.workers() : 0);
    if (cluster.network().longest_queue() >
        std::variant_size_v<packet> * hubs * (run.cluster.trainers() + servers + cluster.joins()))
      violations.emplace_back("a queue grew");
    trace = cluster.trace();
    joins = cluster.joins();
  }

  static config::document document_of(const std::string& text,
                                      const std::vector<std::string>& assignments) {
    config::document file(text, "simulated.toml");
    for (const auto& assignment : assignments)
      file.set(assignment);
    return file;
  }
};

/// A run that must keep every invariant. `faults` are inline tables, with commas between them.
inline simulated_run simulate_soundly(const std::string& text, const std::string& faults,
                                      std::vector<std::string> assignments) {
  if (!faults.empty())
    assignments.push_back("fault=[" + faults + "]");
  simulated_run run(text, assignments);
  CAPTURE(run.violations);
  CHECK(run.violations.empty());
  return run;
}

} // namespace starling::test
