#pragma once

#include <deque>

#include <starling/actors/protocol/message_queue.hpp>
#include <starling/runtime/transport/frames/frames.hpp>

namespace starling::wire {

/// The messages that wait for one connection, cut into frames only as the socket has room.
class outbox {
public:
  /// Its tensors are in host memory.
  void add(packet message);

  /// Writes the next frames, up to one large chunk, or returns false if nothing waits.
  bool write_next(byte_stream& out);

  /// Forgets a message that was partly written to a connection that is gone.
  void abandon_transfer() { unsent_.clear(); }

  /// Forgets all but the messages that overtake, which say goodbye.
  void keep_only_urgent();

  size_t size() const { return urgent_.size() + ordered_.size(); }

private:
  struct unsent_tensor {
    tensor values;
    size_t sent_bytes = 0;
  };

  bool append_message(message_queue& queue, std::vector<char>& out);

  message_queue urgent_;
  message_queue ordered_;
  std::deque<unsent_tensor> unsent_;
};

} // namespace starling::wire
