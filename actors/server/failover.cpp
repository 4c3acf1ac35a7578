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
  election_.hear(message);
  if (head.from.kind == role::worker) {
    if (alive != nullptr)
      hear_worker(*alive);
    return;
  }
  follow(head.epoch);
  const bool is_from_primary = head.from == primary() && head.epoch == comm_.members().epoch();
  if (alive != nullptr) {
    note_standing(head.from, {alive->term, alive->version});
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

void failover::note_standing(member server, standing theirs) {
  auto& newest = servers_[server].held;
  newest = std::max(newest.value_or(theirs), theirs);
}

void failover::forget(member worker) {
  unserved_.erase(worker);
  epochs_of_workers_.forget(worker.rank);
}

heartbeat failover::signed_for(member to, heartbeat message) const {
  message.term = checkpoints_.term();
  return election_.signed_for(to, std::move(message));
}

void failover::send_heartbeat(member to) {
  comm_.send(to, signed_for(to, {.version = version(), .checkpoint = checkpoints_.last_step()}));
}

// -- Copying --------------------------------------------------------------------------------------

void failover::take(const backup_copy& copy) {
  const standing theirs{copy.state.number("term"), copy.state.number("step")};
  note_standing(copy.head.from, theirs);
  if (theirs > own_standing()) {
    adopt(copy.state);
    for (auto& [server, other] : servers_)
      other.is_current = false;
  }
  // The primary waits for both before it sends the next copy, or ends the run.
  send_heartbeat(copy.head.from);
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
    if (other.held.value_or(own_standing()) >= own_standing() || other.sent_version >= version() ||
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
  election_.tick();
  if (election_.is_standing() && !leads())
    for (const auto worker : comm_.members().live_others(role::worker))
      send_heartbeat(worker);
  if (comm_.members().is_live(primary()))
    primary_versions_.push_back(known(primary()).version());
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
  if (!leads() && workers_.live() < workers_.needed(true) && !training_.given().is_open)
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
                         version() - other.version(), to_string(backup));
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
  const std::pair ours(own_standing(), -next_epoch_of(comm_.self()));
  return std::ranges::none_of(live_servers(), [&](member other) {
    const auto theirs = known(other);
    return other != primary() && (!theirs.is_current || std::pair(theirs.held.value_or(standing{}),
                                                                  -next_epoch_of(other)) > ours);
  });
}

std::optional<std::string> failover::reason_to_take_over(bool has_started) const {
  const auto& members = comm_.members();
  // An open run needs a primary to admit its workers.
  const int needed =
      training_.is_complete() || training_.given().is_open ? 0 : workers_.needed(has_started);
  if (leads() || workers_.live() < needed)
    return std::nullopt;
  if (members.state(primary()) == presence::left)
    return "has left";
  if (const auto theirs = known(primary()).held;
      members.is_live(primary()) && theirs && *theirs < own_standing())
    return fmt::format("is only at step {}", theirs->second);
  // If the workers still hear the primary, then it is this server that is cut off.
  if (has_missed_primary_for(comm_.timing().timeout) &&
      std::ranges::count_if(unserved_, [&](member worker) { return members.is_live(worker); }) >=
          needed)
    return "is silent";
  return std::nullopt;
}

// A backup on a slow link may be far behind the checkpoints in a folder that it shares.
void failover::read_newer_checkpoint() {
  if (!settings_.newer_checkpoint || std::exchange(looked_at_age_, comm_.age()) == comm_.age())
    return;
  if (const auto saved = settings_.newer_checkpoint(version());
      saved && saved->number("term") >= checkpoints_.term())
    adopt(*saved);
}

// A primary says that it leaves before it has written its last checkpoint. Waiting a timeout for
// that file pays if this backup is more than a timeout behind.
bool failover::awaits_last_checkpoint() const {
  return comm_.members().state(primary()) == presence::left && !primary_versions_.empty() &&
         version() < primary_versions_.front() && !has_missed_primary_for(comm_.timing().timeout);
}

bool failover::is_behind_any() const {
  return std::ranges::any_of(live_servers(),
                             [&](member other) { return known(other).held > own_standing(); });
}

void failover::take_over(const std::string& reason) {
  const bool is_primary_gone =
      !comm_.members().is_live(primary()) || has_missed_primary_for(comm_.timing().timeout);
  host_.happened({.kind = event_kind::took_over,
                  .subject = comm_.self(),
                  .text = fmt::format("takes over at step {}, since {} {}", version(),
                                      to_string(primary()), reason),
                  .is_trouble = true,
                  .replaced = is_primary_gone ? std::optional(primary()) : std::nullopt});
  follow(next_epoch_of(comm_.self()));
  for (const auto server : live_servers())
    send_heartbeat(server);
}

void failover::retire() {
  election_.retire();
  for (const auto voter : election_.take_audience())
    send_heartbeat(voter);
}

void failover::review() {
  if (decision_)
    return;
  // A backup that has no copy yet may find that the run has started, and needs fewer workers.
  if (reason_to_take_over(true) && is_best_placed())
    read_newer_checkpoint();
  const auto reason = reason_to_take_over(version() > 0);
  election_.note_term(checkpoints_.term());
  const bool is_standing = leads() ? is_ready() && !is_behind_any()
                                   : reason && is_best_placed() && !awaits_last_checkpoint();
  election_.review(is_standing, [&](member worker) {
    return training_.given().site == update_site::server ||
           training_.records().at(worker.rank).last_seq >= training_.round() - 1;
  });
  if (election_.has_lease())
    checkpoints_.enter_term(election_.term());
  if (reason && election_.has_lease())
    take_over(*reason);
  for (const auto voter : election_.take_audience())
    send_heartbeat(voter);
  if (leads())
    send_copies();
  const auto& timing = comm_.timing();
  const bool is_outvoted = !leads() && election_.is_standing();
  if (is_outvoted && has_missed_primary_for(3 * timing.timeout) &&
      !std::exchange(has_told_of_votes_, true))
    host_.happened({event_kind::waiting, comm_.self(),
                    "cannot take over without " + election_.missing(), true});
  if (const auto limit = timing.timeout + timing.join_timeout;
      has_missed_primary_for(limit) && !settings_.waits_for_workers)
    decision_ = {
        .status = run_status::failed,
        .reason = fmt::format(
            "{} waited {} for {}; start the missing nodes sooner, check their addresses, or raise "
            "network.join_timeout",
            to_string(comm_.self()), config::to_string(limit),
            is_outvoted ? election_.missing()
                        : fmt::format("{}, or for enough workers to take over from it, and hears "
                                      "{} of them",
                                      to_string(primary()), workers_.live()))};
}

// A primary that was frozen meets its old pushes before it reviews anything.
std::optional<update_record> failover::advance(attendance present) {
  return election_.has_lease() ? replication::advance(present) : std::nullopt;
}

std::optional<int64_t> failover::leader_epoch() const {
  return leads() ? std::optional(comm_.members().epoch()) : std::nullopt;
}

// A primary that has only just started may be behind a backup, which will then take over.
bool failover::is_ready() const {
  const auto others = live_servers();
  const auto is_no_further = [&](member other) {
    const auto theirs = known(other).held;
    return theirs && *theirs <= own_standing();
  };
  return comm_.has_listened() || (std::ssize(others) + 1 == comm_.members().size(role::server) &&
                                  std::ranges::all_of(others, is_no_further));
}

// Once the workers are gone, a backup that lacks the last steps could not do them again.
bool failover::is_settled() const {
  return comm_.timing().outlasts(idle_ticks_since_last_step_, comm_.timing().join_timeout) ||
         std::ranges::all_of(live_servers(),
                             [&](member other) { return known(other).held >= own_standing(); });
}

} // namespace starling
