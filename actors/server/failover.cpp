#include <utility>

#include <fmt/format.h>

#include <starling/actors/server/failover.hpp>

namespace starling {

// -- Hearing --------------------------------------------------------------------------------------

failover::other_server failover::known(member server) const {
  const auto found = servers_.find(server);
  return found == servers_.end() ? other_server{} : found->second;
}

void failover::hear(const packet& message) {
  const auto& head = head_of(message);
  const auto* alive = std::get_if<heartbeat>(&message);
  if (head.from.kind == role::worker) {
    hear_worker(std::get<heartbeat>(message));
    return;
  }
  follow(head.epoch);
  const bool is_from_primary = head.from == primary() && head.epoch == comm_.members().epoch();
  if (alive != nullptr) {
    note_version(head.from, alive->version);
    servers_[head.from].is_current = true;
  } else if (const auto* copy = std::get_if<backup_copy>(&message);
             copy != nullptr && is_from_primary) {
    take(*copy);
  } else if (const auto* order = std::get_if<stop>(&message); order != nullptr && is_from_primary) {
    decision_ = ending_of(*order);
    is_overruled_ = true;
  }
}

void failover::hear_worker(const heartbeat& message) {
  // It takes the word of more workers than may lie to depose a primary.
  if (const auto& head = message.head; head.epoch > comm_.members().epoch() &&
                                       epochs_of_workers_.add(head.from.rank, head.epoch, {}))
    follow(epochs_of_workers_.round_reached_by(training_.aggregation().faulty() + 1).value_or(0));
  if (message.is_served)
    unserved_.erase(message.head.from);
  else
    unserved_.insert(message.head.from);
}

void failover::follow(int64_t epoch) {
  if (epoch <= comm_.members().epoch())
    return;
  comm_.members().enter_epoch(epoch);
  followed_at_age_ = comm_.age();
  for (auto& [server, other] : servers_) {
    other.sent_version = 0;
    comm_.abandon<backup_copy>(server);
  }
}

void failover::note_version(member server, int64_t version) {
  auto& newest = servers_[server].version;
  newest = std::max(newest.value_or(0), version);
}

// -- Copying --------------------------------------------------------------------------------------

void failover::take(const backup_copy& copy) {
  const int64_t step = copy.state.number("step");
  note_version(copy.head.from, step);
  if (step > version()) {
    adopt(copy.state);
    for (auto& [server, other] : servers_)
      other.is_current = false;
  }
  // The primary waits for both before it sends the next copy, or ends the run.
  comm_.send(copy.head.from, heartbeat{.version = version()});
  comm_.acknowledge(copy.head.from);
}

void failover::adopt(const saved_state& state) {
  checkpoints_.restore(state);
  if (host_.copied(comm_.self().rank, state) && !training_.is_complete())
    checkpoints_.checkpoint();
}

// One copy at a time is under way to each backup, so a slow backup skips steps and holds up
// nothing.
void failover::send_copies() {
  std::optional<saved_state> state;
  for (const auto backup : live_servers()) {
    auto& other = servers_[backup];
    if (std::max(other.version.value_or(version()), other.sent_version) >= version() ||
        comm_.transfers(backup).is_sending<backup_copy>())
      continue;
    if (!state)
      state = checkpoints_.save();
    other.sent_version = version();
    other.ticks_sending = 0;
    comm_.send(backup, backup_copy{.state = *state});
  }
}

void failover::tick() {
  const auto& timing = comm_.timing();
  if (comm_.members().is_live(primary()))
    primary_versions_.push_back(known(primary()).version.value_or(0));
  if (timing.outlasts(std::ssize(primary_versions_), timing.timeout))
    primary_versions_.pop_front();
  if (training_.is_complete()) {
    idle_ticks_since_last_step_ =
        comm_.is_progressing(role::server) ? 0 : idle_ticks_since_last_step_ + 1;
    if (++ticks_since_last_step_ == 2 && leads())
      checkpoints_.checkpoint(); // The wait for a backup may be long.
  }
  for (auto& [server, other] : servers_)
    other.ticks_sending =
        comm_.transfers(server).is_sending<backup_copy>() ? other.ticks_sending + 1 : 0;

  // The user is to learn of a weakness while the primary still lives.
  const auto flaw = version() > 0 ? weakness() : std::nullopt;
  ticks_of_weakness_ = flaw ? ticks_of_weakness_ + 1 : 0;
  if (flaw && timing.outlasts(ticks_of_weakness_, timing.timeout) &&
      !std::exchange(has_warned_, true))
    host_.happened({event_kind::unprotected, comm_.self(), *flaw, true});
}

std::optional<std::string> failover::weakness() const {
  if (!leads() && workers_.live() < workers_.needed(true))
    return fmt::format(
        "hears {} workers, too few to take over; check that they can reach its address",
        workers_.live());
  if (!leads())
    return std::nullopt;
  const auto backups = live_servers();
  if (backups.empty())
    return "trains without a backup; start " + comm_.members().missing(role::server);
  for (const auto backup : backups)
    if (const auto other = known(backup); other.ticks_sending > 0)
      return fmt::format("is {} steps ahead of {}, whose link is too slow to keep up",
                         version() - other.version.value_or(0), to_string(backup));
  return std::nullopt;
}

// -- Succession -----------------------------------------------------------------------------------

// A primary that this server has only just begun to follow gets the whole time to be heard.
bool failover::has_missed_primary_for(duration limit) const {
  const int64_t ticks = comm_.detector().incarnation_of(primary()) == 0
                            ? comm_.age()
                            : comm_.detector().silent_ticks(primary());
  return !leads() &&
         comm_.timing().outlasts(std::min(ticks, comm_.age() - followed_at_age_), limit);
}

int64_t failover::next_epoch_of(member server) const {
  const int servers = comm_.members().size(role::server);
  return comm_.members().epoch() + (server.rank - primary().rank + servers - 1) % servers + 1;
}

/// The best placed of the live backups is the furthest on and, among equals, the next in line.
bool failover::is_best_placed() const {
  const std::pair ours(version(), -next_epoch_of(comm_.self()));
  return std::ranges::none_of(live_servers(), [&](member other) {
    const auto theirs = known(other);
    return other != primary() && (!theirs.is_current || std::pair(theirs.version.value_or(0),
                                                                  -next_epoch_of(other)) > ours);
  });
}

std::optional<std::string> failover::reason_to_take_over(bool has_started) const {
  const auto& members = comm_.members();
  const int needed = training_.is_complete() ? 0 : workers_.needed(has_started);
  if (leads() || workers_.live() < needed)
    return std::nullopt;
  if (members.state(primary()) == presence::left)
    return "has left";
  if (const auto theirs = known(primary()).version;
      members.is_live(primary()) && theirs && *theirs < version())
    return fmt::format("is only at step {}", *theirs);
  // If the workers still hear the primary, then it is this server that is cut off.
  if (has_missed_primary_for(comm_.timing().timeout) &&
      std::ranges::count_if(unserved_, [&](member worker) { return members.is_live(worker); }) >=
          needed)
    return "is silent";
  return std::nullopt;
}

// A backup on a slow link may be far behind the checkpoints in a folder that it shares.
void failover::read_newer_checkpoint() {
  if (!newer_checkpoint_ || std::exchange(looked_at_age_, comm_.age()) == comm_.age())
    return;
  if (const auto saved = newer_checkpoint_(version()))
    adopt(*saved);
}

// A primary says that it leaves before it has written its last checkpoint. Waiting a timeout for
// that file pays if this backup is more than a timeout behind.
bool failover::awaits_last_checkpoint() const {
  return comm_.members().state(primary()) == presence::left && !primary_versions_.empty() &&
         version() < primary_versions_.front() && !has_missed_primary_for(comm_.timing().timeout);
}

void failover::review() {
  if (decision_)
    return;
  // A backup that has no copy yet may find that the run has started, and needs fewer workers.
  if (reason_to_take_over(true) && is_best_placed())
    read_newer_checkpoint();
  if (const auto reason = reason_to_take_over(version() > 0);
      reason && is_best_placed() && !awaits_last_checkpoint()) {
    const bool is_primary_gone =
        !comm_.members().is_live(primary()) || has_missed_primary_for(comm_.timing().timeout);
    host_.happened({.kind = event_kind::took_over,
                    .subject = comm_.self(),
                    .text = fmt::format("takes over at step {}, since {} {}", version(),
                                        to_string(primary()), *reason),
                    .is_trouble = true,
                    .replaced = is_primary_gone ? std::optional(primary()) : std::nullopt});
    follow(next_epoch_of(comm_.self()));
    comm_.send_to_live(role::server, heartbeat{.version = version()});
  }
  if (leads())
    send_copies();
  if (const auto limit = comm_.timing().timeout + comm_.timing().join_timeout;
      has_missed_primary_for(limit))
    decision_ = {
        .status = run_status::failed,
        .reason = fmt::format(
            "{} waited {} for {}, or for enough workers to take over from it, and hears {} of "
            "them; start the missing nodes sooner, check their addresses, or raise "
            "network.join_timeout",
            to_string(comm_.self()), config::to_string(limit), to_string(primary()),
            workers_.live())};
}

std::optional<int64_t> failover::leader_epoch() const {
  return leads() ? std::optional(comm_.members().epoch()) : std::nullopt;
}

// A primary that has only just started may be behind a backup, which will then take over.
bool failover::is_ready() const {
  const auto others = live_servers();
  const auto is_no_further = [&](member other) {
    const auto theirs = known(other).version;
    return theirs && *theirs <= version();
  };
  return comm_.has_listened() || (std::ssize(others) + 1 == comm_.members().size(role::server) &&
                                  std::ranges::all_of(others, is_no_further));
}

// Once the workers are gone, a backup that lacks the last steps could not do them again.
bool failover::is_settled() const {
  return comm_.timing().outlasts(idle_ticks_since_last_step_, comm_.timing().join_timeout) ||
         std::ranges::all_of(live_servers(),
                             [&](member other) { return known(other).version >= version(); });
}

} // namespace starling
