#include <utility>

#include <starling/actors/server/stepping_dispatcher.hpp>

namespace starling {

void stepping_dispatcher::note_arrival(member worker) {
  heritage_.erase(worker);
  settings_check_.note_arrival(worker);
  states_.give_up_on(worker);
}

void stepping_dispatcher::hand_out_to_all() {
  for (const auto worker : comm_.members().live_others(role::worker))
    hand_out(worker);
}

void stepping_dispatcher::forget(member worker) {
  dispatcher::forget(worker);
  newcomers_.erase(worker);
  heritage_.erase(worker);
}

void stepping_dispatcher::take(const loop_state_reply& message) {
  if (training_.aggregation().is_on()) // One worker's word is not enough.
    return;
  states_.keep(message.state);
  for (const auto worker : std::exchange(newcomers_, {}))
    heritage_[worker] = message.state;
  has_new_state_ = true;
}

// A loop that joins a run under way gets its schedulers from one that is in it. After a restart of
// the whole run each has its own saved ones, which may differ by a few steps. That matters only
// where the workers' settings are compared in each round.
bool stepping_dispatcher::must_wait_for_state(member worker) {
  if (heritage_.contains(worker) || !workers_.wants_state(worker) || training_.version() == 0 ||
      training_.aggregation().is_on())
    return false;
  auto holders = donors();
  std::erase_if(holders, [&](member other) { return round_of_donor(other) == 0; });
  if (holders.empty())
    return false;
  newcomers_.insert(worker);
  states_.fetch(round_of_donor(holders.front()), holders);
  return true;
}

bool stepping_dispatcher::take_news_for_newcomers() {
  return std::exchange(has_new_state_, false) || !std::exchange(newcomers_, {}).empty();
}

std::optional<loop_brief> stepping_dispatcher::take_brief(member worker) {
  if (!score_every_)
    return std::nullopt;
  auto brief = brief_for(worker);
  if (auto found = heritage_.extract(worker))
    brief.state = std::move(found.mapped());
  return brief;
}

// When an evaluation is due, it goes to the first worker that can run it. The final model is
// evaluated when it is fetched.
bool stepping_dispatcher::claims_score(member worker) {
  if (!score_every_ || !workers_.can_score(worker) ||
      training_.version() / *score_every_ <= scored_version_ / *score_every_)
    return false;
  scored_version_ = training_.version();
  return true;
}

std::optional<update_record> stepping_dispatcher::apply_exchanged(const aggregate& merged) {
  staged_round_ = merged.is_lost() ? 0 : training_.round();
  staged_ = {exchanged_.attempt, training_.lr_for(merged), merged.how.encode()};
  return training_.apply(merged);
}

void stepping_dispatcher::stage(model& next, member worker, int64_t last, bool has_last) const {
  if (exchange_ == nullptr)
    return;
  if (has_last && last > 0 && last == staged_round_ &&
      std::ranges::binary_search(exchanged_.holders, worker)) {
    next.values.parameters = {};
    next.exchanged.staged = staged_;
  } else {
    next.exchanged.optimizer = training_.save_optimizer(static_cast<size_t>(next.lane()));
  }
}

void stepping_dispatcher::announce(const update_record& done) {
  dealer_.note_step();
  if (report(done) && !training_.is_complete())
    checkpoints_.checkpoint();
  replication_.stepped();
}

} // namespace starling
