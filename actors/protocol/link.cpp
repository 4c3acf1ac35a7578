#include <starling/actors/protocol/link.hpp>
#include <starling/actors/protocol/serialization.hpp>

namespace starling {

void outlet::send(member to, packet message) {
  if (!std::holds_alternative<heartbeat>(message))
    (std::holds_alternative<beacon>(message) ? liveness_bytes_ : bytes_sent_) +=
        encoded_size(message);
  const envelope head{.from = self_,
                      .to = to,
                      .incarnation = incarnation_,
                      .bytes_sent = bytes_sent_,
                      .epoch = epoch_};
  std::visit([&](auto& typed) { typed.head = head; }, message);
  out_->carry(std::move(message));
}

} // namespace starling
