#include <utility>

#include <fmt/format.h>

#include <starling/actors/protocol/momentum_masks.hpp>
#include <starling/actors/worker/primary_session.hpp>

namespace starling {

void primary_session::hear(packet message) {
  if (!is_from_primary(head_of(message)))
    return;
  follow(head_of(message));
  if (auto* offer = std::get_if<model>(&message))
    take(std::move(*offer));
  else if (const auto* answer = std::get_if<verdict>(&message))
    take(*answer);
  else if (const auto* timing = std::get_if<heartbeat>(&message))
    note_checkpoint(timing->checkpoint);
  else if (const auto* order = std::get_if<stop>(&message))
    outcome_ = ending_of(*order);
}

bool primary_session::is_from_primary(const envelope& head) const {
  const int64_t epoch = setup_.out.epoch();
  if (head.epoch < epoch || head.from != primary_of(head.epoch, setup_.servers))
    return false;
  // If we took the wrong incarnation for the newer, it will fall silent.
  return head.epoch > epoch || head.incarnation != replaced_incarnation_ || is_server_lost_;
}

void primary_session::follow(const envelope& head) {
  if (head.epoch > setup_.out.epoch()) {
    setup_.out.enter_epoch(head.epoch);
    server_ = head.from;
    session_ = {};
  }
  if (is_server_lost_ || session_.incarnation == 0)
    setup_.host->happened({.kind = event_kind::found,
                           .subject = server_,
                           .text = "has answered " + to_string(setup_.out.self())});
  is_server_lost_ = false;
  silent_ticks_ = 0;
  if (head.incarnation != session_.incarnation) {
    replaced_incarnation_ = std::exchange(session_, {.incarnation = head.incarnation}).incarnation;
    checkpoint_step_ = 0;
  }
}

void primary_session::take(model message) {
  if (message.seq <= session_.newest_seq || (message.continues && !session_.has_computed))
    return;
  if (message.base != 0 && message.base != session_.held.serial) {
    ask(true);
    return;
  }
  const auto& buffers = message.values.buffers;
  if (!setup_.sizes.fit(buffers) ||
      !(message.worker_momentum.empty() || setup_.sizes.fit(message.worker_momentum, buffers)) ||
      !session_.held.follow(message, codecs_, setup_.sizes.parameters)) {
    fail(to_string(server_) + " sent a model of another shape; give all nodes the same file");
    return;
  }
  note_kept(message.head, message.kept_seq);
  note_checkpoint(message.checkpoint);
  session_.newest_seq = message.seq;
  session_.unused = std::move(message);
}

// The newest word counts, not the highest: a round that is lost gives its pushes up again.
void primary_session::note_kept(const envelope& head, int64_t kept_seq) {
  if (head.bytes_sent < session_.known_at)
    return;
  session_.known_at = head.bytes_sent;
  session_.known.kept_seq = kept_seq;
}

void primary_session::take(const verdict& message) {
  note_kept(message.head, message.kept_seq);
  if (message.model_seq > session_.newest_seq)
    ask(true);
  if (!session_.in_flight || message.seq < session_.in_flight->seq)
    return;
  session_.known.is_rejected =
      message.seq == session_.in_flight->seq && message.result == outcome::non_finite;
  if (message.result == outcome::missing)
    setup_.out.send(server_, *session_.in_flight);
  else if (message.result == outcome::malformed || message.result == outcome::future)
    fail(fmt::format("{} refused a gradient as {}; run the same build of Starling on all nodes",
                     to_string(server_), name_of(message.result)));
  else
    session_.in_flight.reset();
}

std::optional<server_session::job> primary_session::next_job() {
  if (session_.preparing || session_.in_flight || !session_.unused)
    return std::nullopt;
  auto next = std::move(*session_.unused);
  session_.unused.reset();
  session_.preparing = push{.seq = next.seq, .version = next.version};
  session_.known.next_seq = next.seq;
  job work{.known = session_.known,
           .version = next.version,
           .turn = next.turn,
           .values = std::move(next.values),
           .mask = agreed_mask({&next, 1}, std::exchange(session_.version, next.version),
                               setup_.sizes.parameters, 0),
           .wants_score = next.wants_score};
  // The server's copy is the one that belongs to its model, whichever of us has restarted.
  if (!std::exchange(session_.has_computed, true))
    work.momentum = std::move(next.worker_momentum);
  return work;
}

void primary_session::submit(push result) {
  const auto numbers = std::exchange(session_.preparing, std::nullopt).value();
  result.server_incarnation = session_.incarnation;
  result.seq = numbers.seq;
  result.version = numbers.version;
  result.held = session_.held.serial;
  idle_ticks_ = 0;
  session_.in_flight = result;
  setup_.out.send(server_, std::move(result));
}

void primary_session::tick() {
  const auto& timing = setup_.timing;
  tell_all(heartbeat{.is_served = session_.incarnation != 0 && !is_server_lost_ &&
                                  !timing.outlasts(silent_ticks_, timing.timeout / 2),
                     .can_score = can_score()});
  // A wait counts as long once it spans a whole tick.
  if (!session_.preparing && (++idle_ticks_ > 1 || session_.incarnation == 0))
    ask(false);
  watch_server();
}

void primary_session::ask(bool lacks_model) {
  setup_.out.send(server_, pull{.seq = session_.in_flight ? session_.in_flight->seq : 0,
                                .lacks_model = lacks_model,
                                .held = session_.held.serial});
}

void primary_session::watch_server() {
  const auto& timing = setup_.timing;
  const auto* or_a_backup = setup_.servers > 1 ? " or a backup" : "";
  const bool has_met = session_.incarnation != 0;
  ++silent_ticks_;
  if (has_met && !is_server_lost_ && timing.outlasts(silent_ticks_, timing.timeout)) {
    is_server_lost_ = true;
    silent_ticks_ = 1;
    setup_.host->happened({.kind = event_kind::lost,
                           .subject = server_,
                           .text = fmt::format("is lost: silent for {}; waiting {} for it{}",
                                               config::to_string(timing.timeout),
                                               config::to_string(timing.join_timeout), or_a_backup),
                           .is_trouble = true,
                           .witness = setup_.out.self()});
  }
  if ((!has_met || is_server_lost_) && timing.outlasts(silent_ticks_, timing.join_timeout))
    fail(fmt::format(
        "waited {} for {}{}; start its node, check its address, or raise network.join_timeout",
        config::to_string(timing.join_timeout), to_string(server_), or_a_backup));
}

} // namespace starling
