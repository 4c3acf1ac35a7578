#pragma once

#include <array>

#include <starling/runtime/transport/frames/frame_reader.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

namespace starling::wire {

/// Frames over a socket's bytes, with TLS in between if there is a context for it. Reading throws
/// `protocol_error`.
class frame_stream {
public:
  frame_stream(byte_stream& socket, const tls_context* tls, bool is_caller) : socket_(socket) {
    if (tls != nullptr)
      source_ = sink_ = &tls_.emplace(*tls, socket, is_caller);
  }

  /// Goes on with TLS's handshake, if any. Nothing else may be done until this is true.
  bool is_ready() { return !tls_ || tls_->shake_hands(); }
  /// The name in the other end's certificate. Nothing without TLS.
  std::optional<std::string> identity() const {
    return tls_ ? std::optional(tls_->identity()) : std::nullopt;
  }

  /// The next item, if all of it has arrived.
  std::optional<frame_reader::item> read() {
    while (true) {
      if (auto item = reader.read(unread_))
        return item;
      const auto room = reader.room().empty() ? std::span<char>(scratch_) : reader.room();
      unread_ = room.first(source_->read(room));
      if (unread_.empty())
        return std::nullopt;
    }
  }

  void write(frame_kind kind, std::span<const char> payload) { write_frame(*sink_, kind, payload); }

  /// Tells the caller, in the clear, if only one end uses TLS. TLS reports its other failures
  /// itself.
  void reply_to(const protocol_error& failure) {
    if (dynamic_cast<const tls_mismatch*>(&failure) != nullptr)
      write_frame(socket_, frame_kind::refusal, tls_mismatch::reply);
  }

  byte_stream& sink() { return *sink_; }

  /// From the next frame on. The stream must outlive its use.
  void write_to(byte_stream& other) { sink_ = &other; }
  void read_from(byte_stream& other) {
    source_ = &other;
    unread_ = {};
  }

  frame_reader reader;

private:
  byte_stream& socket_;
  std::optional<tls_stream> tls_;
  byte_stream* source_ = &socket_;
  byte_stream* sink_ = &socket_;
  std::array<char, 4096> scratch_{};
  std::span<const char> unread_;
};

} // namespace starling::wire
