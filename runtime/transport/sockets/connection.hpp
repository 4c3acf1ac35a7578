#pragma once

#include <starling/runtime/transport/bypass/bypass.hpp>
#include <starling/runtime/transport/frames/frame_stream.hpp>
#include <starling/runtime/transport/sockets/scribe_stream.hpp>

namespace starling::wire {

/// One socket of a broker, and how far its handshake has come.
struct connection {
  /// `dialled` is the index of the remote node, if this end has dialled it.
  connection(caf::io::abstract_broker* broker, caf::io::connection_handle handle,
             const tls_context* tls, std::optional<size_t> dialled)
      : id(handle),
        socket(broker, handle),
        frames(socket, tls, dialled.has_value()),
        remote(dialled),
        is_dialled(dialled.has_value()) {}

  /// If not, whatever is written waits in memory.
  bool has_room() const {
    return writes_other_way ? other_way->has_room() : socket.unwritten_bytes() == 0;
  }

  size_t unwritten_bytes() const {
    return writes_other_way ? other_way->unwritten_bytes() : socket.unwritten_bytes();
  }

  void ring_doorbell() { socket.write(std::array{'\0'}, {}); }

  caf::io::connection_handle id;
  scribe_stream socket;
  frame_stream frames;
  std::optional<size_t> remote; ///< Known at once if we dialled, else after the caller's hello.
  bool is_dialled;              ///< By us.
  bool is_relayed = false;      ///< The socket leads to a relay, which passes its bytes on.
  bool has_spoken = false;      ///< Any bytes have arrived.
  bool is_ready = false;        ///< TLS's handshake, if any, is done.
  bool is_established = false;  ///< The hellos agree, so messages may travel.
  bool is_dismissed = false;    ///< The other end has been refused or answered, and is to hang up.
  std::optional<std::string> objection; ///< To the caller's user, whatever the caller says.
  size_t ignored_bytes = 0;             ///< Read since it was dismissed.
  int64_t silent_ticks = 0;             ///< During the handshake, bytes do not reset it.
  // The rest is for a bypass.
  size_t judged_at = 0; ///< How much had been written when the need for one was last judged.
  bool has_sought_bypass = false;
  std::string ticket; ///< Of the offer.
  std::unique_ptr<bypass> other_way;
  bool writes_other_way = false;
  bool reads_other_way = false;
};

} // namespace starling::wire
