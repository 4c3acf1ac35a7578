#pragma once

#include <deque>

#include <fmt/format.h>

#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/admission/limits.hpp>
#include <starling/runtime/transport/sockets/connection.hpp>

namespace starling::wire {

/// The accepted connections whose callers have not been admitted, and the limits on them.
class pending_connections {
public:
  /// Another user's caller is the first to be cut off.
  void add(const connection& caller) {
    queue_.insert(caller.objection ? queue_.begin() : queue_.end(), &caller);
  }

  void remove(const connection& caller) { std::erase(queue_, &caller); }
  size_t size() const { return queue_.size(); }

  /// The next to be cut off. Were it the newest, silent callers could keep the members out.
  caf::io::connection_handle oldest() const { return queue_.front()->id; }

  /// Why the oldest must be cut off, if so. Each of the `remotes` adds room for one connection.
  std::optional<std::string> overflow(size_t connections, size_t remotes) const {
    if (connections > remotes + pending_allowed() && !queue_.empty())
      return fmt::format("over {} callers have yet to say who they are, so the oldest are cut off",
                         pending_allowed());
    if (size() > 1 && !has_free_descriptors(descriptors_reserved))
      return "cut off a caller that has yet to say who it is: " + descriptor_advice();
    return std::nullopt;
  }

  /// Throws `protocol_error` if all hold too much together, and `caller` more than its share.
  void check_memory(const connection& caller) const {
    if (caller.is_established || held_by(caller) < pending_bytes_max / pending_max)
      return;
    size_t held = 0;
    for (const auto* next : queue_)
      held += held_by(*next);
    if (held > pending_bytes_max)
      throw protocol_error(
          fmt::format("callers' greetings are over the limit of {} MiB", pending_bytes_max >> 20U));
  }

private:
  static size_t held_by(const connection& caller) {
    return caller.frames.reader.buffered_bytes() + caller.socket.unwritten_bytes();
  }

  std::deque<const connection*> queue_;
};

} // namespace starling::wire
