#pragma once

#include <deque>

#include <starling/actors/protocol/message_queue.hpp>
#include <starling/runtime/transport/frames/frames.hpp>

namespace starling::wire {

/// The messages for one remote node, cut into frames only as the socket has room.
///
/// A message with tensor values is a transfer. It is numbered, and kept until it is acknowledged.
/// After a broken connection the transfers go on from the byte that the receiver names, and no
/// ordered message overtakes them. Other messages that were written to that connection may be lost.
class outbox {
public:
  /// An acknowledgement of so many bytes gets a write of its own. Others wait for the next write.
  static constexpr size_t ack_after_bytes = size_t{1} << 20U;
  /// A transfer is forgotten, acknowledged or not, when this much has been written behind it.
  static constexpr size_t kept_bytes_max = size_t{32} << 20U;
  static constexpr size_t kept_transfers_max = 1024;

  explicit outbox(uint64_t first_number = 1)
      : next_number_(first_number), next_to_write_(first_number) {}

  uint64_t next_number() const { return next_number_; }

  /// The message's tensors are in host memory.
  void add(packet message);

  /// Tells the other end how far its transfers have come, `new_bytes` further than last time.
  void add_ack(transfer_position arrived, size_t new_bytes = ack_after_bytes);

  /// Writes the next frames, up to one large chunk, or returns false if nothing is due.
  bool write_next(byte_stream& out);

  /// Takes the other end's acknowledgement. Throws `protocol_error` for bytes that were never sent.
  void on_ack(transfer_position arrived);

  /// The connection has broken. If transfers are open, ordered messages wait for the next `on_ack`.
  void suspend();

  /// Gives up the transfers that are not acknowledged.
  void forget_transfers();

  /// The same for those that have not begun. Each could keep a whole gradient's memory.
  void forget_waiting_values();

  /// Forgets all but the messages that overtake, which say goodbye.
  void keep_only_urgent();

  /// How many messages wait to be written or to be acknowledged.
  size_t size() const { return urgent_.size() + ordered_.size() + kept_.size(); }

private:
  struct kept_transfer {
    std::vector<char> frame; ///< The message frame.
    std::vector<tensor> values;
    size_t bytes = 0; ///< Of the values.
  };

  uint64_t oldest_number() const { return next_number_ - kept_.size(); }
  void begin_next(message_queue& queue, std::vector<char>& out);
  const kept_transfer& write_from(transfer_position first);
  void forget_oldest();

  message_queue urgent_;
  message_queue ordered_;
  std::deque<kept_transfer> kept_; ///< Numbered consecutively.
  size_t kept_bytes_ = 0;
  uint64_t next_number_;
  uint64_t next_to_write_; ///< Below `next_number_` while transfers are written again.
  std::deque<std::span<const char>> unsent_; ///< The rest of the transfer before `next_to_write_`.
  bool is_suspended_ = false;
  std::optional<transfer_position> ack_;
  size_t ack_bytes_ = 0;
};

} // namespace starling::wire
