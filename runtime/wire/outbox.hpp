#pragma once

#include <deque>
#include <list>
#include <map>
#include <tuple>

#include <starling/actors/messages.hpp>
#include <starling/runtime/wire/frames.hpp>

namespace starling::wire {

/// The messages that wait for one connection, cut into frames only as the socket has room.
///
/// A message replaces one of its type between the same two actors that has not begun to leave. So
/// a receiver that is slow or frozen costs a bounded amount of memory, and then gets the newest
/// model rather than a backlog.
class outbox {
public:
  /// Its tensors are in host memory.
  void add(packet message);

  /// Appends one frame to `out`, or returns false if nothing waits.
  bool write_next(std::vector<char>& out);

  /// Forgets a message that was partly written to a connection that is gone.
  void abandon_transfer() { unsent_.clear(); }

  /// Forgets all but the messages that overtake, which say goodbye.
  void keep_only_urgent();

  size_t size() const { return slots_.size(); }

private:
  using slot = std::tuple<size_t, member, member>;

  struct unsent_tensor {
    tensor values;
    size_t sent_bytes = 0;
  };

  static slot slot_of(const packet& message);
  void write_message(std::list<packet>& queue, std::vector<char>& out);
  void write_chunk(std::vector<char>& out);

  std::list<packet> urgent_;
  std::list<packet> ordered_;
  std::map<slot, std::list<packet>::iterator> slots_;
  std::deque<unsent_tensor> unsent_;
};

} // namespace starling::wire
