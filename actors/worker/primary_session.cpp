#include <utility>

#include <starling/actors/worker/primary_session.hpp>

namespace starling {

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
    fail_for_shape();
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
    fail_for(message.result);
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

} // namespace starling
