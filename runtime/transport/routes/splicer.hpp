#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <starling/runtime/transport/sockets/scribe_stream.hpp>

namespace starling::wire {

/// A relay's part: it joins two connections that show the same ticket, and copies the bytes of each
/// to the other. TLS runs from end to end inside them, so the relay can read and change nothing.
class splicer {
public:
  using handle = caf::io::connection_handle;

  static constexpr size_t ticket_bytes = 16;

  explicit splicer(caf::io::abstract_broker* broker) : broker_(broker) {}

  /// A new ticket, unless too many wait to be used.
  std::optional<std::string> issue_ticket();

  /// Takes over a new connection if its first bytes are a `splice` frame with a ticket.
  bool adopt(const scribe_stream& socket, handle id, std::span<const char> first);

  bool holds(handle id) const { return ends_.contains(id); }

  void on_data(handle id, std::span<const char> bytes);
  void on_written(handle id, size_t unwritten);
  void on_closed(handle id);

  /// Drops the tickets and the connections that have been idle for so many ticks.
  void tick(int64_t ticks_max);

  void close_all();

private:
  struct end {
    scribe_stream socket;
    std::optional<handle> partner;
    std::vector<char> early; ///< What came before the partner did.
    int64_t idle_ticks = 0;
  };

  struct ticket {
    std::optional<handle> first;
    int64_t ticks = 0;
  };

  caf::io::abstract_broker* broker_;
  std::map<std::string, ticket> tickets_;
  std::map<handle, end> ends_;
};

} // namespace starling::wire
