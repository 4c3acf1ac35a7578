#pragma once

#include <deque>
#include <optional>
#include <variant>

#include <starling/actors/protocol/messages.hpp>
#include <starling/runtime/transport/frames/frames.hpp>

namespace starling::wire {

/// A frame that is not for actors: a hello, a refusal, or between an operator and a node.
struct greeting {
  frame_kind kind;
  std::vector<char> payload;
};

/// Turns the bytes of one connection back into messages, however they are cut up. No length is
/// allocated before it is checked.
class frame_reader {
public:
  using item = std::variant<greeting, packet>;

  /// Until this is called, after the handshake, only greetings are accepted.
  void accept_messages(size_t tensor_bytes_max) { tensor_bytes_max_ = tensor_bytes_max; }

  /// Takes bytes from the front of `bytes`, up to the end of the next item if that is among them.
  /// Throws `protocol_error`.
  std::optional<item> read(std::span<const char>& bytes);

  /// Where the next bytes belong, if that is in a tensor. Those put there are then not copied.
  std::span<char> room() const;

  size_t buffered_bytes() const { return payload_.size(); }
  bool is_inside_tensor() const { return incomplete_.has_value(); }

private:
  void begin_frame();
  std::optional<item> end_frame();
  std::optional<item> begin_message(std::span<const char> payload);

  std::optional<size_t> tensor_bytes_max_;
  std::vector<char> header_;
  frame_kind kind_ = frame_kind::ping;
  size_t frame_bytes_left_ = 0;
  std::vector<char> payload_;
  std::optional<packet> incomplete_;
  std::deque<std::span<char>> unfilled_; ///< What the tensors of `incomplete_` still lack.
};

} // namespace starling::wire
