#pragma once

#include <vector>

#include <poll.h>
#include <sys/socket.h>

#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/transport/frames/byte_stream.hpp>

namespace starling::wire {

/// A socket outside any actor system, for a short exchange. It never waits: its owner polls.
class socket_stream : public byte_stream {
public:
  explicit socket_stream(file_descriptor socket) : socket_(std::move(socket)) {}

  size_t read(std::span<char> room) override {
    write({}, {});
    const ssize_t count = recv(socket_.get(), room.data(), room.size(), MSG_DONTWAIT);
    has_ended_ |= count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
    return static_cast<size_t>(std::max<ssize_t>(count, 0));
  }

  void write(std::span<const char> head, std::span<const char> body) override {
    for (const auto part : {head, body})
      unsent_.insert(unsent_.end(), part.begin(), part.end());
    const ssize_t count = unsent_.empty() ? 0
                                          : send(socket_.get(), unsent_.data(), unsent_.size(),
                                                 MSG_DONTWAIT | MSG_NOSIGNAL);
    unsent_.erase(unsent_.begin(), unsent_.begin() + std::max<ssize_t>(count, 0));
  }

  /// Ends the stream, if all that was written has been sent.
  void finish() const {
    if (unsent_.empty())
      shutdown(socket_.get(), SHUT_WR);
  }

  bool has_ended() const { return has_ended_; }

  /// What to wait for before the next `read`, which also sends what is left.
  pollfd awaited() const {
    return {.fd = socket_.get(),
            .events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN + POLLOUT)};
  }

private:
  file_descriptor socket_;
  std::vector<char> unsent_;
  bool has_ended_ = false;
};

} // namespace starling::wire
