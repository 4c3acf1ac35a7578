#include <utility>

#include <starling/actors/protocol/lifecycle.hpp>

namespace starling {

effects lifecycle::step(input next, duration now) {
  now_ = now;
  auto* message = std::get_if<packet>(&next);
  if (phase_ != phase::ended) {
    try {
      if (message != nullptr)
        receive(*message);
      else if (std::holds_alternative<tick>(next))
        count_tick();
      else
        on_local(next);
      if (phase_ != phase::ended)
        review();
    } catch (const std::exception& failure) {
      on_failure(failure.what());
    }
  } else if (farewell_ && message != nullptr && admit(*message) &&
             (std::holds_alternative<stop>(*message) ||
              std::holds_alternative<heartbeat>(*message))) {
    comm_.send(head_of(*message).from, farewell_.value()); // The first one was lost.
  }
  pending_.messages = comm_.take_messages();
  return std::exchange(static_cast<effects&>(pending_), {});
}

bool lifecycle::is_from_view(const packet& message) const {
  const auto from = head_of(message).from;
  return from != comm_.self() && comm_.members().contains(from);
}

void lifecycle::receive(packet& message) {
  if (!admit(message))
    return;
  const auto disposition = comm_.receive(message);
  pass_on_changes();
  if (disposition == communicator::disposition::deliver)
    on_message(message);
  else if (disposition == communicator::disposition::repeat)
    on_repeat(message);
}

void lifecycle::count_tick() {
  comm_.tick();
  ++ticks_in_phase_;
  idle_ticks_ = comm_.is_progressing() ? 0 : idle_ticks_ + 1;
  pass_on_changes();
  on_tick();
}

void lifecycle::pass_on_changes() {
  for (const auto& change : comm_.take_changes())
    on_change(change);
}

void lifecycle::enter(phase next) {
  phase_ = next;
  ticks_in_phase_ = idle_ticks_ = 0;
}

std::string_view lifecycle::phase_name() const {
  constexpr std::array names{"backup",    "waiting",   "training",  "paused",
                             "finishing", "finishing", "finishing", "finished"};
  return names.at(static_cast<size_t>(phase_));
}

bool lifecycle::is_time_to_tell_of_wait() const {
  return ticks_in_phase_ == std::chrono::seconds(5) / comm_.timing().tick + 1;
}

void lifecycle::finish(run_result result, std::optional<leave> farewell) {
  enter(phase::ended);
  pending_.result = std::move(result);
  farewell_ = std::move(farewell);
}

} // namespace starling
