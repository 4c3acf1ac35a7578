// How a server deals with members that come and go.

#include <utility>

#include <fmt/format.h>

#include <starling/actors/server/server_machine.hpp>

namespace starling {
namespace {

/// About one member, so that a liar who keeps coming and going cannot fill the disk.
constexpr int events_in_tick_max = 4;

} // namespace

bool server::admit(const packet& message) {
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
void server::announce(event news) {
  if (leader_epoch_ && ++events_in_tick_[news.subject] <= events_in_tick_max)
    host_->happened(std::move(news));
}

void server::on_change(const view_change& change) {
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

void server::write_off(member who) {
  dispatcher_->write_off(who);
  if (who.kind == role::worker && current() > phase::waiting)
    training_.write_off(who.rank);
}

void server::forget(member worker) {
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

void server::evict(member who) {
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

void server::on(const leave& message) {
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

void server::on(const worker_gone& notice) {
  const auto who = member::worker(notice.rank);
  if (current() == phase::stopping && end_.status == run_status::failed) {
    failing_workers_.insert(who); // It may only be obeying the stop, which its farewell will show.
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

} // namespace starling
