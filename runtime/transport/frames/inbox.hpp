#pragma once

#include <deque>
#include <optional>

#include <starling/actors/protocol/messages.hpp>
#include <starling/runtime/transport/frames/frames.hpp>

namespace starling::wire {

/// Puts together the messages from one remote process. It outlives a connection, so a transfer goes
/// on over the next one. No length is allocated before it is checked.
class inbox {
public:
  explicit inbox(size_t tensor_bytes_max) : tensor_bytes_max_(tensor_bytes_max) {}

  /// Takes the payload of a message frame, and returns the message unless values are to follow.
  /// Throws `protocol_error`.
  std::optional<packet> begin(std::span<const char> payload);

  /// Where the next values belong: the rest of one tensor. Empty if none are expected.
  std::span<char> room() const { return unfilled_.empty() ? std::span<char>() : unfilled_.front(); }

  /// Takes values that fit in `room()`, without a copy if they lie there already. Returns the
  /// message once it is complete.
  std::optional<packet> fill(std::span<const char> values);

  transfer_position position() const { return position_; }

  /// The connection has broken. On the next, the sender may go on or begin a later transfer.
  void suspend() { is_suspended_ = true; }

  /// Frees a message that is partly filled. If its sender still has it, it starts from byte 0.
  void drop_partial();

private:
  std::deque<std::span<char>> allocate(packet& message, std::span<const char> notices) const;

  size_t tensor_bytes_max_;
  transfer_position position_;
  std::optional<packet> partial_;
  std::deque<std::span<char>> unfilled_; ///< What the tensors of `partial_` still lack.
  bool is_suspended_ = false;
};

} // namespace starling::wire
