#include <utility>

#include <fmt/format.h>

#include <starling/actors/server/failover.hpp>

namespace starling {

failover::failover(server_core& core)
    : replication(core), fellows_(static_cast<size_t>(core.servers.size())) {}

// -- Hearing --------------------------------------------------------------------------------------

void failover::meet(int server) {
  fellows_.at(server) = {};
}

void failover::hear(const packet& message) {
  const auto& head = head_of(message);
  follow(head.epoch);
  const bool is_from_primary = head.from == primary() && head.epoch == core_.out.epoch();
  if (head.from == primary())
    ticks_without_primary_ = 0;
  if (const auto* timing = std::get_if<heartbeat>(&message)) {
    note_version(head.from, timing->version);
    fellows_.at(head.from.rank).is_current = true;
  } else if (const auto* receipt = std::get_if<verdict>(&message)) {
    note_version(head.from, receipt->model_seq);
    if (auto& unanswered = fellows_.at(head.from.rank).unanswered; unanswered == receipt->seq)
      unanswered.reset();
  } else if (const auto* copy = std::get_if<replica>(&message); copy && is_from_primary) {
    take_copy(*copy);
  } else if (const auto* order = std::get_if<stop>(&message); order && is_from_primary) {
    outcome_ = ending_of(*order);
    is_overruled_ = true;
  }
}

void failover::answer(const pull& question) {
  core_.out.send(question.head.from, verdict{.seq = question.seq, .model_seq = version()});
}

void failover::overhear(const heartbeat& message) {
  // It takes the word of more workers than may lie to depose a primary.
  if (const auto& head = message.head;
      head.epoch > core_.out.epoch() && epochs_of_workers_.add(head.from.rank, head.epoch, {}))
    follow(epochs_of_workers_.round_reached_by(core_.training.guard().faulty() + 1).value_or(0));
  if (message.is_served)
    unserved_.erase(message.head.from.rank);
  else
    unserved_.insert(message.head.from.rank);
}

void failover::follow(int64_t epoch) {
  if (epoch <= core_.out.epoch())
    return;
  core_.out.enter_epoch(epoch);
  ticks_without_primary_ = 0;
}

void failover::note_version(member server, int64_t version) {
  auto& known = fellows_.at(server.rank).version;
  known = std::max(known.value_or(0), version);
}

// -- Copying --------------------------------------------------------------------------------------

void failover::take_copy(const replica& copy) {
  const int64_t step = copy.state.number("step");
  note_version(copy.head.from, step);
  if (step > version()) {
    adopt(copy.state);
    for (auto& other : fellows_)
      other.is_current = false;
  }
  core_.out.send(copy.head.from, verdict{.seq = copy.seq, .model_seq = version()});
}

void failover::adopt(const saved_state& state) {
  core_.restore(state);
  if (core_.host->copied(core_.rank(), state) && !core_.training.is_complete())
    core_.checkpoint();
}

// One copy at a time is under way to each backup, so a slow one skips steps and holds up nothing.
void failover::send_copies() {
  std::optional<saved_state> state;
  for (const auto backup : core_.servers.live_others()) {
    auto& other = fellows_.at(backup.rank);
    if (other.unanswered || other.version.value_or(version()) >= version())
      continue;
    if (!state)
      state = core_.save();
    other.unanswered = ++replicas_sent_;
    other.ticks_unanswered = 0;
    core_.out.send(backup, replica{.seq = replicas_sent_, .state = *state});
  }
}

void failover::tick() {
  ticks_without_primary_ = leads() ? 0 : ticks_without_primary_ + 1;
  if (core_.servers.is_live(primary().rank))
    primary_versions_.push_back(fellows_.at(primary().rank).version.value_or(0));
  if (core_.timing.outlasts(std::ssize(primary_versions_), core_.timing.timeout))
    primary_versions_.pop_front();
  if (core_.training.is_complete() && ++ticks_since_last_step_ == 2 && leads())
    core_.checkpoint(); // The wait for a backup may be long.
  for (const auto backup : core_.servers.live_others()) {
    if (auto& other = fellows_.at(backup.rank); other.unanswered) {
      ++other.ticks_unanswered;
      core_.out.send(backup, pull{.seq = *other.unanswered});
    }
  }
  // The user is to learn of it while the primary still lives.
  const auto flaw = version() > 0 ? weakness() : std::nullopt;
  ticks_of_weakness_ = flaw ? ticks_of_weakness_ + 1 : 0;
  if (flaw && core_.timing.outlasts(ticks_of_weakness_, core_.timing.timeout) &&
      !std::exchange(has_warned_, true))
    core_.announce(core_.out.self(), event_kind::unprotected, *flaw, true);
}

std::optional<std::string> failover::weakness() const {
  const auto& workers = core_.workers;
  if (!leads() && workers.live() < workers.needed(true))
    return fmt::format(
        "hears {} workers, too few to take over; check that they can reach its address",
        workers.live());
  if (leads() && core_.servers.live() == 1)
    return "trains without a backup; start " + core_.servers.missing();
  for (const auto backup : core_.servers.live_others())
    if (const auto& other = fellows_.at(backup.rank);
        leads() && other.unanswered && other.ticks_unanswered > 0)
      return fmt::format("is {} steps ahead of {}, whose link is too slow to keep up",
                         version() - other.version.value_or(0), to_string(backup));
  return std::nullopt;
}

// -- Succession -----------------------------------------------------------------------------------

int64_t failover::next_epoch_of(int server) const {
  const int servers = core_.servers.size();
  return core_.out.epoch() + (server - primary().rank + servers - 1) % servers + 1;
}

/// The furthest on of the live backups and, among equals, the next in line.
bool failover::is_best_placed() const {
  const std::pair ours(version(), -next_epoch_of(core_.rank()));
  return std::ranges::none_of(core_.servers.live_others(), [&](member other) {
    const auto& theirs = fellows_.at(other.rank);
    return other != primary() &&
           (!theirs.is_current ||
            std::pair(theirs.version.value_or(0), -next_epoch_of(other.rank)) > ours);
  });
}

std::optional<std::string> failover::reason_to_take_over(bool has_started) const {
  const auto& workers = core_.workers;
  const int needed = core_.training.is_complete() ? 0 : workers.needed(has_started);
  const int rank = primary().rank;
  if (workers.live() < needed)
    return std::nullopt;
  if (core_.servers.state(rank) == presence::left)
    return "has left";
  if (const auto theirs = fellows_.at(rank).version;
      core_.servers.is_live(rank) && theirs && *theirs < version())
    return fmt::format("is only at step {}", *theirs);
  // If the workers still hear the primary, then it is this server that is cut off.
  if (core_.timing.outlasts(ticks_without_primary_, core_.timing.timeout) &&
      std::ranges::count_if(unserved_, [&](int worker) { return workers.is_live(worker); }) >=
          needed)
    return "is silent";
  return std::nullopt;
}

// A backup on a slow link may be far behind the checkpoints in a folder that it shares.
void failover::read_newer_checkpoint() {
  if (!core_.newer_checkpoint || std::exchange(looked_at_age_, core_.age) == core_.age)
    return;
  if (const auto saved = core_.newer_checkpoint(version()))
    adopt(*saved);
}

// A primary says that it leaves before it has written its last checkpoint. To wait a timeout for
// that file pays if this backup is behind by more than a timeout.
bool failover::awaits_last_checkpoint() const {
  return core_.servers.state(primary().rank) == presence::left && !primary_versions_.empty() &&
         version() < primary_versions_.front() &&
         !core_.timing.outlasts(ticks_without_primary_, core_.timing.timeout);
}

void failover::review() {
  if (outcome_)
    return;
  const auto& timing = core_.timing;
  // A backup that has no replica yet may find that the run has started, and needs fewer workers.
  if (!leads() && reason_to_take_over(true) && is_best_placed())
    read_newer_checkpoint();
  if (const auto reason = leads() ? std::nullopt : reason_to_take_over(version() > 0);
      reason && is_best_placed() && !awaits_last_checkpoint()) {
    core_.announce(
        core_.out.self(), event_kind::took_over,
        fmt::format("takes over at step {}, since {} {}", version(), to_string(primary()), *reason),
        true);
    follow(next_epoch_of(core_.rank()));
    core_.tell_live(core_.servers, heartbeat{.version = version()});
  }
  if (leads())
    send_copies();
  if (const auto limit = timing.timeout + timing.join_timeout;
      timing.outlasts(ticks_without_primary_, limit))
    outcome_ = {
        .status = run_status::failed,
        .reason = fmt::format(
            "{} waited {} for {}, or for enough workers to take over from it, and hears {} of "
            "them; start the missing nodes sooner, check their addresses, or raise "
            "network.join_timeout",
            to_string(core_.out.self()), config::to_string(limit), to_string(primary()),
            core_.workers.live())};
}

std::optional<int64_t> failover::leader_epoch() const {
  return leads() ? std::optional(core_.out.epoch()) : std::nullopt;
}

// A primary that has only just started may be behind a backup, which will then take over.
bool failover::is_ready() const {
  const auto others = core_.servers.live_others();
  const auto is_no_further = [&](member other) {
    const auto theirs = fellows_.at(other.rank).version;
    return theirs && *theirs <= version();
  };
  return core_.has_listened() || (std::ssize(others) + 1 == core_.servers.size() &&
                                  std::ranges::all_of(others, is_no_further));
}

// Once the workers are gone, a backup that lacks the last steps could not do them again.
bool failover::is_settled() const {
  return core_.timing.outlasts(ticks_since_last_step_, core_.timing.join_timeout) ||
         std::ranges::all_of(core_.servers.live_others(), [&](member other) {
           return fellows_.at(other.rank).version >= version();
         });
}

} // namespace starling
