#include <utility>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/transport/frames/inbox.hpp>

namespace starling::wire {

std::optional<packet> inbox::begin(std::span<const char> payload) {
  const auto header = take_record<message_header>(payload, "it sent a malformed message");
  const uint64_t number = header.transfer;
  if (number != 0) {
    if (partial_ && !is_suspended_)
      throw protocol_error("it began a tensor inside another");
    if (number < position_.number)
      throw protocol_error("it repeated a message that has arrived");
    drop_partial();
    // A message that is refused below counts as arrived, or each new connection would bring it
    // back.
    position_ = {.number = number + 1};
  }
  const auto notices = take(payload, header.tensors * sizeof(tensor_notice));
  auto message = decode(payload);
  if (!message)
    throw protocol_error("it sent a malformed message");
  auto unfilled = allocate(*message, notices);
  if (unfilled.empty())
    return message;
  if (number == 0)
    throw protocol_error("it announced values without a transfer number");
  position_ = {.number = number};
  partial_ = std::move(message);
  unfilled_ = std::move(unfilled);
  is_suspended_ = false;
  return std::nullopt;
}

std::deque<std::span<char>> inbox::allocate(packet& message, std::span<const char> notices) const {
  std::deque<std::span<char>> unfilled;
  size_t bytes_left = tensor_bytes_max_;
  for_each_tensor(message, [&](tensor& values) {
    const auto notice = take_record<tensor_notice>(notices, "it left a tensor out of a message");
    const auto type = static_cast<dtype>(notice.type);
    if (type > dtype::uint8 || notice.size > bytes_left / size_of(type))
      throw protocol_error("it announced a tensor that is larger than the model");
    values = tensor::uninitialized(notice.size, {}, type);
    bytes_left -= values.size_bytes();
    if (!values.empty())
      unfilled.emplace_back(values.mutable_data<char>(), values.size_bytes());
  });
  if (!notices.empty())
    throw protocol_error("it announced a tensor that its message does not have");
  return unfilled;
}

std::optional<packet> inbox::fill(std::span<const char> values) {
  position_.bytes += copy_front(values, take(unfilled_.front(), values.size()));
  if (unfilled_.front().empty())
    unfilled_.pop_front();
  if (!unfilled_.empty())
    return std::nullopt;
  position_ = {.number = position_.number + 1};
  return std::exchange(partial_, std::nullopt);
}

void inbox::drop_partial() {
  partial_.reset();
  unfilled_.clear();
  position_.bytes = 0;
}

} // namespace starling::wire
