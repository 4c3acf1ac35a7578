#include <cstring>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/transport/frames/frame_reader.hpp>

namespace starling::wire {

std::span<char> frame_reader::room() const {
  const bool is_in_chunk = header_.size() == frame_header_bytes && kind_ == frame_kind::chunk;
  return is_in_chunk ? unfilled_.front().first(frame_bytes_left_) : std::span<char>();
}

std::optional<frame_reader::item> frame_reader::read(std::span<const char>& bytes) {
  while (!bytes.empty()) {
    if (header_.size() < frame_header_bytes) {
      std::ranges::copy(take(bytes, frame_header_bytes - header_.size()), back_inserter(header_));
      if (header_.size() < frame_header_bytes)
        break;
      begin_frame();
    }
    auto piece = take(bytes, frame_bytes_left_);
    frame_bytes_left_ -= piece.size();
    if (kind_ == frame_kind::chunk)
      copy_front(piece, take(unfilled_.front(), piece.size()));
    else
      payload_.insert(payload_.end(), piece.begin(), piece.end());
    if (frame_bytes_left_ == 0)
      if (auto whole = end_frame())
        return whole;
  }
  return std::nullopt;
}

void frame_reader::begin_frame() {
  uint32_t length = 0;
  std::memcpy(&length, header_.data(), sizeof(length));
  frame_bytes_left_ = length;
  kind_ = static_cast<frame_kind>(header_.back());
  const bool is_traffic = kind_ >= frame_kind::ping && kind_ <= frame_kind::chunk;
  const bool is_expected = kind_ >= frame_kind::hello && kind_ <= frame_kind::answer &&
                           (tensor_bytes_max_ || !is_traffic);
  if (!tensor_bytes_max_ && looks_like_tls(header_) && (!is_expected || length > frame_bytes_max))
    throw tls_mismatch(false);
  if (!is_expected)
    throw protocol_error("it does not speak Starling's protocol");
  if (length > frame_bytes_max)
    throw protocol_error(
        fmt::format("it sent a frame of {} bytes, over the limit of {}", length, frame_bytes_max));
  if (kind_ == frame_kind::chunk && (unfilled_.empty() || length > unfilled_.front().size()))
    throw protocol_error("it sent values that belong to no tensor");
}

std::optional<frame_reader::item> frame_reader::end_frame() {
  header_.clear();
  auto payload = std::exchange(payload_, {});
  if (kind_ == frame_kind::ping)
    return std::nullopt;
  if (kind_ == frame_kind::message)
    return begin_message(payload);
  if (kind_ != frame_kind::chunk)
    return greeting{.kind = kind_, .payload = std::move(payload)};
  if (unfilled_.front().empty())
    unfilled_.pop_front();
  if (!unfilled_.empty())
    return std::nullopt;
  return std::exchange(incomplete_, std::nullopt);
}

std::optional<frame_reader::item> frame_reader::begin_message(std::span<const char> payload) {
  uint32_t count = 0;
  if (payload.size() >= sizeof(count))
    std::memcpy(&count, take(payload, sizeof(count)).data(), sizeof(count));
  auto notices = take(payload, count * sizeof(tensor_notice));
  auto message = decode(payload);
  if (!message)
    throw protocol_error("it sent a malformed message");
  if (count > 0 && incomplete_)
    throw protocol_error("it began a tensor inside another");
  size_t bytes_left = tensor_bytes_max_.value_or(0);
  for_each_tensor(*message, [&](tensor& values) {
    tensor_notice notice{};
    if (notices.size() < sizeof(notice))
      throw protocol_error("it left a tensor out of a message");
    std::memcpy(&notice, take(notices, sizeof(notice)).data(), sizeof(notice));
    const auto type = static_cast<dtype>(notice.type);
    if (type > dtype::uint8 || notice.size > bytes_left / size_of(type))
      throw protocol_error("it announced a tensor that is larger than the model");
    values = tensor::uninitialized(notice.size, {}, type);
    bytes_left -= values.size_bytes();
    if (!values.empty())
      unfilled_.emplace_back(values.mutable_data<char>(), values.size_bytes());
  });
  if (!notices.empty())
    throw protocol_error("it announced a tensor that its message does not have");
  if (count == 0 || unfilled_.empty())
    return std::move(*message);
  incomplete_ = std::move(message);
  return std::nullopt;
}

} // namespace starling::wire
