#include <utility>

#include <fmt/format.h>

#include <starling/actors/worker/primary_session.hpp>

namespace starling {

void primary_session::note(const view_change& change) {
  if (change.who != primary())
    return;
  if (change.has_restarted)
    begin_term();
  if (change.now != presence::lost || !std::exchange(is_served_, false))
    return;
  auto news = comm_.loss_of(primary());
  news.text += fmt::format("; waiting {} for it{}", config::to_string(comm_.timing().join_timeout),
                           setup_.servers > 1 ? " or a backup" : "");
  news.witness = comm_.self();
  setup_.host->happened(std::move(news));
  unserved_ticks_ = 0;
}

void primary_session::begin_term() {
  term_ = {};
  checkpoint_step_ = 0;
}

void primary_session::hear_as_voter(const packet& message) {
  const auto& head = head_of(message);
  if (std::holds_alternative<leave>(message))
    voter_.note_farewell(head);
  else if (const auto* alive = std::get_if<heartbeat>(&message);
           alive != nullptr && alive->stands && voter_.hear(head, *alive->stands))
    comm_.send(head.from, own_heartbeat());
}

void primary_session::hear(packet& message) {
  hear_as_voter(message);
  auto& members = comm_.members();
  const auto head = head_of(message);
  if (head.epoch < members.epoch() || head.from != members.primary_of(head.epoch))
    return;
  if (head.epoch > members.epoch()) {
    comm_.abandon<push>(primary());
    members.enter_epoch(head.epoch);
    begin_term();
    is_served_ = false;
  }
  if (members.is_live(primary()) && !std::exchange(is_served_, true))
    setup_.host->happened(
        {event_kind::found, primary(), "has answered " + to_string(comm_.self())});

  if (auto* offer = std::get_if<model>(&message))
    take(std::move(*offer));
  else if (const auto* answer = std::get_if<verdict>(&message))
    take(*answer);
  else if (const auto* alive = std::get_if<heartbeat>(&message))
    note_checkpoint(alive->checkpoint);
  else if (const auto* order = std::get_if<stop>(&message))
    decision_ = ending_of(*order);
}

bool primary_session::unpack(model& message) {
  const auto& [values, buffers] = message.values;
  if (message.exchanged.staged)
    return setup_.with_fragments && message.seq == term_.newest_seq + 1 &&
           setup_.sizes.fit(buffers) && (message.loop || setup_.site == update_site::server);
  if (setup_.site == update_site::server)
    return setup_.sizes.fit(buffers) &&
           (message.worker_momentum.empty() ||
            setup_.sizes.fit(message.worker_momentum, buffers)) &&
           term_.held.follow(message, codecs_, setup_.sizes.parameters);
  if (!message.loop)
    return false;
  if (const auto& state = message.loop->state)
    return setup_.sizes.fit(state->values.parameters, state->values.buffers);
  // A replica that missed an aggregate would silently differ from the others.
  return message.seq == term_.newest_seq + 1 && (values.empty() || setup_.sizes.fit(buffers));
}

void primary_session::take(model message) {
  if (message.seq <= term_.newest_seq)
    return;
  if (message.base != 0 && message.base != term_.held.serial) {
    comm_.send(primary(), pull{.held = term_.held.serial, .lacks_model = true});
    return;
  }
  if (!unpack(message)) {
    fail(to_string(primary()) + " sent a model of another shape; give all nodes the same file");
    return;
  }
  if (message.loop && message.loop->state) // The others wait for this worker from now on.
    comm_.acknowledge(primary());
  note_kept(message.head, message.kept_seq);
  note_checkpoint(message.checkpoint);
  term_.newest_seq = message.seq;
  term_.unused = std::move(message);
}

// The newest word counts, not the highest: a round that is lost gives its pushes up again.
void primary_session::note_kept(const envelope& head, int64_t kept_seq) {
  if (head.number < term_.known_number)
    return;
  term_.known_number = head.number;
  term_.known.kept_seq = kept_seq;
}

void primary_session::take(const verdict& message) {
  note_kept(message.head, message.kept_seq);
  if (!term_.awaited_seq || message.seq < *term_.awaited_seq)
    return;
  comm_.abandon<push>(
      primary()); // It has arrived, so its memory need not wait for the next status.
  term_.known.is_rejected =
      message.seq == term_.awaited_seq && message.result == outcome::non_finite;
  if (message.result == outcome::malformed || message.result == outcome::future)
    fail(fmt::format("{} refused a gradient as {}; run the same build of Starling on all nodes",
                     to_string(primary()), name_of(message.result)));
  else
    term_.awaited_seq.reset();
}

std::optional<job> primary_session::next_job() {
  if (term_.computing || term_.awaited_seq || !term_.unused)
    return std::nullopt;
  auto next = std::move(*term_.unused);
  term_.unused.reset();
  term_.computing = push{.seq = next.seq, .version = next.version};
  term_.known.next_seq = next.seq;
  job work{.known = term_.known,
           .version = next.version,
           .turn = next.turn,
           .values = std::move(next.values),
           .mask = agreed_mask({&next, 1}, std::exchange(term_.version, next.version),
                               setup_.sizes.parameters, 0),
           .wants_score = next.wants_score,
           .brief = std::move(next.loop),
           .share = next.share,
           .exchanged = std::move(next.exchanged)};
  if (setup_.site == update_site::replicas) {
    // A commit that is replayed comes with the version of the run, which this replica lacks.
    const bool is_replay = replica_ && work.brief && work.brief->is_behind && !work.brief->state;
    replica_ = {.epoch = next.head.epoch,
                .version = is_replay ? replica_->version : next.version,
                .seq = next.seq};
  }
  // The server's copy of the momentum belongs to its model, whichever of the two has restarted.
  if (!std::exchange(term_.has_computed, true))
    work.momentum = std::move(next.worker_momentum);
  return work;
}

void primary_session::submit(push result) {
  const auto numbers = std::exchange(term_.computing, std::nullopt).value();
  term_.awaited_seq = result.seq = numbers.seq;
  result.version = numbers.version;
  result.held = term_.held.serial;
  comm_.send(primary(), std::move(result));
}

heartbeat primary_session::own_heartbeat() const {
  const auto& timing = comm_.timing();
  const bool is_quiet =
      timing.outlasts(comm_.detector().silent_ticks(primary()) - 1, timing.timeout / 2);
  return {.is_served = is_served_ && !is_quiet,
          .can_score = can_score(),
          .wants_state = setup_.loop && setup_.loop->wants_state,
          .may_own = setup_.may_own,
          .replica = replica_,
          .votes = setup_.servers > 1 ? std::optional(voter_.current()) : std::nullopt};
}

void primary_session::tick() {
  const auto& timing = comm_.timing();
  voter_.tick();
  comm_.send_to_all(role::server, own_heartbeat());
  unserved_ticks_ = is_served_ || comm_.is_progressing() ? 0 : unserved_ticks_ + 1;
  if (timing.outlasts(unserved_ticks_, timing.join_timeout))
    fail(fmt::format(
        "waited {} for {}{}; start its node, check its address, or raise network.join_timeout",
        config::to_string(timing.join_timeout), to_string(primary()),
        setup_.servers > 1 ? " or a backup" : ""));
}

} // namespace starling
