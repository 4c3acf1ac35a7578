#include <starling/actors/protocol/messages.hpp>
#include <starling/config/text.hpp>

namespace starling {

ending ending_of(const stop& order) {
  return {.status = order.status, .reason = config::printable(order.reason, 1000)};
}

const message_type& type_of(const packet& message) {
  return std::visit([]<class Message>(const Message&) -> auto& { return Message::type; }, message);
}

const envelope& head_of(const packet& message) {
  return std::visit([](const auto& typed) -> const envelope& { return typed.head; }, message);
}

envelope& head_of(packet& message) {
  return std::visit([](auto& typed) -> envelope& { return typed.head; }, message);
}

int64_t lane_of(const packet& message) {
  // More than a channel has open, and few enough to bound what waits for a frozen link.
  constexpr int64_t in_order_lanes = 64;
  return std::visit(
      []<class Message>(const Message& typed) -> int64_t {
        if constexpr (Message::type.how == delivery::in_order)
          return typed.head.number % in_order_lanes;
        else if constexpr (requires { typed.lane(); })
          return typed.lane();
        else
          return 0;
      },
      message);
}

} // namespace starling
