#pragma once

#include <variant>

#include <starling/runtime/transport/frames/inbox.hpp>

namespace starling::wire {

/// A frame that is not for actors: a hello, a refusal, or between an operator and a node.
struct handshake_frame {
  frame_kind kind;
  std::vector<char> payload;
};

/// Splits the bytes of one connection into frames, however they are cut up, and hands those of
/// messages to an inbox. No length is allocated before it is checked.
class frame_reader {
public:
  /// A position is the other end's acknowledgement.
  using item = std::variant<handshake_frame, packet, transfer_position>;

  /// Until this is called, after the handshake, only greetings are accepted.
  void accept_messages(inbox& messages) { messages_ = &messages; }

  /// Takes bytes from the front of `bytes`, up to the end of the next item if that is among them.
  /// Throws `protocol_error`.
  std::optional<item> read(std::span<const char>& bytes);

  /// Where the next bytes belong, if that is in a tensor. Those put there are then not copied.
  std::span<char> room() const;

  size_t buffered_bytes() const { return payload_.size(); }

private:
  void begin_frame();
  std::optional<item> add_to_frame(std::span<const char> piece);

  inbox* messages_ = nullptr;
  std::vector<char> header_;
  frame_kind kind_ = frame_kind::ack;
  size_t frame_bytes_left_ = 0;
  std::vector<char> payload_;
};

} // namespace starling::wire
