#pragma once

#include <string_view>

#include <starling/config/member.hpp>

namespace starling {

/// The first field of every message. The sender's `communicator` fills it in.
struct envelope {
  member from;
  member to;
  uint64_t incarnation = 0;  ///< Differs each time that `from` starts. Never 0.
  uint64_t receiver = 0;     ///< The incarnation of `to` that the sender knows, or 0.
  int64_t receivers_met = 0; ///< How many incarnations of `to` the sender has met.
  int64_t epoch = 0;         ///< The highest that the sender knows.
  uint64_t bytes_sent = 0;   ///< By this incarnation so far, this message included.
  int64_t number = 0;        ///< Of a transfer. It rises with each transfer to this receiver.
  int64_t follows = 0;       ///< The transfer that an `in_order` one must not arrive before, or 0.
};

/// How a type of message travels.
enum class delivery : uint8_t {
  urgent,  ///< It may be lost, and it overtakes the messages that wait for the link.
  ordered, ///< It may be lost, and it stays behind the messages that were sent before it.
  /// A transfer: it is sent until it arrives, or until a newer one of its type replaces it.
  newest,
  in_order, ///< A transfer too. Each one arrives once, and in the order of sending.
};

/// Each message has one of these as its static member `type`.
struct message_type {
  std::string_view name;
  delivery how = delivery::ordered;
  bool is_liveness = false; ///< If so, its bytes are not counted as those of training.

  constexpr bool is_transfer() const { return how >= delivery::newest; }
};

} // namespace starling
