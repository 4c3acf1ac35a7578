#pragma once

#include <caf/io/abstract_broker.hpp>

#include <starling/runtime/transport/frames/byte_stream.hpp>

namespace starling::wire {

/// CAF has no call for this, but its default multiplexer uses the socket as the handle's id.
inline int socket_of(const caf::io::connection_handle& handle) {
  return static_cast<int>(handle.id());
}

/// A socket that CAF watches. CAF would copy every byte through a buffer on each side, so it only
/// reads the first few of a burst, and only writes what the socket has had no room for.
class scribe_stream : public byte_stream {
public:
  scribe_stream(caf::io::abstract_broker* broker, caf::io::connection_handle id);

  /// Takes the bytes that CAF has read. They are valid only during its message, so call `read`
  /// until it returns 0, or never again.
  void offer(std::span<const char> bytes);
  void note_unwritten(size_t bytes);

  size_t read(std::span<char> room) override;
  void write(std::span<const char> head, std::span<const char> body) override;

  /// Until this is 0 again, whatever is written waits in memory.
  size_t unwritten_bytes() const { return unwritten_bytes_; }
  size_t written_bytes() const { return written_bytes_; }

  void stop_writing() const;
  /// CAF's own close would wait for a frozen peer to read what is unsent.
  void cut() const;

private:
  int socket() const { return socket_of(id_); }

  caf::io::abstract_broker* broker_;
  caf::io::connection_handle id_;
  std::span<const char> offered_;
  size_t read_allowance_ = 0;
  size_t written_bytes_ = 0;
  size_t written_in_turn_ = 0;
  size_t unwritten_bytes_ = 0;
};

} // namespace starling::wire
