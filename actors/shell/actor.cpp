#include <caf/send.hpp>

#include <starling/actors/shell/actor.hpp>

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

void deliver(const caf::actor_addr& receiver, packet message) {
  const auto kind = head_of(message).to.kind;
  if (kind == role::server)
    send_if_accepted(caf::actor_cast<server_actor>(receiver), message);
  else if (kind == role::worker)
    send_if_accepted(caf::actor_cast<worker_actor>(receiver), message);
  else
    send_if_accepted(caf::actor_cast<peer_actor>(receiver), message);
}

} // namespace starling
