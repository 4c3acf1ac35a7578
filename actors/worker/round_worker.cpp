#include <starling/actors/worker/contributor.hpp>
#include <starling/actors/worker/median_session.hpp>
#include <starling/actors/worker/primary_session.hpp>
#include <starling/actors/worker/server_replica.hpp>
#include <starling/actors/worker/worker_machine.hpp>

namespace starling {
namespace {

/// Computes a push for each job, and waits for the next.
class round_worker : public worker {
public:
  explicit round_worker(worker_setup setup) : worker(std::move(setup)) {
    if (setup_.lying_servers > 0)
      session_ = std::make_unique<median_session>(setup_, comm_);
    else
      session_ = std::make_unique<primary_session>(setup_, comm_);
  }

private:
  void take(saved_loop saved) override {
    // Only a server that has asked for it can use a state from before its time.
    const bool is_of_use = session_->round() > 0 || exchange_.take_recovery_request();
    saved.state.place = contributor_.place();
    if (current() == phase::stopping || (is_of_use && contributor_.is_current(saved)))
      exchange_.pass_on(std::move(saved.state));
  }

  void take(const early_bucket& bucket) override {
    if (!fragments_ || current() != phase::training || !session_->is_computing())
      return;
    const size_t size = bucket.gradient.size();
    const auto part = fragments_->layout_of(size).bucket(bucket.index);
    if (const auto payload = contributor_.take_early(bucket, part))
      fragments_->add_early(size, bucket.index, *payload, bucket.examples);
  }

  void take(contribution result) override {
    const bool is_as_announced = result.is_as_announced;
    if (current() != phase::training || !session_->is_computing()) {
      contributor_.drop(result);
    } else if (auto gradient = contributor_.take(std::move(result), comm_.bytes_sent())) {
      gradient->time = {.computing = take_microseconds(), .waiting = std::exchange(waited_, 0)};
      if (fragments_)
        send_in_fragments(*gradient, contributor_.trained_size(), is_as_announced);
      session_->submit(std::move(*gradient));
    }
  }

  /// Gives a job the values that the server has left out.
  void complete(job& work) {
    const auto& run = setup_.with_fragments.value();
    auto& values = work.values.parameters;
    const auto& [staged, optimizer] = work.exchanged;
    fragments_.value().begin(work.known.next_seq);
    if (staged)
      values = fragments_.value().take_aggregate(staged->attempt).value();
    if (run.site == update_site::server && staged)
      values = replica_.value().step(values, *staged);
    else if (run.site == update_site::server)
      replica_.emplace(run, values.to(setup_.where), optimizer);
    else if (run.optimizer.clip && !values.empty())
      values = kernels::scaled(kernels::clip_factor(values, *run.optimizer.clip), values);
    if (work.brief)
      work.brief->owns_aggregate = staged && run.site == update_site::replicas;
  }

  /// Since the last call, or 0.
  int64_t take_microseconds() {
    return (now() - std::exchange(clocked_at_, now()).value_or(now())) /
           std::chrono::microseconds(1);
  }

  // Between two pushes, the states of two loops in the same round could differ. Within a round of
  // local steps they do anyway.
  bool may_donate() const override {
    return !contributor_.is_busy() || setup_.filter.local_steps > 1;
  }

  void work() override {
    auto next = session_->next_job();
    if (session_->take_checkpoint_notice()) // Before the job leaves the state of that time behind.
      checkpoint();
    if (!next)
      return;
    enter(phase::training);
    waited_ += take_microseconds();
    if (fragments_)
      complete(*next);
    contributor_.begin(std::move(*next), comm_.bytes_sent());
  }

  void checkpoint() override { contributor_.checkpoint(); }

  contributor contributor_{setup_, own_trainer()};
  std::optional<server_replica> replica_;
  std::optional<duration> clocked_at_;
  int64_t waited_ = 0;
};

} // namespace

std::unique_ptr<state_machine> make_round_worker(worker_setup setup) {
  return std::make_unique<round_worker>(std::move(setup));
}

} // namespace starling
