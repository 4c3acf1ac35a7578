#include <utility>

#include <starling/actors/faults/throttle.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/protocol/serialization.hpp>

namespace starling {

void throttle::add(message_queue::item next) {
  if (overtakes(next.message)) {
    const auto takes = time_for(next.message);
    begin_(std::move(next), takes);
    return;
  }
  queue_.add(std::move(next));
  if (!passing_)
    pass_next();
}

duration throttle::time_for(const packet& message) const {
  const std::chrono::duration<double> exact(static_cast<double>(encoded_size(message)) /
                                            bytes_per_second_);
  return std::chrono::ceil<duration>(exact);
}

void throttle::pass_next() {
  auto next = queue_.take();
  passing_ = next ? std::optional(head_of(next->message)) : std::nullopt;
  has_been_idle_ |= !next;
  if (!next)
    return;
  is_passing_transfer_ = type_of(next->message).is_transfer();
  const auto takes = time_for(next->message);
  begin_(std::move(*next), takes);
  after_(takes, [this] { pass_next(); });
  if (takes > duration{})
    watch();
}

void throttle::watch() {
  if (std::exchange(is_watching_, true))
    return;
  has_been_idle_ = false;
  after_(tick_, [this] {
    is_watching_ = false;
    if (!passing_)
      return;
    if (!has_been_idle_)
      tell_of_progress();
    watch();
  });
}

// A real link's connections share its bandwidth, so the messages that wait here would be crossing.
// Only transfers count, as on the wire. The small messages that are sent on every tick can fill a
// very thin link for ever, and no time limit would then run out.
void throttle::tell_of_progress() {
  const auto is_transfer = [](const auto& next) { return type_of(next.message).is_transfer(); };
  if (!is_passing_transfer_ && std::ranges::none_of(queue_.items(), is_transfer))
    return;
  std::map<std::pair<member, member>, envelope> pairs;
  const auto note = [&](const envelope& head) { pairs[{head.from, head.to}] = head; };
  note(passing_.value());
  for (const auto& next : queue_.items())
    note(head_of(next.message));
  for (const auto& [ends, head] : pairs)
    begin_({progress{head}}, {});
}

} // namespace starling
