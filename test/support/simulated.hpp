#pragma once

#include <fmt/format.h>

#include <starling/kernels/vector_math.hpp>
#include <starling/runtime/simulation/simulation.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test {

/// Simulates a cluster file to its end, and checks on the way what must hold in any run.
class simulated_run {
public:
  explicit simulated_run(const std::string& text, const std::vector<std::string>& assignments = {})
      : run(make_plan(document_of(text, assignments))) {
    virtual_system clock;
    const auto seen = std::make_shared<watcher>(*this, clock);
    const simulation cluster(clock, run, seen, [this] { return checkpoint_; });
    while (!has_ended_ && clock.step(std::chrono::hours(10))) {
    }
    if (!has_ended_)
      violations.emplace_back("the run hung");
    // A queue holds at most one message of each type for each pair of actors.
    if (cluster.network().longest_queue() > std::variant_size_v<packet> * run.training.workers)
      violations.emplace_back("a queue grew");
    trace = cluster.trace();
  }

  floats theta() const { return values_of(result.final_model.parameters); }

  /// When each event of a kind happened to an actor, in virtual seconds.
  std::vector<double> times_of(const std::string& kind, member who) const {
    std::vector<double> times;
    for (const auto& [time, news] : events)
      if (news.kind == kind && news.subject == who)
        times.push_back(time);
    return times;
  }

  plan run;
  server_result result;
  std::string trace;
  double seconds = 0; ///< Until the last update.
  std::vector<std::pair<double, event>> events;
  std::vector<std::string> violations;

private:
  class watcher : public observer {
  public:
    watcher(simulated_run& owner, virtual_system& clock) : owner_(owner), clock_(clock) {}

    void happened(event news) override {
      // A restarted server goes back to its checkpoint, and does the steps since then again.
      if (news.kind == "crash" && news.subject.kind == role::server) {
        step_ = owner_.checkpoint_ ? owner_.checkpoint_->number("step") : 0;
        accepted_ = accepted_at_checkpoint_;
      }
      owner_.events.emplace_back(seconds_in(clock_.now()), std::move(news));
    }

    void judged(const push_record& record) override {
      if (record.result == outcome::accepted &&
          !accepted_.emplace(record.worker, record.seq).second)
        owner_.violations.push_back(
            fmt::format("gradient {} of worker-{} was accepted twice", record.seq, record.worker));
    }

    bool stepped(const update_record& update, const weights& snapshot) override {
      if (update.step != std::exchange(step_, update.step) + 1)
        owner_.violations.push_back(fmt::format("step {} came out of turn", update.step));
      if (!kernels::all_finite(snapshot.parameters))
        owner_.violations.push_back(fmt::format("the model is not finite at step {}", update.step));
      owner_.seconds = seconds_in(clock_.now());
      const auto every = owner_.run.cluster.run.checkpoint_every.steps;
      return every > 0 && update.step % every == 0;
    }

    void checkpointed(saved_state state) override {
      owner_.checkpoint_ = std::move(state);
      accepted_at_checkpoint_ = accepted_;
    }

    void server_ended(server_result last) override {
      owner_.result = std::move(last);
      owner_.has_ended_ = true;
    }

    void worker_ended(member /*worker*/, ending /*end*/) override {}

  private:
    simulated_run& owner_;
    virtual_system& clock_;
    int64_t step_ = 0;
    std::set<std::pair<int, int64_t>> accepted_;
    std::set<std::pair<int, int64_t>> accepted_at_checkpoint_;
  };

  static config::document document_of(const std::string& text,
                                      const std::vector<std::string>& assignments) {
    config::document file(text, "simulated.toml");
    for (const auto& assignment : assignments)
      file.set(assignment);
    return file;
  }

  std::optional<saved_state> checkpoint_;
  bool has_ended_ = false;
};

} // namespace starling::test
