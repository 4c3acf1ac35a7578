#include <caf/send.hpp>

#include <starling/actors/interfaces.hpp>

namespace starling {
namespace {

template <class... Signatures>
void send_if_accepted(const caf::typed_actor<Signatures...>& receiver, packet& message) {
  std::visit(
      [&]<class Message>(Message& typed) {
        if constexpr ((std::is_same_v<caf::reacts_to<Message>, Signatures> || ...))
          caf::anon_send(receiver, std::move(typed));
      },
      message);
}

} // namespace

void deliver(const server_actor& receiver, packet message) {
  send_if_accepted(receiver, message);
}

void deliver(const worker_actor& receiver, packet message) {
  send_if_accepted(receiver, message);
}

} // namespace starling
