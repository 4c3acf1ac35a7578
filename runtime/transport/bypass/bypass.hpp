#pragma once

#include <array>
#include <cstdint>

#include <starling/runtime/transport/frames/byte_stream.hpp>

namespace starling::wire {

/// A quicker way for the frames of an established connection than its socket. It never waits, and
/// wakes its owner when there is something to read, or room again.
class bypass : public byte_stream {
public:
  /// For the end that has dialled: whether both ends can use it.
  virtual bool is_ready() const = 0;

  /// Lets `read` return what has arrived so far, and returns whether there is any.
  virtual bool begin_turn() = 0;

  /// If not, whatever is written waits in memory.
  virtual bool has_room() = 0;
  virtual size_t unwritten_bytes() const = 0;

  /// Nothing more will be written. Returns whether the socket is to tell the other end so.
  virtual bool finish() = 0;

  /// Whether it has broken, or the other end has finished.
  virtual bool has_ended() const = 0;
};

/// From the end that was dialled. These bytes are the format.
struct [[gnu::packed]] bypass_offer {
  std::array<char, 16> ticket;
  uint8_t stripes; ///< If 0, it offers memory, and the rest says where that is.
  int32_t process;
  int32_t descriptor;
  uint16_t caller_port; ///< If it is not the caller's own, a proxy is between them, and must stay.
};

} // namespace starling::wire
