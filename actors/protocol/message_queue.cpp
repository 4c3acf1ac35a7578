#include <starling/actors/protocol/message_queue.hpp>

namespace starling {
message_queue::slot message_queue::slot_of(const packet& message) {
  return {head_of(message).from, head_of(message).to, message.index(), lane_of(message)};
}

bool message_queue::has_transfer_behind(const slot& which) const {
  const auto [from, to, type, what] = which;
  return std::any_of(slots_.lower_bound({from, to, 0, {}}),
                     slots_.lower_bound({from, to, std::variant_size_v<packet>, {}}),
                     [ticket = slots_.at(which).ticket](const auto& other) {
                       return other.second.ticket > ticket &&
                              type_of(other.second.content->message).is_transfer();
                     });
}

void message_queue::add(item next) {
  const auto [found, is_new] = slots_.try_emplace(slot_of(next.message));
  auto& [content, ticket] = found->second;
  if (is_new) {
    content = items_.insert(items_.end(), std::move(next));
    ticket = ++tickets_;
    return;
  }
  *content = std::move(next);
  // A probe speaks of the transfers that were sent before it, so it must stay behind them. Any
  // other message keeps the old one's place: going to the back each time, it would never leave a
  // busy link.
  if (type_of(content->message).how == delivery::ordered && has_transfer_behind(found->first)) {
    items_.splice(items_.end(), items_, content);
    ticket = ++tickets_;
  }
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
