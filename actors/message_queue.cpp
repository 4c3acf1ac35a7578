#include <starling/actors/message_queue.hpp>

namespace starling {

message_queue::slot message_queue::slot_of(const packet& message) {
  return {message.index(), head_of(message).from, head_of(message).to};
}

void message_queue::add(item next) {
  const auto [place, is_new] = slots_.try_emplace(slot_of(next.message));
  if (is_new) {
    place->second = items_.insert(items_.end(), std::move(next));
    return;
  }
  // A pull or a verdict speaks of tensors sent before it, so it must stay behind them: a newer
  // tensor takes the old one's place, and anything else goes to the back.
  bool has_tensors = false;
  for_each_tensor(next.message, [&](const tensor&) { has_tensors = true; });
  *place->second = std::move(next);
  if (!has_tensors)
    items_.splice(items_.end(), items_, place->second);
}

std::optional<message_queue::item> message_queue::take() {
  if (items_.empty())
    return std::nullopt;
  auto next = std::move(items_.front());
  items_.pop_front();
  slots_.erase(slot_of(next.message));
  return next;
}

} // namespace starling
