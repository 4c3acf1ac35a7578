#include <utility>

#include <starling/actors/protocol/failure_detector.hpp>

namespace starling {

failure_detector::sign failure_detector::hear(const envelope& head) {
  auto& known = records_[head.from];
  auto result = sign::alive;
  if (head.incarnation != known.incarnation) {
    // Incarnations have no order. If the wrong one was taken for the newer, it will fall silent.
    if (head.incarnation == known.replaced_incarnation && !is_silent(head.from))
      return sign::outdated;
    result = known.incarnation == 0 ? sign::alive : sign::restarted;
    known = {.incarnation = head.incarnation,
             .replaced_incarnation = known.incarnation,
             .receivers_met = std::max(known.receivers_met, forgotten_count_) + 1};
  }
  if (head.receiver == own_incarnation_) {
    if (head.receivers_met < known.their_count)
      return sign::outdated;
    const int64_t before = std::exchange(known.their_count, head.receivers_met);
    if (before != 0 && before != head.receivers_met)
      result = sign::forgot_us;
  }
  known.silent_ticks = 0;
  known.is_disconnected = false;
  return result;
}

bool failure_detector::note_disconnection(const envelope& last) {
  if (incarnation_of(last.from) != last.incarnation)
    return false;
  records_[last.from].is_disconnected = true;
  return true;
}

void failure_detector::forget(member who) {
  forgotten_count_ = std::max(forgotten_count_, incarnations_met(who));
  records_.erase(who);
}

void failure_detector::tick() {
  for (auto& [who, known] : records_)
    ++known.silent_ticks;
}

failure_detector::record failure_detector::record_of(member who) const {
  const auto found = records_.find(who);
  return found == records_.end() ? record{} : found->second;
}

} // namespace starling
